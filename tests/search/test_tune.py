import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from scipy import stats

import gradtransforms as gt
from gradtransforms.execution import resource_limits

NETWORK = gt.problems.airfoil(width=8, depth=2)


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with jax.default_device(jax.devices()[0]):
        yield


@pytest.fixture(scope="module")
def tuned_result():
    return gt.tune(NETWORK, steps=200)


def test_it_tries_three_optimizers_and_beats_a_fixed_grid_of_adam(tuned_result):
    assert (
        set(tuned_result.optimizers) == {"adamw", "muon", "soap"}
        and (tuned_result.steps == 200).all()
    )
    grid = gt.sweep(NETWORK, gt.adam, {"learning_rate": np.geomspace(1e-4, 1, 9)}, steps=200)
    assert tuned_result.best.score < grid.best.score
    assert float(NETWORK.evaluate(tuned_result.best.params)) == pytest.approx(
        tuned_result.best.score, rel=1e-4
    )
    for ax in *tuned_result.plot(), tuned_result.plot_heatmap():
        ax.figure.canvas.draw()


def test_the_printed_line_reproduces_the_score_in_a_plain_loop_and_in_a_sweep(tuned_result):
    best, tx = (
        tuned_result.best,
        eval(re.search(r"^tx = (.*)", str(tuned_result), re.M)[1], {"gt": gt}),
    )
    assert tx == best.tx

    @jax.jit
    def train_step(params, state, rows):
        batch = jax.tree.map(lambda x: x[rows], NETWORK.data.arrays)
        updates, state = tx.update(jax.grad(NETWORK.loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params = NETWORK.init(jax.random.key(0))
    state = tx.init(params)
    for rows in NETWORK.data.indices(0, 0, best.step):
        params, state = train_step(params, state, rows)
    assert float(NETWORK.evaluate(params)) == pytest.approx(best.score, rel=0.1)
    assert gt.sweep(NETWORK, tx, steps=best.step).best.score == pytest.approx(best.score, rel=0.1)


@pytest.mark.parametrize("curvature", [1e-2, 1.0, 1e8])
def test_it_finds_the_range_of_rates_itself(curvature):
    best = gt.tune(gt.problems.quadratic(curvature), steps=40, optimizers=[optax.sgd]).best
    assert 0.3 < best.hyperparams["learning_rate"] * curvature < 4 and abs(best.params) < 1e-4


def test_it_keeps_the_best_evaluation_of_data_that_overfits():
    parabola = regression.PARABOLA
    task = gt.Task(parabola.init, parabola.loss, evaluate=lambda x: {"mse": 1 + (x - 1) ** 2})
    assert gt.tune(task, steps=100, optimizers=gt.adamw).best.params == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("values", [(0.0, 1.0), [0.0, 0.2, 0.4, 0.6, 0.8], stats.uniform(0, 0.8)])
def test_settings_of_the_task_are_tuned_too(values):
    task = gt.Task(
        lambda key: 2.0, lambda x, _, target: (x - target) ** 2, None, lambda x: (x - 0.6) ** 2
    )
    result = gt.tune(task, steps=20, optimizers={"plain": gt.sgd}, settings={"target": values})
    assert result.best.score < 1e-4 and len(set(result.trials["target"])) > 3


def test_with_steps_it_is_reproducible_resumes_and_extends(tmp_path):
    options = {"steps": 140, "optimizers": [gt.adamw], "seeds": 2}
    expected = gt.tune(regression.create_task(regression.iter_batches(140)), **options)
    options["checkpoint"] = tmp_path
    with pytest.raises(KeyboardInterrupt):
        task = regression.create_task(regression.iter_batches(140))
        gt.tune(task, callback=regression.interrupt_after(400), **options)
    task = regression.create_task(list(regression.iter_batches(140)))
    resumed = gt.tune(task, **options)
    for actual in resumed, gt.tune(task, callback=regression.interrupt_after(1), **options):
        regression.assert_same_result(actual, expected)
    assert str(gt.load(tmp_path)) == str(expected)
    confirmed = resumed.extend(seeds=3)
    np.testing.assert_array_equal(np.isfinite(confirmed.score), np.isfinite(expected.score))
    np.testing.assert_array_equal(confirmed.loss[:, :2], resumed.loss)


def test_with_seconds_it_chooses_lengths_and_a_finished_search_reopens(tmp_path):
    options = {"seconds": 6, "optimizers": [gt.adamw], "checkpoint": tmp_path}
    gt.tune(
        regression.create_task(), steps=4, optimizers=[gt.adamw]
    )  # so that little is left to compile
    result = gt.tune(regression.create_task(), **options)
    assert (
        len(set(result.steps)) > 2 and set(result.status.ravel()) & {"waiting", "running"} == set()
    )
    assert np.isinf(result.score[result.steps == 4]).all()  # those were only timed
    assert result.best.score < 1.1 * np.linalg.lstsq(regression.X, regression.Y)[1][0] / 50
    reopened = gt.tune(regression.create_task(), callback=regression.interrupt_after(1), **options)
    regression.assert_same_result(reopened, result, rtol=0)


def test_an_optimizer_that_cannot_fit_is_skipped(monkeypatch):
    task = gt.Task(lambda key: [jnp.ones((200, 200))] * 3, lambda w, batch: jnp.mean(w[0] ** 2))
    monkeypatch.setattr(
        resource_limits, "get_available_memory", lambda device=None: 2 * 4 * 3 * 4 * 200**2 + 1000
    )
    result = gt.tune(task, steps=2)
    assert set(result.optimizers) == {"adamw", "muon"} and "soap was left out" in str(result)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "one budget"),
        ({"steps": 5, "seconds": 5}, TypeError, "one budget"),
        ({"seconds": 1e-4}, TimeoutError, "ran out before one short run"),
        ({"seconds": -1}, ValueError, "seconds must be"),
        ({"steps": 5, "optimizers": [gt.adam(0.1)]}, TypeError, "functions of a learning rate"),
        ({"steps": 5, "optimizers": [lambda rate, steps: 0]}, TypeError, "only a schedule"),
        ({"steps": 5, "settings": {"kind": ("a", "b")}}, TypeError, "a list of choices"),
        ({"steps": 5, "settings": {"dropout": 0.1}}, TypeError, "must be a pair"),
        ({"steps": 5, "settings": {"dropout": [0.1]}}, TypeError, "Unknown hyperparameter"),
        ({"steps": 5, "settings": {"steps": [10]}}, ValueError, "cannot be in settings"),
        ({"steps": 5, "settings": {"b2": (0.9, 0.5)}}, TypeError, "low < high"),
        ({"steps": 5, "initial_trials": {"eps": 0.1}}, TypeError, "has `eps`.*Add it to settings"),
        (
            {"steps": 5, "settings": {"b2": (0.5, 0.9)}, "initial_trials": {"b2": 0.95}},
            ValueError,
            "b2=0.95, outside its settings",
        ),
    ],
)
def test_invalid_options_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        gt.tune(regression.PARABOLA, **options)
