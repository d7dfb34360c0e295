"""`tune`'s settings, initial trials, algorithms, continued runs and rebuilt optimizers."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from regression import PARABOLA
from scipy import stats

import gradtransforms as gt
from gradtransforms.api.result import create_result
from gradtransforms.search.dimensions import parse_dimension
from gradtransforms.search.optimizer_code import build_from_code
from gradtransforms.search.space import SearchSpace
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.options import SweepOptions
from gradtransforms.study.study import run_study
from gradtransforms.training.definitions import GradientAlgorithm


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with jax.default_device(jax.devices()[0]):
        yield


def list_updates(tx, count):
    """Return the updates for a constant gradient of 1 at a parameter of 0."""
    zero = jnp.zeros(())
    return jax.lax.scan(
        lambda x, _: tx.update(zero + 1, x, zero)[::-1], tx.init(zero), None, count
    )[1]


def compute_rates(peak, hyperparams, count):
    progress = np.arange(count) / count
    warmup = progress / hyperparams["warmup_fraction"]
    decay = (1 - progress) / hyperparams["decay_fraction"]
    return peak * np.where(warmup < 1, warmup, np.minimum(decay, 1))


@pytest.mark.parametrize("seed", range(20))
def test_a_sampled_value_is_in_its_range_and_near_its_quantile(seed):
    rng = np.random.default_rng(seed)
    low = 10 ** rng.uniform(-8, 3)
    high, position = low * (1 + 10 ** rng.uniform(-4, 6)), rng.uniform(0.01, 0.99)
    is_wide = high >= 20 * low
    expected = stats.loguniform(low, high) if is_wide else stats.uniform(low, high - low)
    dimension = parse_dimension("x", (low, high))
    assert expected.cdf(value := dimension.select_value(position)) == pytest.approx(
        position, abs=0.01
    )
    assert dimension.compute_position(value) == pytest.approx(position, abs=0.01)
    assert all(low <= dimension.select_value(x) <= high for x in (-1, 0, 1, 2))


def descend_twice(x, batch, first_rate, second_rate):
    """Both rates are best at the reciprocal of their curvature, 100 and 0.01."""
    x = x - x * (first_rate * jnp.array([100, 0]) + second_rate * jnp.array([0, 0.01]))
    return x, {"error": abs(x).sum()}


def test_an_algorithms_rates_are_found_in_ranges_of_eight_decades(tmp_path):
    algorithm = gt.Algorithm(lambda key: jnp.ones(2), descend_twice)
    settings = {"first_rate": (1e-5, 1e3), "second_rate": (1e-5, 1e3)}
    result = gt.tune(algorithm, steps=8, settings=settings, checkpoint=tmp_path)
    first, second = (result.best.hyperparams[x] for x in settings)
    expected = (1 - np.array([100 * first, 0.01 * second])) ** result.best.step
    assert result.best.train_state == pytest.approx(expected, rel=1e-3, abs=1e-9)
    assert result.best.score < 0.05 and str(gt.load(tmp_path)) == str(result)
    with pytest.raises(TypeError, match="needs settings"):
        gt.tune(algorithm, steps=8)
    with pytest.raises(TypeError, match="no schedule"):
        result.best.make_optimizer(10)


def test_a_second_rate_gets_the_schedule_and_a_tasks_own_names_are_left_alone():
    def make_sgd(learning_rate, extra_learning_rate, weight_decay=0.0):
        return optax.sgd(lambda count: 0 * learning_rate(count) + extra_learning_rate(count))

    def compute_loss(x, batch, warmup_fraction=0.5, weight_decay=2.0):
        return warmup_fraction * weight_decay * x**2 / 2

    task, settings = gt.Task(PARABOLA.init, compute_loss), {"extra_learning_rate": (1e-3, 0.1)}
    best = gt.tune(task, steps=10, optimizers=[make_sgd], settings=settings).best
    shape = best.hyperparams | {"warmup_fraction": best.hyperparams["tuned_warmup_fraction"]}
    rates = compute_rates(best.hyperparams["extra_learning_rate"], shape, 10)
    np.testing.assert_allclose(list_updates(best.tx, 10), -rates, rtol=1e-5)
    assert best.params == pytest.approx(2 * np.prod(1 - rates[: best.step]), rel=1e-5)


def test_an_initial_trial_comes_first_and_is_not_pruned():
    rows = [{"learning_rate": 1e-7, "b1": 0.3, "weight_decay": 0.25}, {"learning_rate": 0.2}]
    result = gt.tune(PARABOLA, steps=30, optimizers=[gt.adam], initial_trials=rows)
    for trial, row in enumerate(rows):
        assert result.status[trial, 0] == "finished"
        assert {name: result.trials[name][trial] for name in row} == row


def test_an_optimizer_is_rebuilt_for_another_length_also_after_loading(tmp_path):
    result = gt.tune(PARABOLA, steps=10, optimizers=[optax.sgd], checkpoint=tmp_path)
    best = result.best
    expected = -compute_rates(best.hyperparams["learning_rate"], best.hyperparams, 37)
    for run in best, gt.load(tmp_path).best, pickle.loads(pickle.dumps(result)).best:
        np.testing.assert_allclose(list_updates(run.make_optimizer(37), 37), expected, rtol=1e-4)
    swept = gt.sweep(PARABOLA, gt.sgd, {"learning_rate": [0.1]}, steps=2).best
    with pytest.raises(TypeError, match="not an optimizer that is built from `steps`"):
        swept.make_optimizer(10)


@pytest.mark.parametrize("line", ["make_sgd(0.1)", "gt.load('x')", "gt.sgd(0.1, mask=my_mask)"])
def test_a_stored_line_calls_nothing_but_optimizers(line):
    with pytest.raises(RuntimeError, match=r"Build it yourself: .*optax\.freeze"):
        build_from_code(line, ["['table']"])


@pytest.mark.parametrize("step_count", [26, 130])
def test_a_continued_run_equals_a_plain_loop_and_repeats_no_step(step_count):
    task, seen_steps = regression.create_task(), []
    space = SearchSpace.from_optimizers([gt.adam], None, ())
    parent = space.make_prior("adam", 40).replace_values({"weight_decay": 1.0})
    child = space.make_continuation(parent, step_count)

    def continue_from_midpoint(study):
        (first,) = trials = study.add_trials(space.make_trials([parent]), 40, 40)
        study.train_trials(trials, rung=5)
        study.save_branch_points(trials)
        (second,) = trials = study.add_trials(space.make_trials([child]), step_count, 1)
        study.continue_trial(first, second)
        study.train_trials(trials)

    algorithms = {"adam": GradientAlgorithm.from_task(task, space.optimizers["adam"])}
    config = StudyConfig(40, prune=True, search={})
    options = SweepOptions(algorithms, config, callback=lambda *x: seen_steps.append(x[2]))
    result = create_result(run_study(options, continue_from_midpoint, 2), options)
    assert min(seen_steps) == 21
    if step_count == 26:  # its few evaluations are marked, since one alone would draw no line
        assert result.plot_curves().lines[-1].get_marker() == "o"
    for seed in range(2):
        tx, weights = result.best.tx, task.init(jax.random.key(seed))

        def take_step(carry, rows, tx=tx):
            batch = jax.tree.map(lambda x: jnp.asarray(x)[rows], task.data.arrays)
            loss, grads = jax.value_and_grad(task.loss)(carry[0], batch)
            updates, state = tx.update(grads, carry[1], carry[0])
            return (carry[0] + updates, state), loss

        rows = task.data.indices(seed, 0, step_count)
        _, losses = jax.lax.scan(take_step, (weights, tx.init(weights)), rows)
        np.testing.assert_allclose(result.loss[1, seed, :step_count], losses, rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_a_continuation_has_its_parents_updates_up_to_the_midpoint(seed):
    rng, space = np.random.default_rng(seed), SearchSpace.from_optimizers([gt.adamw], None, ())
    for length in rng.integers(4, 4000, 40).tolist():
        parent = space.move_candidate(space.make_prior("adamw", length), rng.random(6))
        step_count = int(length * rng.uniform(0.5, 8))
        if (child := space.make_continuation(parent, step_count)) is None:
            assert parent.get_value("decay_fraction") > 0.5 or step_count <= length // 2
            continue
        first, second = map(space.get_hyperparams, (parent, child))
        assert first["weight_decay"] == second["weight_decay"]
        expected, actual = compute_rates(1, first, length), compute_rates(1, second, step_count)
        np.testing.assert_allclose(actual[: length // 2], expected[: length // 2], rtol=1e-6)


def accumulate_gradients(learning_rate, period):
    return optax.MultiSteps(optax.sgd(learning_rate), period)


def test_a_setting_that_changes_the_update_period_is_refused():
    with pytest.raises(ValueError, match="`period` changes the steps between the updates"):
        gt.tune(PARABOLA, steps=64, optimizers=[accumulate_gradients], settings={"period": [1, 4]})


def test_a_schedule_is_rebuilt_only_for_a_constant_update_period():
    def tune_with_period(period, **budget):
        optimizers = {"accumulating": functools.partial(accumulate_gradients, period=period)}
        return gt.tune(PARABOLA, optimizers=optimizers, **budget).best

    best = tune_with_period(4, steps=10)
    expected = -compute_rates(best.hyperparams["learning_rate"], best.hyperparams, 25)
    np.testing.assert_allclose(list_updates(best.make_optimizer(100), 100)[3::4], expected, 1e-4)

    def increase_period(count):
        return jnp.where(count < 8, 1, 4)

    with pytest.raises(ValueError, match="fits only the 16 steps"):
        tune_with_period(increase_period, steps=16).make_optimizer(100)
    with pytest.raises(ValueError, match="steps instead of seconds"):
        tune_with_period(increase_period, seconds=60)


def test_choices_that_share_a_name_stay_distinct_when_a_search_reopens(tmp_path):
    choices = [lambda x: x / 2, lambda x: x / 4]
    algorithm = gt.Algorithm(lambda key: 1.0, lambda x, batch, shrink: (shrink(x), {"error": x}))
    options = {"steps": 2, "settings": {"shrink": choices}, "checkpoint": tmp_path}
    for result in gt.tune(algorithm, **options), gt.tune(algorithm, **options):
        assert set(result.trials["shrink"]) == set(choices)
        assert result.best.hyperparams["shrink"] is choices[1]
