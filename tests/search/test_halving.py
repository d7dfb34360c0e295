import jax.numpy as jnp
import numpy as np
import pytest
import regression
from regression import X, Y

import gradtransforms as gt
from gradtransforms.data import streams
from gradtransforms.execution import context
from gradtransforms.search import halving
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.run_table import RUNG_DIVISORS, RunTable, Status
from gradtransforms.study.trials import Trials

RATES = {"learning_rate": np.geomspace(1e-3, 3, 48)}


def create_cosine_optimizer(learning_rate):
    return gt.sgd(gt.warmup_cosine(learning_rate, 8, 160))


@pytest.mark.parametrize("memory", [400, 10**9])
def test_promoted_trials_match_a_full_sweep_and_the_pruned_keep_their_curves(memory, free_memory):
    options = {"steps": 160, "seeds": 2, "eval_every": 10}
    task = regression.create_task(list(regression.iter_batches(160)))
    full = gt.sweep(task, create_cosine_optimizer, RATES, **options)
    free_memory(memory)
    pruned = gt.sweep(task, create_cosine_optimizer, RATES, prune=True, **options)

    is_finished = np.isfinite(pruned.score)
    assert 2 <= is_finished.sum() <= 4 and pruned.best.score < 1.02 * full.best.score
    np.testing.assert_allclose(pruned.score[is_finished], full.score[is_finished], rtol=1e-4)
    for trial in np.flatnonzero(~full.diverged.any(1)):
        end = np.isfinite(pruned.loss[trial, 0]).sum()
        assert end in (10, 20, 40, 80, 160) and pruned.pruned[trial] == (end < 160)
        np.testing.assert_allclose(pruned.loss[trial, :, :end], full.loss[trial, :, :end], 2e-3)


@pytest.mark.parametrize("kind", ["plain", "state", "bfloat16", "no evaluate"])
def test_a_noisy_high_rate_is_ranked_by_its_average_and_wins(kind):
    """Until they decay, the best rates have the worst weights, but not the worst average."""
    curvature = np.float32([1] * 20 + [0.003] * 20)
    quadratic = gt.problems.quadratic(curvature, np.repeat([0.0, 10.0], 20), noise=0.3)
    task = {
        "plain": quadratic,
        "state": gt.Task(
            lambda key: (quadratic.init(key), 0),
            lambda w, batch, state: (quadratic.loss(w, batch), state + 1),
            quadratic.data,
            quadratic.evaluate,
        ),
        "bfloat16": gt.Task(
            lambda key: quadratic.init(key).astype(jnp.bfloat16),
            quadratic.loss,
            quadratic.data,
            quadratic.evaluate,
        ),
        "no evaluate": gt.Task(quadratic.init, quadratic.loss, quadratic.data),
    }[kind]

    def create_decaying_sgd(learning_rate):
        return gt.sgd(gt.warmup_cosine(learning_rate, 0, 1024))

    trials = {"learning_rate": np.geomspace(0.02, 1.5, 8)}
    full = gt.sweep(task, create_decaying_sgd, trials, steps=1024)
    assert full.best.trial >= 6
    assert (
        gt.sweep(task, create_decaying_sgd, trials, steps=1024, prune=True).best.trial
        == full.best.trial
    )


@pytest.mark.parametrize("order", [1, -1])
def test_no_trial_is_stopped_while_all_scores_are_equal(order):
    def create_delayed_optimizer(learning_rate):
        return gt.sgd(lambda count: learning_rate * (count >= 40))

    trials = {"learning_rate": np.geomspace(1e-5, 0.02, 16)[::order]}
    result = gt.sweep(
        gt.problems.quadratic(), create_delayed_optimizer, trials, steps=400, prune=True
    )
    assert result.best.score == pytest.approx(2 * 0.98**720, rel=1e-3)
    assert np.isfinite(result.loss[:, 0, 40]).all() and result.pruned.sum() == 14


@pytest.mark.parametrize("data", [None, [0.0]])
def test_slow_trials_are_restarted_when_the_early_leaders_overfit(data, tmp_path):
    """Descent from 2 to 0 passes the held-out optimum, 1. The rate that ends there is tiny."""
    task = gt.Task(lambda key: 2.0, lambda x, batch: x**2 / 2, data, lambda x: 1 + (x - 1) ** 2)
    options = {"trials": {"learning_rate": np.geomspace(1e-4, 0.1, 64)}, "steps": 1024}
    options |= {"prune": True, "eval_every": 128, "maximize": False}
    result = gt.sweep(task, gt.sgd, **options)
    # The early leaders, with rates from 0.005 up, all end near 0 and so score about 2.
    assert result.best.score < 1.3 and result.pruned.sum() >= 60
    with pytest.raises(KeyboardInterrupt):
        stop = regression.interrupt_after(np.isfinite(result.metrics["evaluation"]).sum() - 1)
        gt.sweep(task, gt.sgd, checkpoint=tmp_path, callback=stop, **options)
    regression.assert_same_result(gt.sweep(task, gt.sgd, checkpoint=tmp_path, **options), result)


def test_a_generator_resumes_though_other_trials_are_now_promoted(tmp_path, monkeypatch):
    """A checkpoint may hold another release's pruning decisions, which are then recomputed."""
    monkeypatch.setattr(streams, "MAX_MEMORY_BYTES", 1000)
    monkeypatch.setattr(context, "_WINDOW_CACHE_BYTES", 1000)

    def run_sweep(**options):
        task = regression.create_task(regression.iter_batches(4096))
        return gt.sweep(task, gt.sgd, RATES, steps=4096, eval_every=512, prune=True, **options)

    def interrupt_late(trial, seed, step, metrics):
        if step > 2048:
            raise KeyboardInterrupt

    def promote_without_best(table, trials, rung, count):
        order = halving.get_rung_scores(table, trials, rung).argsort()
        return np.sort(trials[order[1 : count + 1]])

    with monkeypatch.context() as other, pytest.raises(KeyboardInterrupt):
        other.setattr(halving, "select_promoted_trials", promote_without_best)
        run_sweep(checkpoint=tmp_path, callback=interrupt_late)
    resumed, fresh = run_sweep(checkpoint=tmp_path), run_sweep()
    np.testing.assert_allclose(resumed.score, fresh.score, rtol=1e-4)


def test_each_optimizer_keeps_its_best_and_higher_can_be_better():
    parabola = gt.problems.quadratic()
    task = gt.Task(parabola.init, parabola.loss, evaluate=lambda theta: -abs(theta))
    optimizers = {"fast": gt.sgd, "slow": lambda learning_rate: gt.sgd(learning_rate / 100)}
    trials = {"learning_rate": np.linspace(0.01, 0.1, 8)}
    result = gt.sweep(task, optimizers, trials, steps=32, prune=True, maximize=True)
    assert np.flatnonzero(~result.pruned).tolist() == [6, 7, 14, 15]
    assert result.best.trial == 7


def test_rungs_compile_nothing_new(compilations):
    task = gt.Task(regression.init, lambda w, batch: regression.loss(w, (X, Y)))
    result = gt.sweep(task, gt.sgd, RATES, steps=256, prune=True)
    assert result.pruned.sum() > 24 and len(compilations) <= 4 * 2


class ScriptedStudy:
    """A study with no JAX in it. Trial t scores `values[t]` at every rung."""

    can_restart_runs = True

    def __init__(self, values):
        self.values, self.step_count = np.array(values, float), 0
        trials = Trials.from_user_input(["only"], {"x": range(len(values))})
        config = StudyConfig(metric="loss", metrics=["loss"])
        self.table = RunTable.create_empty(config, trials, 1, 6400, 6400, float)

    def train_trials(self, trials, rung=None, future_stages=()):
        runs, step = self.table.runs, 6400 // (1 if rung is None else RUNG_DIVISORS[rung])
        self.step_count += (step - runs.step[trials]).sum()
        runs.step[trials] = step
        if rung is None:
            runs.status[trials], runs.score[trials] = Status.FINISHED, self.values[trials]
        else:
            runs.rung_score[trials, rung] = self.values[trials]
            runs.has_rung_score[trials, rung] = True

    def prune_trials(self, trials):
        self.table.runs.status[trials] = Status.PRUNED

    def list_finalists(self):
        halving.run_successive_halving(self)
        return np.flatnonzero(self.table.runs.status == Status.FINISHED).tolist()


def test_halving_finishes_the_best_for_a_seventeenth_of_the_work():
    study = ScriptedStudy(np.arange(128, 0, -1))
    assert study.list_finalists() == [126, 127] and study.step_count < 128 * 6400 / 17


def test_halving_keeps_ties_and_trials_that_have_no_rung_score():
    assert ScriptedStudy([1, 2, 2, 2, 3, np.nan, np.inf, 4]).list_finalists() == [0, 1, 2, 3, 5]
