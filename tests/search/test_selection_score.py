"""The selection score of a loss on the host, in a loop, or beside a regression head."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from regression import X, Y
from scipy.special import log_softmax, softmax
from sklearn.metrics import log_loss, roc_auc_score

import gradtransforms as gt
from gradtransforms.execution.evaluation import logits

LABELS = np.int32(X.argmax(1))
ORDER = np.random.default_rng(0).permutation(50)
INITIAL_WEIGHTS = np.float32(np.c_[3 * np.eye(3), [1, -2, 0.5]])


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with jax.default_device(jax.devices()[0]):
        yield


def run_tune(evaluate, **options):
    """Return the best weights in float64, and their selection score or None."""
    task = gt.Task(
        lambda key: jnp.asarray(INITIAL_WEIGHTS),
        lambda weights, batch: jnp.mean(weights**2),
        None,
        evaluate,
        **options,
    )
    result = gt.tune(task, steps=1, optimizers=[gt.sgd], maximize=False)
    scores = result.metrics.get("selection score")
    return np.float64(result.best.params), None if scores is None else scores[
        result.best.trial, 0, 0
    ]


def compute_cross_entropy(outputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(outputs[..., :3], labels)


def compute_expected_score(weights, order=ORDER):
    log_probabilities = log_softmax(X @ weights[:, :3], axis=1)
    true, permuted = (-log_probabilities[rows, LABELS].mean() for rows in (np.arange(50), order))
    return (50 * true + permuted) / 51


@pytest.mark.parametrize("form", ["log loss", "perplexity", "mixed head"])
def test_a_loss_that_aggregate_computes_has_a_selection_score(form):
    def aggregate(outputs):
        loss = log_loss(LABELS, softmax(np.float64(outputs[:, :3]), axis=1))
        if form == "mixed head":
            return loss + np.mean((outputs[:, 3] - 2 * Y) ** 2)
        return np.exp(loss) if form == "perplexity" else loss

    weights, score = run_tune(lambda w, x: x @ w, validation=[X[:30], X[30:]], aggregate=aggregate)
    first, second = (np.random.default_rng(0).permutation(size) for size in (30, 20))
    expected = compute_expected_score(weights, np.append(first, 30 + second))
    if form == "mixed head":
        expected += np.mean((X @ weights[:, 3] - 2 * Y) ** 2)
    assert score == pytest.approx(np.exp(expected) if form == "perplexity" else expected, rel=1e-4)


@pytest.mark.parametrize(
    ("link", "aggregate"),
    [
        (jax.nn.sigmoid, lambda scores: roc_auc_score(LABELS == 0, scores)),
        (jax.nn.softplus, lambda predictions: np.mean(abs(predictions - 20 - Y))),
        (jnp.exp, lambda rates: np.mean(rates - (Y > 4) * np.log(rates))),
    ],
    ids=["auc", "positive mae", "poisson"],
)
def test_other_metrics_that_aggregate_computes_have_none(link, aggregate):
    _, score = run_tune(lambda w, x: link(x @ w[:, 3]), validation=[X], aggregate=aggregate)
    assert score is None


@pytest.mark.parametrize("form", ["batches", "rows", "carry"])
def test_a_loss_in_the_scan_of_the_last_layer_has_a_selection_score(form):
    def evaluate(weights):
        def compute_loss(batch):
            return compute_cross_entropy(batch[0] @ weights, batch[1]).mean()

        batches = (X, LABELS) if form == "rows" else (X.reshape(2, 25, 3), LABELS.reshape(2, 25))
        if form == "carry":
            return (
                jax.lax.scan(lambda x, batch: (x + compute_loss(batch), None), 0.0, batches)[0] / 2
            )
        return jax.lax.map(compute_loss, batches).mean()

    weights, score = run_tune(evaluate)
    assert score == pytest.approx(compute_expected_score(weights), rel=1e-4)


@pytest.mark.parametrize("layer_count", [1, 2])
def test_only_the_logits_of_a_mixed_head_are_permuted(layer_count):
    def evaluate(weights):
        outputs = X @ weights
        predictions = outputs[:, 3] if layer_count == 1 else X @ weights[:, 3]
        return jnp.mean(compute_cross_entropy(outputs, LABELS) + (predictions - 2 * Y) ** 2)

    weights, score = run_tune(evaluate)
    expected = compute_expected_score(weights) + np.mean((X @ weights[:, 3] - 2 * Y) ** 2)
    assert score == pytest.approx(expected, rel=1e-4)


def compute_gaussian_nll(weights):
    scale = jax.nn.softplus(X @ weights[:, 0])
    return jnp.mean(((X @ weights[:, 3] - 20 - Y) / scale) ** 2 / 2 + jnp.log(scale))


def compute_bounded_gaussian_nll(weights):
    raw_scale, _, _, mean = (X @ weights).T
    scale = jax.nn.sigmoid(raw_scale) + 0.1
    return jnp.mean(((mean - Y) / scale) ** 2 / 2 + jnp.log(scale))


@pytest.mark.parametrize("evaluate", [compute_gaussian_nll, compute_bounded_gaussian_nll])
def test_a_regression_with_several_outputs_has_none(evaluate):
    assert run_tune(evaluate)[1] is None


@pytest.mark.parametrize("on_host", [False, True])
def test_only_the_single_logit_of_a_hurdle_model_is_permuted(on_host):
    def compute_loss(outputs, numpy=np):
        gate, amount = outputs[:, 0], outputs[:, 3]
        return numpy.mean(numpy.logaddexp(0, gate) - (Y > 0) * gate + (amount - 2 * Y) ** 2)

    if on_host:
        weights, score = run_tune(lambda w, x: x @ w, validation=[X], aggregate=compute_loss)
    else:
        weights, score = run_tune(lambda w: compute_loss(X @ w, jnp))
    true, permuted = X @ weights, np.c_[X[ORDER] @ weights[:, :3], X @ weights[:, 3]]
    assert score == pytest.approx((50 * compute_loss(true) + compute_loss(permuted)) / 51, rel=1e-4)


def call_on_host(function, array):
    scalar = jax.ShapeDtypeStruct((), np.float32)
    return jax.pure_callback(
        lambda x: np.float32(function(np.float64(x))), scalar, array, vmap_method="sequential"
    )


def test_a_loss_that_a_callback_computes_has_a_selection_score():
    def compute_loss(outputs):
        return -log_softmax(outputs[:, :3], axis=1)[np.arange(50), LABELS].mean()

    weights, score = run_tune(lambda w: call_on_host(compute_loss, X @ w))
    assert score == pytest.approx(compute_expected_score(weights), rel=1e-4)


def test_a_regression_in_a_callback_has_none_and_gets_no_extreme_predictions():
    magnitudes = []

    def compute_loss(predictions):
        magnitudes.append(abs(predictions).max())
        return np.mean((predictions - Y) ** 2)

    assert run_tune(lambda w: call_on_host(compute_loss, X @ w[:, 3]))[1] is None
    assert max(magnitudes) < 20


def make_looped_loss(form, row_count):
    batches = X.reshape(-1, row_count, 3), LABELS.reshape(-1, row_count)

    def evaluate(weights):
        def add_loss(index, total):
            x, labels = (jnp.asarray(array)[index] for array in batches)
            return total + compute_cross_entropy(x @ weights, labels).sum() / 50

        count = 50 // row_count  # with an array as its bound, `fori_loop` is a `while`
        return jax.lax.fori_loop(0, jnp.sum(count) if form == "while" else count, add_loss, 0.0)

    return evaluate


@pytest.mark.parametrize("form", ["while", "scan"])
def test_logits_that_cannot_be_stacked_are_permuted_in_each_iteration(form, monkeypatch):
    monkeypatch.setattr(logits, "_MAX_STACKED_LOGITS", 80)  # two iterations of five
    weights, score = run_tune(make_looped_loss(form, 10))
    order = np.arange(50).reshape(5, 10)[:, np.random.default_rng(0).permutation(10)]
    assert score == pytest.approx(compute_expected_score(weights, order.ravel()), rel=1e-4)


def test_a_while_loop_over_single_rows_is_an_error():
    with pytest.raises(ValueError, match=r"1 row.*compute the loss after it"):
        run_tune(make_looped_loss("while", 1))


@pytest.mark.parametrize("has_layer", [False, True])
def test_a_regression_through_an_adaptive_solver_has_none(has_layer):
    def evaluate(weights):
        def take_step(state):  # on large predictions, the step size would round to 0
            time, x = state
            slope = jnp.tanh(x @ weights[:, :3] + X) if has_layer else -x
            size = jnp.exp(-abs(x).mean()) / 4
            return time + size, x + size * slope

        start = X if has_layer else X @ weights[:, :3]
        _, end = jax.lax.while_loop(lambda state: state[0] < 0.1, take_step, (0.0, start))
        return jnp.mean((end[:, 0] - Y) ** 2)

    assert run_tune(evaluate)[1] is None
