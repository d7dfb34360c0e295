"""`tune` returns a model that is good on unseen data, and an optimizer that is what it prints."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from regression import PARABOLA, X, Y
from scipy import stats
from sklearn.datasets import load_breast_cancer

import gradtransforms as gt
from gradtransforms.execution.evaluation import planning

LABELS = np.int32(X[:, 0] > 0)


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with jax.default_device(jax.devices()[0]):
        yield


def build_printed_optimizer(result, **names):
    line = re.search(r"^tx = (.*)", str(result), re.MULTILINE)[1]
    return eval(line, {"gt": gt, "jax": jax, "optax": optax} | names)


def compute_log_loss(weights, batch):
    return optax.sigmoid_binary_cross_entropy(batch[0] @ weights, batch[1]).mean()


def test_a_validation_set_that_a_model_gets_right_does_not_select_overconfidence():
    x, y = load_breast_cancer(return_X_y=True)
    x, order = np.float32((x - x.mean(0)) / x.std(0)), np.random.default_rng(0).permutation(len(y))
    margins = (2 * y - 1) * (x @ np.linalg.lstsq(x, 2 * y - 1)[0])
    easy = order[250:][margins[order[250:]] > 0.5][:40]
    train, validation, test = ((x[i], y[i]) for i in (order[:250], easy, order[250:]))
    task = gt.Task(
        lambda key: jnp.zeros(30),
        compute_log_loss,
        gt.minibatches(train, 32),
        validation=gt.minibatches(validation, 16),
    )
    result = gt.tune(task, steps=200, optimizers=[gt.adamw])
    untuned = gt.sweep(task, gt.adamw(1e-3), steps=200, keep="best").best
    assert compute_log_loss(result.best.params, test) < compute_log_loss(untuned.params, test)
    assert result.best.score == pytest.approx(compute_log_loss(result.best.params, validation))
    assert result.run(result.ranking[-1]).trial != result.best.trial


ONE_HOT, COUNTS = np.eye(2)[LABELS], np.round(np.exp(X[:, 0]))


@pytest.mark.parametrize(
    ("compute_metric", "is_classifier"),
    [
        (lambda z: -jnp.vdot(ONE_HOT, jax.nn.log_softmax(z)) / 50, True),
        (lambda z: optax.kl_divergence(jax.nn.log_softmax(z), ONE_HOT).mean(), True),
        (lambda z: optax.sigmoid_focal_loss(z / 10, ONE_HOT).mean(), True),
        (lambda z: optax.hinge_loss(z[:, 0], 2 * LABELS - 1).mean(), True),
        (lambda z: jnp.mean(z.argmax(1) != LABELS), False),
        (lambda z: jnp.mean(jnp.exp(z[:, 0]) - COUNTS * z[:, 0]), False),
        (lambda z: jnp.mean(z[:, 0] ** 2 / 2 - LABELS * z[:, 0]), False),
        (lambda z: jnp.mean((jnp.tanh(z) - ONE_HOT) ** 2), False),
    ],
)
def test_only_a_loss_that_rewards_overconfidence_has_a_selection_score(
    compute_metric, is_classifier
):
    def evaluate(weights):
        return compute_metric(jax.vmap(lambda row: weights @ row)(X))

    task = gt.Task(lambda key: jnp.ones((2, 3)), lambda w, batch: evaluate(w), None, evaluate)
    result = gt.tune(task, steps=2, optimizers=[gt.sgd])
    assert ("selection score" in result.metrics) == is_classifier


@pytest.mark.parametrize("form", ["closure", "list", "chunks", "aggregate", "mask", "perplexity"])
def test_the_selection_score_counts_one_more_row_with_a_permuted_label(form, monkeypatch):
    options = {"validation": [(X[:30], LABELS[:30]), (X[30:], LABELS[30:])]}
    order = np.random.default_rng(0).permutation(50)
    if form == "closure":
        options = {"evaluate": lambda weights: compute_log_loss(weights, (X, np.float32(LABELS)))}
    elif form == "chunks":
        monkeypatch.setattr(planning, "JOINED_BYTES", 0)
        options = {"validation": gt.minibatches((X, LABELS), 25)}
        order = np.append(*np.random.default_rng(0).permutation(25) + np.c_[[0, 25]])
    elif form == "aggregate":
        options = {"validation": [(X, LABELS)], "aggregate": lambda x: x["loss"].item()}
    elif form == "mask":  # 50 of 100 rows count
        order = np.random.default_rng(0).permutation(100)[:50] % 50
        doubled, mask = (np.tile(X, (2, 1)), np.tile(LABELS, 2)), np.arange(100) < 50
        losses = lambda w: optax.sigmoid_binary_cross_entropy(doubled[0] @ w, doubled[1])  # noqa: E731
        options = {"evaluate": lambda weights: jnp.sum(mask * losses(weights)) / 50}
    elif form == "perplexity":
        options["evaluate"] = lambda w, batch: {"ppl": jnp.exp(compute_log_loss(w, batch))}
    task = gt.Task(regression.init, compute_log_loss, gt.minibatches((X, LABELS), 8), **options)
    result = gt.tune(task, steps=4, optimizers=[gt.sgd])
    best = result.best
    true, noisy = (compute_log_loss(best.params, (rows, LABELS)) for rows in (X, X[order]))
    expected = np.array([true, (50 * true + noisy) / 51])
    actual = best.score, result.metrics["selection score"][best.trial, 0, best.step - 1]
    assert actual == pytest.approx(np.exp(expected) if form == "perplexity" else expected, 1e-4)


@pytest.mark.parametrize(
    "compute_error",
    [
        lambda w: jnp.mean((X @ w - X[:, 0]) ** 2),
        lambda w: jnp.mean((jnp.asarray(LABELS) * w[0] - LABELS) ** 2),
        lambda w: jnp.mean(LABELS * (X @ w) ** 2),
        lambda w: jnp.sum(LABELS * (X @ w - X[:, 0]) ** 2) / LABELS.sum(),
    ],
)
def test_a_regression_is_selected_by_its_own_loss(compute_error):
    task = gt.Task(regression.init, lambda w, batch: compute_error(w), None, compute_error)
    result = gt.tune(task, steps=100, optimizers=[gt.sgd])
    assert list(result.metrics) == ["evaluation"] and result.best.score < 1e-9


@pytest.mark.parametrize(
    "evaluate",
    [lambda w: jnp.mean((X @ w > 0) == LABELS), lambda w: -compute_log_loss(w, (X, LABELS))],
)
def test_an_unnamed_metric_that_rises_with_training_asks_for_maximize(evaluate):
    task = gt.Task(regression.init, compute_log_loss, gt.minibatches((X, LABELS), 16), evaluate)
    with pytest.raises(ValueError, match="Pass maximize=True or maximize=False"):
        gt.sweep(task, gt.adam, {"learning_rate": [1e-4, 0.1]}, steps=100)
    with pytest.raises(ValueError, match="Pass maximize=True or maximize=False"):
        gt.tune(task, steps=100, optimizers=[gt.adamw])


def test_an_unnamed_loss_that_overfits_beyond_its_start_is_still_minimized():
    task = gt.Task(PARABOLA.init, PARABOLA.loss, None, lambda theta: 0.1 + (theta - 1.8) ** 2)
    assert gt.sweep(task, gt.sgd, {"learning_rate": [0.05, 0.2]}, steps=50).best.trial == 0


@pytest.mark.parametrize("optimizer", [gt.adamw, optax.adamw])
def test_a_leaf_that_has_no_gradient_does_not_move(optimizer):
    def compute_loss(params, batch):
        return regression.loss(params["w"] * jax.lax.stop_gradient(params["table"]), batch)

    def evaluate(params):  # it rewards decay of the table
        return compute_loss(params, (X, Y)) + params["table"].sum() + params["unused"]

    start = {"w": jnp.zeros(3), "table": jnp.ones(3), "unused": jnp.ones(())}
    task = gt.Task(lambda key: start, compute_loss, regression.DATA, evaluate)
    result = gt.tune(task, steps=40, optimizers=[optimizer])
    run = result.run(np.argmax(result.trials["weight_decay"]))
    assert run.params["table"].tolist() == [1, 1, 1] and run.params["unused"] == 1
    gradients = jax.grad(compute_loss)(start, (X, Y))
    for tx in run.tx, build_printed_optimizer(result):
        updates, _ = tx.update(jax.tree.map(lambda x: x + 1, gradients), run.opt_state, start)
        assert not updates["table"].any() and not updates["unused"]


def test_the_schedule_counts_updates_when_gradients_are_accumulated():
    def make_accumulating_sgd(learning_rate):
        return optax.MultiSteps(optax.sgd(learning_rate), 8)

    result = gt.tune(PARABOLA, steps=160, optimizers=[make_accumulating_sgd])
    best, progress = result.best.hyperparams, np.arange(20) / 20
    warmup, decay = progress / best["warmup_fraction"], (1 - progress) / best["decay_fraction"]
    expected = -best["learning_rate"] * np.where(warmup < 1, warmup, np.minimum(decay, 1))
    for tx in (
        result.best.tx,
        build_printed_optimizer(result, make_accumulating_sgd=make_accumulating_sgd),
    ):
        step = lambda state, _, tx=tx: tx.update(jnp.ones(()), state)[::-1]  # noqa: E731
        updates = jax.lax.scan(step, tx.init(jnp.ones(())), length=160)[1]
        np.testing.assert_allclose(updates[7::8], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="after 160 steps, but steps=400"):
        gt.sweep(PARABOLA, result.best.tx, steps=400)


@pytest.mark.parametrize("optimizer", [gt.adamw, optax.adamw])
def test_a_tuned_optimizer_is_refused_for_a_longer_run(optimizer):
    tx = gt.tune(regression.create_task(), steps=40, optimizers=[optimizer]).best.tx
    with pytest.raises(ValueError, match="after 40 steps, but steps=400"):
        gt.sweep(regression.create_task(), optax.chain(optax.clip(1.0), tx), steps=400)


def test_a_checkpoint_with_other_seeds_is_refused(tmp_path):
    options = {"steps": 20, "optimizers": [gt.sgd], "checkpoint": tmp_path}
    gt.tune(PARABOLA, **options)
    with pytest.raises(ValueError, match=r"seeds=1.*seeds=3.*result\.extend"):
        gt.tune(PARABOLA, seeds=3, **options)


@pytest.mark.parametrize("budget", [{"steps": 60}, {"seconds": 600}])
def test_a_seed_that_diverges_in_every_trial_gives_no_winner(budget):
    task = gt.Task(lambda key, seed: jnp.where(seed == 1, -1.0, 1.0), lambda x, _: jnp.log(x) ** 2)
    with pytest.warns(UserWarning, match="no best one"):
        result = gt.tune(task, optimizers=[gt.sgd], seeds=2, **budget)
    assert result.diverged[:, 1].all()


@pytest.mark.parametrize("search_range", [(1e-3, 1.0), (1e-3, 0.999), stats.loguniform(1e-12, 1)])
def test_settings_stay_inside_their_range(search_range):
    task = gt.Task(PARABOLA.init, PARABOLA.loss, None, lambda x, v: x**2 + v)
    values = gt.tune(task, steps=8, optimizers=[gt.sgd], settings={"v": search_range}).trials["v"]
    low, high = search_range if isinstance(search_range, tuple) else search_range.support()
    assert low <= values.min() < 0.01 and values.max() <= high


def mask_matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


@pytest.mark.parametrize(
    "optimizer",
    [
        functools.partial(gt.adamw, state_dtype=jnp.bfloat16, weight_decay=0.0),
        functools.partial(gt.adamw, mask=mask_matrices),
        functools.partial(gt.adamw, mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params)),
        lambda learning_rate: gt.adam(learning_rate / 4),
    ],
)
def test_the_printed_line_builds_the_best_optimizer(optimizer):
    result = gt.tune(regression.create_task(), steps=8, optimizers=[optimizer])
    printed, weights = build_printed_optimizer(result, mask_matrices=mask_matrices), jnp.ones(3)
    updates = [
        tx.update(weights, tx.update(weights, tx.init(weights), weights)[1], weights)[0]
        for tx in (printed, result.best.tx)
    ]
    assert updates[0].any() and (updates[0] == updates[1]).all()
    keywords = getattr(optimizer, "keywords", {})
    assert ("weight_decay" in result.trials) == ("mask" in keywords)


def test_settings_reach_an_optimizers_own_arguments():
    result = gt.tune(
        regression.create_task(), steps=8, optimizers=[gt.adam], settings={"b2": [0.5, 0.6]}
    )
    best = result.best.hyperparams
    warmup_steps, decay_steps = 8 * best["warmup_fraction"], 8 * best["decay_fraction"]
    schedule = gt.warmup_stable_decay(best["learning_rate"], warmup_steps, 8, decay_steps)
    expected = gt.adam(schedule, best["b1"], best["b2"], weight_decay=best["weight_decay"])
    assert set(result.trials["b2"]) == {0.5, 0.6}
    assert result.best.tx == build_printed_optimizer(result) == expected


def test_other_arithmetic_on_the_schedule_names_its_cause():
    with pytest.raises(TypeError, match="a schedule as its learning rate, not a number"):
        gt.tune(PARABOLA, steps=8, optimizers=[lambda rate: gt.sgd(rate + 1)])
