"""An `Algorithm` gets all that a task has, and equals its plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from flax.training.train_state import TrainState

import gradtransforms as gt

GAINS = {"gain": [0.02, 0.1, 0.3, 0.6]}


def init_filter(key):
    return {"estimate": jax.random.normal(key, (3,)), "count": 0}


def step_filter(train_state, batch, key, gain):
    """An exponential filter of noisy observations of 1."""
    estimate = train_state["estimate"]
    estimate += gain * (1 + 0.3 * jax.random.normal(key, (3,)) - estimate)
    metrics = {"error": jnp.mean((estimate - 1) ** 2), "count": train_state["count"]}
    return {"estimate": estimate, "count": train_state["count"] + 1}, metrics


FILTER = gt.Algorithm(init_filter, step_filter)


@functools.cache
def get_noise(seed):
    root = jax.random.fold_in(jax.random.key(seed), 2**31 - 2)
    draw = jax.vmap(lambda step: jax.random.normal(jax.random.fold_in(root, step), (3,)))
    return np.float64(draw(np.arange(256)))


def run_plain_loop(gain, seed, step_count):
    estimate, errors = np.float64(init_filter(jax.random.key(seed))["estimate"]), []
    for noise in get_noise(seed)[:step_count]:
        estimate = estimate + gain * (1 + 0.3 * noise - estimate)
        errors.append(np.mean((estimate - 1) ** 2))
    return estimate, np.array(errors)


def sweep_filter(trials=GAINS, **options):
    return gt.sweep(FILTER, trials=trials, **{"steps": 45, "seeds": 2, "metric": "error"} | options)


@pytest.mark.parametrize("config", [(1,), (4,), (8, True)])
def test_the_score_is_the_mean_of_the_plain_loops_last_tenth(config, set_batch_config):
    set_batch_config(*config)
    result = sweep_filter(eval_every=20)
    errors = np.array([[run_plain_loop(x, seed, 45)[1] for seed in (0, 1)] for x in GAINS["gain"]])
    np.testing.assert_allclose(result.training["error"], errors, rtol=1e-3)
    np.testing.assert_allclose(result.seed_scores, errors[..., 40:].mean(-1), rtol=1e-3)
    np.testing.assert_allclose(result.metrics["error"][..., 0], errors[..., 18:20].mean(-1), 1e-3)
    assert result.best.trial == errors[..., 40:].mean((1, 2)).argmin()
    retrained = result.run(3, seed=1)
    np.testing.assert_allclose(
        retrained.train_state["estimate"], run_plain_loop(0.6, 1, 45)[0], 1e-4
    )
    assert retrained.train_state["count"] == 45 and retrained.params is None


def test_traced_hyperparameters_share_a_program_and_the_step_is_traced_twice(compilations):
    calls = []

    def step(train_state, batch, key, gain):
        calls.append(gain)
        return step_filter(train_state, batch, key, gain)

    algorithm = gt.Algorithm(init_filter, step)
    gt.sweep(algorithm, trials={"gain": np.linspace(0.1, 0.9, 32)}, steps=5, metric="error")
    assert len(calls) == 2 and len(compilations) <= 3 * jax.device_count()


def test_pruning_extending_and_resuming_give_the_result_of_one_sweep(tmp_path):
    gains, options = np.geomspace(1e-3, 0.9, 16), {"steps": 256, "eval_every": 64}
    full = sweep_filter({"gain": gains}, **options)
    extended = sweep_filter({"gain": gains[:9]}, **options | {"seeds": 1})
    regression.assert_same_result(extended.extend({"gain": gains[9:]}, seeds=2), full)
    pruned = sweep_filter({"gain": gains}, prune=True, **options)
    assert pruned.pruned.sum() >= 12
    np.testing.assert_allclose(pruned.score[~pruned.pruned], full.score[~pruned.pruned], 1e-4)

    options |= {"prune": True, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        sweep_filter({"gain": gains}, callback=regression.interrupt_after(9), **options)
    regression.assert_same_result(sweep_filter({"gain": gains}, **options), pruned)
    loaded = gt.load(tmp_path, like=init_filter(jax.random.key(0))).best.train_state
    expected = run_plain_loop(gains[pruned.best.trial], 0, 256)[0]
    np.testing.assert_allclose(loaded["estimate"], expected, rtol=1e-4)

    def other_step(train_state, batch, key, gain):
        return step_filter(train_state, batch, key, gain / 2)

    (tmp_path / "code.json").unlink()  # as after an upgrade
    with pytest.raises(ValueError, match="step or data has changed"):
        other = gt.Algorithm(init_filter, other_step)
        gt.sweep(other, trials={"gain": gains}, seeds=2, metric="error", **options)


def test_early_stopping_keeps_the_best_state_and_functions_get_the_step_counts():
    def step(x, batch, step, steps, seed):
        return x + 1, {"progress": step / steps + seed}

    def evaluate(x, step, target):
        return {"error": (x - target) ** 2 + abs(x - step)}

    algorithm = gt.Algorithm(lambda key, step: step + 0.0, step, evaluate=evaluate)
    result = gt.sweep(algorithm, trials={"target": [6.5]}, steps=50, eval_every=2, patience=2)
    assert (result.best.train_state, result.best.score) == (6, 0.25)
    assert result.status.item() == "stopped early"
    np.testing.assert_allclose(result.training["progress"][0, 0, :10], np.arange(10) / 50, 1e-6)


@pytest.mark.parametrize("listed", [False, True])
def test_a_train_state_may_hold_an_optimizer_built_from_a_traced_rate(listed, compilations):
    def init(key, learning_rate):
        return TrainState.create(
            apply_fn=None, params={"w": regression.init(key)}, tx=optax.sgd(learning_rate)
        )

    def step(train_state, batch):
        loss, grads = jax.value_and_grad(regression.loss)(train_state.params["w"], batch)
        return train_state.apply_gradients(grads={"w": grads}), {"loss": loss}

    def evaluate(train_state, batch):
        return {"loss": regression.loss(train_state.params["w"], batch)}

    data = list(regression.iter_batches(20)) if listed else regression.create_task().data
    validation = gt.minibatches((regression.X, regression.Y), 7)
    rates = {"learning_rate": np.geomspace(0.01, 0.2, 24)}
    algorithm = gt.Algorithm(init, step, data, evaluate, validation)
    result = gt.sweep(algorithm, trials=rates, steps=20)
    assert len(compilations) < len(rates["learning_rate"])
    task = gt.Task(regression.init, regression.loss, data, validation=validation)
    expected = gt.sweep(task, optax.sgd, rates, steps=20)
    np.testing.assert_allclose(result.loss, expected.loss, rtol=1e-4)
    np.testing.assert_allclose(result.score, expected.score, rtol=1e-4)
    before = result.run(3).train_state
    after = before.apply_gradients(grads={"w": jnp.ones(3)})
    np.testing.assert_allclose(
        before.params["w"] - after.params["w"], rates["learning_rate"][3], 1e-4
    )


def test_algorithms_with_different_states_and_metrics_are_compared_and_plotted():
    def step_mean(total, batch, key, step):
        total += 1 + 0.3 * jax.random.normal(key, (3,))
        return total, {"error": jnp.mean((total / (step + 1) - 1) ** 2), "sum": total[0]}

    algorithms = {"filter": FILTER, "mean": gt.Algorithm(lambda key: jnp.zeros(3), step_mean)}
    result = gt.sweep(
        algorithms, trials={"filter": GAINS, "mean": {}}, steps=200, seeds=4, metric="error"
    )
    means = [get_noise(seed)[:200].cumsum(0) / np.arange(1, 201)[:, None] for seed in range(4)]
    assert result.score[4] == pytest.approx(np.mean((0.3 * np.array(means)[:, 180:]) ** 2), 1e-3)
    assert result.compare().optimizers.tolist() == ["mean", "filter"]
    assert np.isnan(result.training["sum"][:4]).all() and "algorithm" in str(result)
    assert result.plot()[1].get_ylabel() == "error" and len(result.to_dataframe()) == 20
    with pytest.raises(ValueError, match=r"which of \['error'\]"):
        gt.sweep(algorithms, trials={"filter": GAINS, "mean": {}}, steps=2, metric="sum")


@pytest.mark.parametrize("eval_every", [None, 1])
def test_only_a_final_state_that_affects_the_metrics_can_diverge(eval_every):
    def step(train_state, batch, step, factor):
        x = factor * train_state["x"]
        carried = jnp.where(step == 4, jnp.nan, 0)
        error = jnp.where(jnp.isfinite(x), jnp.tanh(x), 0) + jnp.nan_to_num(train_state["carried"])
        log = train_state["log"].at[step].set(jnp.nan)
        return {"x": x, "carried": carried, "log": log}, {"error": error}

    algorithm = gt.Algorithm(lambda key: {"x": 1.0, "carried": 0.0, "log": jnp.zeros(10)}, step)
    with pytest.warns(UserWarning, match=r"Trial 2 has a better error.*\['x'\]"):
        result = gt.sweep(
            algorithm, trials={"factor": [1.0, 0.9, 1e9]}, steps=10, eval_every=eval_every
        )
    assert result.status[:, 0].tolist() == ["finished", "finished", "diverged"]
    assert result.score[:2].tolist() == pytest.approx(np.tanh([1, 0.9**10]))


def test_a_step_without_a_measurement_neither_ends_nor_disqualifies_a_run():
    def step(x, batch, step, length):
        return x, {"return": jnp.where((step + 1) % length, jnp.nan, length + step / 1000)}

    algorithm, trials = gt.Algorithm(lambda key: 0.0, step), {"length": [10.0, 50.0, 200.0]}
    with pytest.warns(UserWarning, match=r"last tenth of a run of the trials \[2\]"):
        result = gt.sweep(algorithm, trials=trials, steps=500, maximize=True)
    assert result.score.tolist() == pytest.approx([10.479, 50.499, 200.399])
    result = gt.sweep(algorithm, trials=trials, steps=500, maximize=True, eval_every=10, patience=3)
    assert result.score.tolist() == pytest.approx([10.479, 50.499, 200.399])


def test_static_data_may_close_over_an_array_that_init_computes():
    def init(key, seed):
        target = jnp.linspace(0, 1, 3) + seed
        return TrainState.create(
            apply_fn=lambda: target, params={"x": jnp.zeros(3)}, tx=optax.sgd(1)
        )

    def step(train_state, batch):
        grads = {"x": train_state.params["x"] - train_state.apply_fn()}
        return train_state.apply_gradients(grads=grads), {"error": train_state.params["x"].sum()}

    result = gt.sweep(gt.Algorithm(init, step), steps=2, seeds=2)
    assert result.seed_scores.tolist() == [[1.5, 4.5]]
    assert result.run(0, seed=1).train_state.apply_fn().tolist() == [1, 1.5, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {"extra": 1.0}, r"adds \['extra'\]"),
        (lambda x: {"inner": x["inner"]}, r"removes \['count'\]"),
        (lambda x: x | {"inner": tuple(x["inner"])}, r"turns \['inner'\] from .*list"),
        (lambda x: x | {"inner": [x["inner"][0][:1]]}, r"\['inner'\]\[0\] from float32\[2\] to"),
        (lambda x: x | {"inner": [x["inner"][0].astype("bfloat16")]}, r"\[0\] from .* to bfloat16"),
        (lambda x: x | {"count": x["count"] + 0.5}, r"\['count'\] from int32\[\] to float32"),
    ],
)
def test_a_changed_state_is_an_error_that_names_the_leaf(change, message):
    algorithm = gt.Algorithm(
        lambda key: {"inner": [jnp.ones(2)], "count": 0}, lambda x, batch: (change(x), {"loss": 0})
    )
    with pytest.raises(TypeError, match=message):
        gt.sweep(algorithm, steps=2)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda x, batch: x, {}, "must return a pair"),
        (lambda x, key: (x, {"loss": x}), {}, "second argument is the batch"),
        (lambda x, batch: (x, {"loss": jnp.ones(2)}), {}, "`loss` must be a real scalar"),
        (lambda x, batch: (x, {}), {}, "No metric can rank"),
        (lambda x, batch: (x, {"return": x}), {}, "Is a higher `return` better"),
        (lambda x, batch: (x, {"return": x, "loss": x}), {}, "metric must say which"),
        (lambda x, batch: (x, {"loss": x}), {"optimizer": gt.sgd}, "takes no optimizer"),
        (lambda x, batch: (x, {"loss": x}), {"keep": "average"}, "opaque"),
        (lambda x, batch: (x, {"loss": x}), {"trials": {"rate": [1]}}, "Unknown hyperparameter"),
        (lambda x, batch: (x + np.random.rand(), {"loss": x}), {}, "not pure"),
        (
            lambda x, batch, a: (x + a * np.random.rand(), {"loss": x}),
            {"trials": {"a": [0.5]}},
            "not pure",
        ),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(step, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gt.sweep(gt.Algorithm(lambda key: 1.0, step), steps=2, **options)


def test_a_chaotic_run_is_retrained_to_the_same_state_and_its_checkpoint_reopens(tmp_path):
    def iterate_logistic_map(x, growth):
        return jax.lax.fori_loop(0, 2**14, lambda _, x: growth * x - growth * x * x, x)

    algorithm = gt.Algorithm(
        lambda key: jax.random.uniform(key, (256,)),
        lambda x, batch, growth: (iterate_logistic_map(x, growth), {"x": x[0]}),
        evaluate=lambda x, growth: {"error": iterate_logistic_map(x, growth)[0]},
    )
    options = {"trials": {"growth": np.linspace(3.9, 3.99, 4)}, "steps": 3, "checkpoint": tmp_path}
    gt.sweep(algorithm, seeds=2, **options)
    result = gt.sweep(algorithm, seeds=3, **options)
    assert result.run(1, seed=1).score == result.seed_scores[1, 1]
