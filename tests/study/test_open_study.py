import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression

import gradtransforms as gt

RATES = [0.003, 0.01, 0.03, 0.1]


def run_sweep(rates=RATES, task=None, optimizer=gt.sgd, **options):
    options = {"steps": 64, "eval_every": 32} | options
    return gt.sweep(
        task or regression.create_task(), optimizer, {"learning_rate": rates}, **options
    )


@pytest.mark.parametrize("options", [{}, {"keep": "best"}, {"keep": "average"}])
def test_an_extended_sweep_equals_a_single_sweep_and_trains_only_what_is_new(options):
    reported_runs = set()
    first = run_sweep(
        RATES[:2], seeds=2, callback=lambda *run: reported_runs.add(run[:2]), **options
    )
    before = first.loss.copy()
    reported_runs.clear()
    extended = first.extend({"learning_rate": [0.1 * 0.1, *RATES[2:]]}, seeds=3)
    assert reported_runs == {(t, s) for t in range(4) for s in range(3) if t >= 2 or s >= 2}
    regression.assert_same_result(extended, run_sweep(seeds=3, **options), rtol=1e-4)
    np.testing.assert_array_equal(first.loss, before)


def test_old_runs_take_no_more_than_the_few_steps_that_identify_the_task():
    task, steps = regression.add_step_counter(regression.create_task())
    first = run_sweep(RATES[:2], task)
    steps.clear()
    first.extend({"learning_rate": [0.2]})
    assert 64 <= len(steps) <= 64 + 3


def test_a_checkpoint_grows_to_a_larger_grid_in_its_order(tmp_path):
    reported_runs = set()
    run_sweep(np.geomspace(0.01, 0.1, 2), checkpoint=tmp_path)
    rates = np.geomspace(0.001, 0.1, 5)
    grown = run_sweep(
        rates, seeds=2, checkpoint=tmp_path, callback=lambda *run: reported_runs.add(run[:2])
    )
    assert reported_runs == {(t, s) for t in range(5) for s in range(2)} - {(2, 0), (4, 0)}
    regression.assert_same_result(grown, run_sweep(rates, seeds=2), rtol=1e-4)
    regression.assert_same_result(gt.load(tmp_path), grown, rtol=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_pruned_sweep_extends_to_the_same_winner_and_keeps_its_finished_trials(streamed):
    rates = np.geomspace(1e-4, 0.05, 16)
    options = {"steps": 256, "prune": True}
    options["task"] = (
        regression.create_task(list(regression.iter_batches(256))) if streamed else None
    )
    first = run_sweep(rates[:8], **options)
    extended = first.extend({"learning_rate": rates[8:]}, seeds=2)
    reference_result = run_sweep(rates, seeds=2, **options)
    np.testing.assert_array_equal(
        ~extended.pruned, ~reference_result.pruned | np.pad(~first.pruned, (0, 8))
    )
    np.testing.assert_allclose(
        extended.score[~reference_result.pruned],
        reference_result.score[~reference_result.pruned],
        1e-4,
    )


def test_one_optimizer_of_several_can_be_extended():
    first = run_sweep([0.01], optimizer={"sgd": gt.sgd, "adam": gt.adam})
    extended = first.extend({"sgd": {"learning_rate": [0.1]}})
    assert extended.optimizers.tolist() == ["sgd", "adam", "sgd"] and extended.leaders["sgd"] == 2
    assert extended.score[2] == pytest.approx(regression.run_numpy_sgd(0.1, 0, 64)[2], rel=1e-4)


def test_any_run_can_be_retrieved_and_a_pruned_one_has_its_last_state():
    rates = np.geomspace(1e-3, 0.1, 8)
    result = run_sweep(rates, seeds=2, prune=True)
    for trial, seed in (result.best.trial, 1), (0, 0):
        run = result.run(trial, seed)
        assert run.step == np.isfinite(result.loss[trial, seed]).sum()
        expected = regression.run_numpy_sgd(rates[trial], seed, run.step)[1]
        np.testing.assert_allclose(run.params, expected, rtol=1e-4)
    assert result.status[0, 0] == "pruned" and result.run(0).step < 64


def test_a_custom_loop_continues_from_the_best():
    best = run_sweep(optimizer=gt.adam, steps=20).best
    params, state, losses = best.params, best.opt_state, []
    for batch in list(regression.iter_batches(25))[best.step :]:
        loss, grads = jax.value_and_grad(regression.loss)(params, batch)
        updates, state = best.tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        losses.append(loss)
    longer = run_sweep(optimizer=gt.adam, steps=25)
    np.testing.assert_allclose(losses, longer.loss[best.trial, 0, 20:], rtol=1e-3)


class Reshuffled:
    def __init__(self):
        self.epochs = iter(range(99))

    def __iter__(self):
        return regression.iter_batches(64, next(self.epochs))


@pytest.mark.parametrize(
    ("data", "message"),
    [(lambda: regression.iter_batches(64), "only once"), (Reshuffled, "cannot be replayed")],
)
def test_data_that_cannot_be_replayed_is_refused(data, message):
    result = run_sweep(task=regression.create_task(data()), seeds=2)
    for call in lambda: result.run(0, 1), lambda: result.extend(seeds=3):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_task_that_has_changed_since_is_refused():
    scales = {"loss": 1.0, "evaluate": 1.0}
    task = gt.Task(
        regression.init,
        lambda w, batch: scales["loss"] * regression.loss(w, batch),
        regression.DATA,
        lambda w: scales["evaluate"] * w.sum(),
    )
    result = run_sweep(task=task)
    for name in scales:
        scales[name] = 2.0
        with pytest.raises(ValueError, match=f"Since this result was made.*{name}"):
            result.extend(seeds=2)
        scales[name] = 1.0


def test_a_loaded_result_says_how_to_continue(tmp_path):
    run_sweep(seeds=2).save(tmp_path)
    loaded = gt.load(tmp_path)
    np.testing.assert_allclose(loaded.run(1).params, regression.run_numpy_sgd(0.01, 0, 64)[1], 1e-4)
    for call in lambda: loaded.run(0, 1), lambda: loaded.extend(seeds=3):
        with pytest.raises(RuntimeError, match="checkpoint="):
            call()


def test_data_is_freed_with_the_result_and_needs_no_collector():
    gc.disable()
    try:
        before = {id(x) for x in jax.live_arrays()}
        rows = np.ones((54_321, 3), np.float32)
        task = gt.Task(regression.init, regression.loss, gt.minibatches((rows, rows[:, 0]), 8))
        reference = weakref.ref(task.data.arrays[0])
        run_sweep(task=task)
        del task
        assert reference() is None
        assert not [x for x in jax.live_arrays() if id(x) not in before and x.size >= 54_321]
    finally:
        gc.enable()


def test_a_hundred_thousand_trials_are_checkpointed_and_extended(tmp_path):
    rates = np.linspace(0.01, 1.99, 100_000)
    trials = [{"learning_rate": rate} for rate in rates.tolist()]
    options = {"steps": 2, "checkpoint": tmp_path}
    gt.sweep(regression.PARABOLA, gt.sgd, trials[::2], **options)
    result = gt.sweep(regression.PARABOLA, gt.sgd, trials, **options)
    np.testing.assert_allclose(result.score, 2 * (1 - rates) ** 4, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("form", [list, iter])
def test_more_seeds_can_select_a_trial_whose_model_was_not_kept(form, tmp_path):
    def run_with_seeds(seeds):
        task = gt.Task(
            regression.init,
            regression.loss,
            form(list(regression.iter_batches(200))),
            lambda w, seed, offset: w[0] * 0 + offset * (1 - 3 * seed),
        )
        trials = {"offset": np.arange(20.0)}
        return gt.sweep(task, gt.sgd(0.01), trials, steps=200, seeds=seeds, checkpoint=tmp_path)

    assert run_with_seeds(1).best.trial == 0
    best = run_with_seeds(2).best
    assert best.trial == 19
    np.testing.assert_allclose(best.params, regression.run_numpy_sgd(0.01, 0, 200)[1], rtol=1e-4)


def test_a_run_that_differs_when_retrained_has_its_own_score():
    drift = [0.0]

    def data(key, step):  # simulates other hardware: only the later steps change
        return jax.pure_callback(lambda: np.float32(drift[0]), jnp.zeros(())) * (step > 5)

    task = gt.Task(lambda key: 2.0, lambda x, batch: (x - batch) ** 2 / 2, data, lambda x: x**2)
    result = gt.sweep(task, gt.sgd, {"learning_rate": [0.1, 0.2]}, steps=10, seeds=2)
    assert result.run(0, 1).score == result.seed_scores[0, 1]
    drift[0] = 1.0
    with pytest.warns(UserWarning, match="was trained again"):
        run = result.run(0, 1)
    assert run.score == pytest.approx((2 * 0.9**10 + 1 - 0.9**4) ** 2)
    assert run.score == pytest.approx(run.params**2)


def test_a_sweep_on_a_long_list_with_nothing_to_evaluate_reopens(tmp_path):
    task = gt.Task(regression.init, regression.loss, list(regression.iter_batches(200)))
    call = {"trials": {"learning_rate": [0.01, 0.1]}, "steps": 200, "seeds": 2}
    result = gt.sweep(task, gt.sgd, checkpoint=tmp_path, **call)
    assert result.run(0, 1).score == result.seed_scores[0, 1]
    regression.assert_same_result(gt.sweep(task, gt.sgd, checkpoint=tmp_path, **call), result)
    wider = gt.sweep(task, gt.sgd, {"learning_rate": [0.01, 0.1, 0.2]}, steps=200, seeds=2)
    regression.assert_same_result(result.extend({"learning_rate": [0.2]}), wider, rtol=1e-4)
