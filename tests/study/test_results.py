import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from hypothesis import given, settings
from hypothesis import strategies as st
from regression import PARABOLA

import gradtransforms as gt


def assert_matches_numpy(result, rates, seed_count, step_count):
    expected = [
        [regression.run_numpy_sgd(rate, seed, step_count) for seed in range(seed_count)]
        for rate in rates
    ]
    np.testing.assert_allclose(result.loss, [[r[0] for r in row] for row in expected], rtol=2e-4)
    scores = np.mean([[r[2] for r in row] for row in expected], axis=1)
    np.testing.assert_allclose(result.score, scores, rtol=1e-4)
    assert result.best.hyperparams == {"learning_rate": rates[scores.argmin()]}
    np.testing.assert_allclose(result.best.params, expected[scores.argmin()][0][1], rtol=1e-4)


@settings(max_examples=5)
@given(st.integers(1, 11), st.integers(1, 3), st.sampled_from([1, 33, 1100]))
def test_any_number_of_trials_seeds_and_steps_matches_numpy(count, seeds, steps):
    rates = np.geomspace(1e-3, 0.1, count)
    result = gt.sweep(
        regression.create_task(), gt.sgd, {"learning_rate": rates}, steps=steps, seeds=seeds
    )
    assert_matches_numpy(result, rates, seeds, steps)


@pytest.mark.parametrize("chosen", [(1, False), (3, False), (4, True)])
@pytest.mark.parametrize("memory", [1, 10**9])
def test_results_do_not_depend_on_how_runs_are_batched(
    chosen, memory, set_batch_config, free_memory
):
    set_batch_config(*chosen)
    free_memory(memory)
    rates = np.geomspace(1e-3, 0.3, 7)
    result = gt.sweep(regression.create_task(), gt.sgd, {"learning_rate": rates}, steps=40, seeds=2)
    assert_matches_numpy(result, rates, 2, 40)


def test_the_stability_regimes_of_sgd_in_one_sweep():
    rates = np.array([-0.5, 0, 0.5, 1, 1.5, 2, 2.5])
    result = gt.sweep(PARABOLA, gt.sgd, {"learning_rate": rates}, steps=30)
    expected = 2 * (1 - rates[:, None]) ** (2 * np.arange(30))
    np.testing.assert_allclose(result.loss[:, 0], expected, rtol=1e-4)
    assert result.diverged[:, 0].tolist() == [True, False, False, False, False, False, True]


def test_without_evaluate_the_score_is_the_final_weights_training_loss():
    task = gt.Task(PARABOLA.init, PARABOLA.loss)
    result = gt.sweep(task, gt.sgd, {"learning_rate": [0.1]}, steps=2)
    assert result.best.score == pytest.approx(1.62**2 / 2)


@pytest.mark.parametrize("streamed", [False, True])
def test_without_evaluate_the_last_batch_does_not_pick_the_winner(streamed):
    for seed in range(4):
        random = np.random.default_rng(seed)
        x = random.normal(size=(2048, 3)).astype(np.float32)
        y = (x.sum(1) + random.normal(size=2048)).astype(np.float32)
        data = gt.minibatches((x, y), 16)
        data = [(x[rows], y[rows]) for rows in data.indices(0, 0, 256)] if streamed else data
        task = gt.Task(regression.init, regression.loss, data)
        result = gt.sweep(task, gt.sgd, {"learning_rate": np.geomspace(1e-3, 0.5, 16)}, steps=256)
        expected_scores = [np.mean((x @ result.run(trial).params - y) ** 2) for trial in range(16)]
        np.testing.assert_allclose(result.score, expected_scores, rtol=1e-4)


def test_a_non_finite_run_stops_affects_no_other_and_never_wins():
    rates = [1e6, 0.01, 1e3, 0.03, 1e9, 1e4]
    result = gt.sweep(regression.create_task(), gt.sgd, {"learning_rate": rates}, steps=200)
    assert result.diverged[:, 0].tolist() == [True, False, True, False, True, True]
    assert np.isnan(result.loss[0, 0, 10:]).all()
    assert result.score.argmin() == result.best.trial in (1, 3)
    for trial in 1, 3:
        expected = regression.run_numpy_sgd(rates[trial], 0, 200)[0]
        np.testing.assert_allclose(result.loss[trial, 0], expected, rtol=1e-3)


def test_diverged_runs_leave_the_batch(set_batch_config, monkeypatch):
    set_batch_config(4)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    task, calls = regression.add_step_counter(PARABOLA)
    trials = {"learning_rate": [0.01, 1e30, 1e30, 1e30] * 4}
    with jax.default_device(jax.devices()[0]):
        gt.sweep(task, gt.sgd, trials, steps=300, eval_every=8)
    assert 4 * 300 <= len(calls) <= 16 * 16 + 4 * 300


@pytest.mark.parametrize(
    ("losses", "score", "diverged"),
    [
        ([1] * 10 + [1e26] * 10, 1e26, True),
        ([1] * 10 + [50] * 10, 50, True),
        ([1] * 10 + [1e26] * 10, 1.5, True),  # a score that is bounded, as an error rate is
        ([1] * 10 + [1e26] * 10, 0.5, False),
        ([0.01] * 10 + [0.6] * 10, 0.2, False),  # fine-tuning that undoes overfitting
        ([1e-9] * 10 + [0.5] * 10, 1.5, False),  # a policy gradient's loss says little
        ([1] * 10 + [1e26] * 9 + [0.5], 50, False),
        ([1] * 19 + [50], 50, False),
        ([-5] * 10 + [-900] * 10, 50, False),
        ([0] * 10 + [0.01] * 10, 50, False),
        ([1] * 10 + [np.inf] + [1] * 9, 1, False),
        ([1] * 20, np.nan, True),
    ],
)
def test_what_counts_as_diverged(losses, score, diverged):
    """The loss at each step is given, and the untrained model scores 1."""
    table, scores = jnp.asarray(losses, jnp.float32), jnp.array([1, score], jnp.float32)

    def loss(params, batch):
        return batch + params - jax.lax.stop_gradient(params)

    task = gt.Task(
        lambda key: 0.0, loss, lambda key, step: table[step], lambda x: scores[(x != 0) * 1]
    )
    assert gt.sweep(task, gt.sgd(0.1), steps=20).diverged.item() == diverged


@pytest.mark.parametrize("clock", ["step", "state", "data"])
def test_a_penalty_that_is_ramped_in_is_no_divergence(clock):
    def compute_ramped_loss(theta, time):
        return theta**2 + time * ((theta - 1) ** 2 + 1)

    task = {
        "step": gt.Task(
            lambda key: 0.1, lambda theta, batch, step: compute_ramped_loss(theta, step)
        ),
        "state": gt.Task(
            lambda key: (0.1, 0), lambda x, b, state: (compute_ramped_loss(x, state), state + 1)
        ),
        "data": gt.Task(lambda key: 0.1, compute_ramped_loss, lambda key, step: step),
    }[clock]
    result = gt.sweep(task, gt.sgd, {"learning_rate": [1e-4, 0.01, 1.0]}, steps=20)
    assert result.diverged.ravel().tolist() == [False, False, True] and result.best.trial == 1


@pytest.mark.parametrize("evaluated", [False, True])
def test_a_batch_that_the_optimizer_skips_is_skipped(evaluated):
    batches = list(regression.iter_batches(20))
    nan_batches = batches[:3] + [(batches[0][0] * np.nan, batches[0][1])] + batches[3:]
    task = (
        regression.create_task(nan_batches)
        if evaluated
        else gt.Task(regression.init, regression.loss, nan_batches)
    )
    result = gt.sweep(task, optax.apply_if_finite(gt.sgd(0.1), 2), steps=21)
    losses, weights, _ = regression.run_numpy_sgd(0.1, 0, 20)
    np.testing.assert_allclose(result.loss[0, 0], np.insert(losses, 3, np.nan), rtol=1e-3)
    np.testing.assert_allclose(result.best.params, weights, rtol=1e-4)
    with pytest.warns(UserWarning, match="All failed by step 3.*apply_if_finite"):
        gt.sweep(task, gt.sgd, {"learning_rate": [0.01, 0.02, 0.03]}, steps=21)


@pytest.mark.parametrize(
    ("task", "advice"),
    [
        (gt.Task(lambda key: -1.0, lambda x, batch: jnp.sqrt(x)), "before any training"),
        (gt.Task(lambda key: 0.0, lambda x, batch: jnp.sqrt(x * x)), "the gradient is finite"),
        (gt.Task(PARABOLA.init, PARABOLA.loss, None, lambda x: jnp.log(-x)), "training loss fell"),
        (gt.problems.quadratic(100.0), "smaller learning rates"),
    ],
)
def test_advice_fits_the_cause_of_divergence(task, advice):
    with pytest.warns(UserWarning, match=advice):
        gt.sweep(task, gt.sgd, {"learning_rate": [0.1, 0.2]}, steps=9)


def test_unreliable_rankings_get_warnings():
    rates = {"learning_rate": [0.1, 0.2, 0.3]}
    with pytest.warns(UserWarning, match="Pass maximize=True if higher is"):
        gt.sweep(gt.Task(PARABOLA.init, PARABOLA.loss, None, lambda x: -x), gt.sgd, rates, steps=3)
    penalized = gt.Task(PARABOLA.init, lambda x, batch, l2: (x - 1) ** 2 + l2 * x**2)
    with pytest.warns(UserWarning, match="`l2` goes into the loss that ranks"):
        gt.sweep(penalized, gt.sgd(0.1), {"l2": [0.0, 0.1]}, steps=3)


def test_an_evaluate_that_consumes_a_generator_is_refused():
    validation = regression.iter_batches(3)
    task = gt.Task(
        regression.init,
        regression.loss,
        regression.DATA,
        lambda w: sum(regression.loss(w, batch) for batch in validation),
    )
    for _ in range(2):
        with pytest.raises(ValueError, match="generator.*validation="):
            gt.sweep(task, {"a": gt.sgd, "b": gt.adam}, {"learning_rate": [0.1]}, steps=2)


def test_a_last_step_that_makes_the_parameters_non_finite_is_divergence():
    task = gt.Task(lambda key: 0.0, lambda theta, batch: jnp.sqrt(theta * theta))
    assert gt.sweep(task, gt.sgd, {"learning_rate": [0.1]}, steps=1).diverged.item()


def test_best_is_the_best_mean_with_no_diverged_seed():
    table = jnp.array([[0.0, np.nan, np.nan], [0.1, 5, 5], [2, 2, 2], [3, 3, 3]])

    def init(key):
        return {"seed": jax.random.key_data(key)[1].astype(int), "x": 1.0}

    def evaluate(params, row):
        return table[jnp.asarray(row, int), params["seed"]]

    task = gt.Task(init, lambda params, batch: params["x"] ** 2, evaluate=evaluate)
    result = gt.sweep(task, gt.sgd, gt.grid(learning_rate=0.1, row=range(4)), steps=2, seeds=3)
    assert (result.best.trial, result.best.score, result.score[0]) == (2, 2, np.inf)
    assert result.best.params["seed"] == 0


def test_it_reports_when_every_run_diverged():
    with pytest.warns(UserWarning, match="Every trial diverged"):
        result = gt.sweep(PARABOLA, gt.sgd, {"learning_rate": [3.0, 9.0]}, steps=50)
    assert "Every trial diverged" in str(result)
    with pytest.raises(RuntimeError, match="Every trial diverged"):
        _ = result.best


def test_it_warns_only_when_the_winner_is_on_a_range_boundary():
    with pytest.warns(UserWarning, match=r"learning_rate for sgd, 0\.1, is the largest"):
        gt.sweep(PARABOLA, gt.sgd, {"learning_rate": [0.001, 0.1, 0.01]}, steps=5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        gt.sweep(PARABOLA, gt.sgd, {"learning_rate": [0.1, 0.9, 1.8]}, steps=5)


def test_an_optax_chain_matches_a_hand_written_loop():
    def create_chain(learning_rate, limit):
        return optax.chain(optax.clip_by_global_norm(limit), optax.adam(learning_rate))

    trials = gt.grid(learning_rate=[0.01, 0.1], limit=[0.5, 50.0])
    result = gt.sweep(regression.create_task(), create_chain, trials, steps=10)
    for trial, tx in enumerate(map(create_chain, *trials.values())):
        w = regression.init(jax.random.key(0))
        state = tx.init(w)
        for batch in regression.iter_batches(10):
            updates, state = tx.update(jax.grad(regression.loss)(w, batch), state)
            w = w + updates
        np.testing.assert_allclose(
            result.score[trial], regression.create_task().evaluate(w), rtol=1e-4
        )


def test_an_optimizer_that_needs_the_loss_gets_it():
    result = gt.sweep(PARABOLA, optax.polyak_sgd, {"max_learning_rate": [10.0]}, steps=3)
    np.testing.assert_allclose(result.loss[0, 0], [2, 0.5, 0.125], rtol=1e-5)


def test_ten_thousand_trials():
    rates = np.linspace(0.01, 1.99, 10_001)
    result = gt.sweep(PARABOLA, gt.sgd, {"learning_rate": rates}, steps=4)
    np.testing.assert_allclose(result.score, 2 * (1 - rates) ** 8, rtol=1e-3, atol=1e-9)


def test_a_model_of_which_few_copies_fit_runs_a_few_at_a_time(free_memory):
    size, live_counts = 250_000, []
    free_memory(12 * 4 * size)

    def evaluate(params):
        jax.debug.callback(
            lambda: live_counts.append(sum(x.size == size for x in jax.live_arrays()))
        )
        return params.mean()

    task = gt.Task(lambda key: jnp.ones(size), lambda w, batch: jnp.sum(w**2) / 2, None, evaluate)
    rates = np.linspace(0.1, 0.9, 12)
    result = gt.sweep(task, gt.sgd, {"learning_rate": rates}, steps=2, seeds=2)
    np.testing.assert_allclose(result.score, (1 - rates) ** 2, rtol=1e-3)
    assert 1 <= max(live_counts) <= 4


def test_progress_shows_on_request_and_not_in_a_pipe(capsys):
    for progress in None, True:
        gt.sweep(PARABOLA, gt.sgd, {"learning_rate": [0.1]}, steps=3, progress=progress)
        assert ("sweep" in capsys.readouterr().err) == bool(progress)
