"""A validation score is the value on the whole set, however it is batched."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from regression import DATA, PARABOLA, X, Y
from sklearn.metrics import roc_auc_score

import gradtransforms as gt
from gradtransforms.data import streams
from gradtransforms.execution.evaluation import planning

RATES = [0.01, 0.1]
LABELS = np.int32(Y + np.sin(np.arange(50)) * 3 > 0)
MASK = np.float32(np.arange(50) >= 16) * (np.arange(50) % 3 > 0)


def split_rows(arrays, boundaries, axis=0):
    return list(zip(*(np.split(x, boundaries, min(axis, x.ndim - 1)) for x in arrays)))


def sweep_rates(evaluate, validation, aggregate=None, **options):
    task = gt.Task(
        regression.init, regression.loss, DATA, evaluate, validation=validation, aggregate=aggregate
    )
    return gt.sweep(task, gt.sgd, {"learning_rate": RATES}, steps=5, maximize=False, **options)


def compute_final_weights(seed=0):
    return [regression.run_numpy_sgd(rate, seed, 5)[1] for rate in RATES]


def compute_metrics(weights, batch, numpy=jnp):
    x, y, labels, mask = batch
    errors = x @ weights - y
    is_positive = x @ weights > 0
    cells = numpy.bincount(
        2 * labels + is_positive, **{"length" if numpy is jnp else "minlength": 4}
    )
    return {
        "loss": numpy.sum(mask * errors**2) / mask.sum(),
        "rmse": numpy.sqrt(numpy.mean(errors**2)),
        "perplexity": numpy.exp(numpy.mean(abs(errors))),
        "r2": 1 - numpy.mean(errors**2) / numpy.var(y),
        "largest error": abs(errors).max(),
        "f1": 2 * cells[3] / (2 * cells[3] + cells[1] + cells[2]),
        "mean by parts": numpy.sum(errors / len(errors)),
    }


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(planning, "JOINED_BYTES", 0)
    monkeypatch.setattr(planning, "MAX_JOINED_BYTES", 0)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("batching", [7, [8, 16, 24, 32, 40, 48], [1, 30, 33]], ids=str)
def test_metrics_that_are_not_means_have_the_whole_sets_value(batching, is_large, request):
    if is_large:
        request.getfixturevalue("small_memory")
    arrays = X, Y, LABELS, MASK  # the first 16 rows are fully masked
    validation = gt.minibatches(arrays, 7) if batching == 7 else split_rows(arrays, batching)
    result = sweep_rates(compute_metrics, validation, seeds=2)
    for seed in range(2):
        for trial, weights in enumerate(compute_final_weights(seed)):
            actual = {name: x[trial, seed, 0] for name, x in result.metrics.items()}
            assert actual == pytest.approx(compute_metrics(weights, arrays, np), rel=1e-3)


def test_a_masked_token_loss_picks_the_whole_sets_winner():
    is_long = np.arange(32)[:, None] >= 24
    mask, targets = np.float32(is_long | (np.arange(32) < 2)), np.float32(is_long + np.zeros(32))

    def compute_loss(theta, batch):
        return jnp.sum(batch[1] * (theta - batch[0]) ** 2) / batch[1].sum()

    expected = [float(compute_loss(start, (targets, mask))) for start in (0.2, 0.8)]
    for boundaries in [8, 16, 24], [3, 20]:
        validation = split_rows((targets, mask), boundaries)
        task = gt.Task(
            lambda key, start: start, PARABOLA.loss, None, compute_loss, validation=validation
        )
        result = gt.sweep(task, gt.sgd(0.0), {"start": [0.2, 0.8]}, steps=1)
        assert result.score == pytest.approx(expected) and result.best.trial == 1


def compute_auc(weights, batch):
    ranks = jnp.argsort(jnp.argsort(batch[0] @ weights)) + 1
    positives = batch[1].sum()
    pairs = positives * (len(ranks) - positives)
    return (ranks @ batch[1] - positives * (positives + 1) / 2) / pairs


def test_a_metric_that_compares_rows_is_joined_if_it_fits():
    result = sweep_rates(lambda w, batch: compute_auc(w, batch), split_rows((X, LABELS), [20, 40]))
    expected = [roc_auc_score(LABELS, X @ weights) for weights in compute_final_weights()]
    assert result.score == pytest.approx(expected)


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda w, batch: compute_auc(w, batch),
        lambda w, batch: jnp.mean(jax.nn.logsumexp((batch[0] * w) @ batch[0].T, axis=1)),
        lambda w, batch: jnp.mean(jnp.roll(batch[0] @ w, 1) * batch[1]),
        lambda w, batch: jnp.mean(batch[0] @ w * jnp.arange(len(batch[1]))),
        lambda w, batch: jnp.median(batch[0] @ w),
    ],
)
def test_a_metric_that_compares_rows_and_does_not_fit_asks_for_aggregate(evaluate, small_memory):
    with pytest.raises(ValueError, match="cannot be computed in parts.*aggregate="):
        sweep_rates(evaluate, gt.minibatches((X, LABELS), 10))


def test_aggregate_gets_host_arrays_in_order_and_skips_a_diverged_run():
    def evaluate(weights, batch):
        return {"score": batch[0] @ weights, "rows": len(batch[1])}

    def aggregate(outputs):
        assert isinstance(outputs["score"], np.ndarray) and outputs["rows"].tolist() == [
            9,
            5,
            9,
            27,
        ]
        return {"auc": roc_auc_score(LABELS, outputs["score"])}

    validation = split_rows((X, LABELS), [9, 14, 23])
    task = gt.Task(
        regression.init, regression.loss, DATA, evaluate, validation=validation, aggregate=aggregate
    )
    result = gt.sweep(task, gt.sgd, {"learning_rate": [*RATES, 1e30]}, steps=5, maximize=True)
    expected = [roc_auc_score(LABELS, X @ weights) for weights in compute_final_weights()]
    assert result.score == pytest.approx([*expected, -np.inf])


@pytest.mark.parametrize("time_axis", [0, 1])
def test_sequences_of_several_lengths_need_aggregate(time_axis):
    losses = {5: 1.0, 6: 1.0, 50: 9.0}
    batches = [np.full((n, 8), x, np.float32).swapaxes(0, time_axis) for n, x in losses.items()]
    if time_axis:
        batches[0] = batches[0][:7]
    with pytest.raises(ValueError, match="aggregate="):
        sweep_rates(lambda weights, batch: batch.mean(), batches)
    result = sweep_rates(lambda weights, batch: batch.mean(), batches, np.mean)
    assert result.score == pytest.approx([11 / 3] * 2)


def compute_recurrent_loss(weights, batch):
    def step(hidden, inputs):
        return (hidden := jnp.tanh(weights[0] * hidden + weights[1] * inputs)), hidden

    outputs = jax.lax.scan(step, jnp.zeros(batch[0].shape[1:]), batch[0])[1]
    return {"rmse": jnp.sqrt(jnp.mean((outputs - batch[1]) ** 2))}


@pytest.mark.parametrize("is_large", [False, True])
def test_time_major_batches_are_joined_along_their_rows(is_large, request):
    if is_large:
        request.getfixturevalue("small_memory")
    arrays = np.random.default_rng(0).normal(size=(2, 5, 20)).astype(np.float32)
    result = sweep_rates(compute_recurrent_loss, split_rows(arrays, [5, 10, 15], axis=1))
    expected = [compute_recurrent_loss(w, arrays)["rmse"] for w in compute_final_weights()]
    assert result.score == pytest.approx(np.array(expected), rel=1e-4)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_sequences_that_are_pooled_are_not_joined_along_time(time_axis):
    def evaluate(weights, batch):
        return jnp.mean((batch[0] * weights[0]).sum(time_axis) ** 2)

    sequences = np.random.default_rng(0).normal(size=(12, 12)).astype(np.float32)
    batches = split_rows([sequences], [4, 8], axis=1 - time_axis)
    if time_axis == 0:
        with pytest.raises(ValueError, match="could be rows or time.*aggregate="):
            sweep_rates(evaluate, batches)
    else:
        expected = [float(evaluate(weights, [sequences])) for weights in compute_final_weights()]
        assert sweep_rates(evaluate, batches).score == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("evaluate", "cause"),
    [
        (lambda w, batch: jnp.mean(jnp.take(batch[0] @ w, batch[1]) * (batch[0] @ w)), "order"),
        (lambda w, batch: jnp.sum(batch[0] @ w) / batch[2], r"one number at \[2\]"),
    ],
)
def test_indices_and_counts_that_belong_to_one_batch_are_not_joined(evaluate, cause):
    with pytest.raises(ValueError, match=f"{cause}.*aggregate="):
        sweep_rates(evaluate, [(X, np.arange(50)[::-1], 50)] * 3)


def test_single_sequences_are_not_joined_into_one():
    with pytest.raises(ValueError, match="order of their rows.*aggregate="):
        sweep_rates(compute_recurrent_loss, split_rows((X[:, 0], Y), [25]))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_loss_with_noise_is_joined_too(is_large, request):
    if is_large:
        request.getfixturevalue("small_memory")

    def evaluate(weights, batch, key):
        errors = batch[0] @ weights - batch[1] + 1e-3 * jax.random.normal(key, batch[1].shape)
        return {"rmse": jnp.sqrt(jnp.mean(errors**2))}

    result = sweep_rates(evaluate, split_rows((X, Y), [16, 32, 48]))
    expected = [np.sqrt(np.mean((X @ weights - Y) ** 2)) for weights in compute_final_weights()]
    assert result.score == pytest.approx(expected, rel=1e-3)


def test_a_large_validation_set_is_never_entirely_in_memory(monkeypatch):
    monkeypatch.setattr(streams, "MAX_MEMORY_BYTES", 2**20)
    batches = (np.full((128, 2048), index % 5, np.float32) for index in range(100))
    tracemalloc.start()
    try:
        result = sweep_rates(lambda w, x: {"rms": jnp.sqrt(jnp.mean(x**2))}, batches)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.score == pytest.approx([6**0.5] * 2, rel=1e-3) and peak_bytes < 50 * 2**20


def test_every_evaluation_of_a_ramped_loss_uses_its_final_form():
    def compute_loss(theta, batch, step):
        return (theta - 2) ** 2 + step / 20 * theta**2 + batch.mean()

    task = gt.Task(lambda key: 2.0, compute_loss, [np.zeros(2)], validation=[np.zeros(2)])
    best = gt.sweep(task, gt.sgd(0.05), steps=100, keep="best").best
    assert best.step == 100
    assert best.score == pytest.approx(compute_loss(best.params, np.zeros(2), 99))
    with pytest.raises(ValueError, match="different objectives.*steps instead of seconds"):
        gt.tune(task, seconds=60)


@pytest.mark.parametrize("form", [list, iter])
def test_every_evaluation_of_the_training_loss_uses_the_same_batches(form):
    batches = [np.float32([0.1 if index < 20 else 3.0]) for index in range(200)]
    task = gt.Task(lambda key: 0.0, lambda x, batch: jnp.mean((x - batch) ** 2), form(batches))
    best = gt.sweep(task, gt.sgd(0.005), steps=200, keep="best").best
    assert best.step == 200
    assert best.score == pytest.approx(np.mean((np.array(batches) - float(best.params)) ** 2))


def test_batch_sizes_are_compared_on_the_same_training_rows():
    task = gt.Task(regression.init, regression.loss, DATA)
    result = gt.sweep(task, gt.sgd(0.0), {"batch_size": [3, 32]}, steps=2)
    assert result.score[0] == pytest.approx(result.score[1])


@pytest.mark.parametrize("scored", ["average", "schedule-free"])
def test_averaged_weights_are_scored_with_their_own_statistics(scored):
    def compute_loss(theta, batch, state):
        return theta**2 / 2, {"activation": theta, "count": state["count"] + 1}

    def evaluate(theta, state):
        return {"error": abs(state["activation"] - theta), "count": state["count"]}

    task = gt.Task(lambda key: (2.0, {"activation": 0.0, "count": 0}), compute_loss, None, evaluate)
    if scored == "average":  # the weights alternate between 2 and -2
        result = gt.sweep(task, gt.sgd(2.0), steps=400, keep="average", metric="error")
    else:
        tx = optax.contrib.schedule_free_sgd(0.02, b1=0.1)
        result = gt.sweep(task, tx, steps=100, metric="error")
    best = result.best
    assert best.score < 0.1 * abs(best.trained_state["activation"] - best.params)
    assert result.metrics["count"].item() == best.state["count"] == best.step


def test_an_output_named_loss_means_the_same_in_training_and_validation():
    def compute_loss(weights, batch):
        return regression.loss(weights, batch) + 100, {"loss": regression.loss(weights, batch)}

    task = gt.Task(regression.init, compute_loss, DATA, validation=[(X, Y)])
    result = gt.sweep(task, gt.sgd(0.1), steps=5, metric="loss")
    losses, _, final_loss = regression.run_numpy_sgd(0.1, 0, 5)
    assert result.best.score == pytest.approx(final_loss, rel=1e-4)
    np.testing.assert_allclose(result.training["loss"][0, 0], losses, rtol=1e-4)
