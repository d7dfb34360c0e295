"""Checkpoints that earlier releases wrote. The directories are never regenerated."""

import pickle
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
import stored_tasks
from regression import DATA, X, Y

import gradtransforms as gt

TRIALS = {"learning_rate": [0.01, 0.03], "momentum": [0.5, 0.5]}


@pytest.fixture
def copy_fixture(tmp_path):
    return lambda name: shutil.copytree(Path(__file__).parent / name, tmp_path / name)


def init_ones(key):
    return jnp.ones(3)


def run_stored_sweep(
    directory, loss=regression.loss, evaluate=jnp.sum, optimizer=gt.sgd, seeds=2, **overrides
):
    """The call that wrote "finished", and "unfinished", which was stopped after 16 steps."""
    task, options = (
        gt.Task(init_ones, loss, DATA, evaluate),
        {"steps": 64, "eval_every": 16} | overrides,
    )
    return gt.sweep(task, {"sgd": optimizer}, TRIALS, seeds=seeds, checkpoint=directory, **options)


@pytest.mark.parametrize("seeds", [2, 3])
@pytest.mark.parametrize("name", ["finished", "unfinished"])
@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_checkpoints_open_with_all_their_data(version, name, seeds, copy_fixture):
    directory = copy_fixture(f"{version}/{name}")
    if name == "finished":
        opened = gt.load(directory)
        assert opened.best.score == pytest.approx(opened.seed_scores.mean(1).min())
    result = run_stored_sweep(directory, seeds=seeds)
    for (trial, seed), _ in np.ndenumerate(result.diverged):
        w, velocity, losses = np.ones(3), 0, []
        for x, y in regression.iter_batches(64, seed):
            losses.append(np.mean((x @ w - y) ** 2))
            velocity = 0.5 * velocity + 2 * x.T @ (x @ w - y) / len(x)
            w = w - [0.01, 0.03][trial] * velocity
        np.testing.assert_allclose(result.loss[trial, seed], losses, rtol=1e-3)
        if (trial, seed) == (result.best.trial, 0):
            np.testing.assert_allclose(gt.load(directory).best.params, w, rtol=1e-4)


@pytest.mark.parametrize(
    "edit",
    [
        {"loss": lambda w, batch: regression.loss(w, batch) + 0.01 * w @ w},
        {"evaluate": jnp.mean},
        {"optimizer": lambda learning_rate, momentum: gt.sgd(2 * learning_rate, momentum)},
    ],
)
@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_an_edit_is_detected_after_an_upgrade(version, edit, copy_fixture):
    with pytest.raises(ValueError, match="has changed"):
        run_stored_sweep(copy_fixture(f"{version}/finished"), **edit)


def test_format_1_resumes_in_the_middle_of_pruning_a_stream(copy_fixture):
    task, directory = (
        gt.Task(init_ones, regression.loss, list(regression.iter_batches(64))),
        copy_fixture("format_1/pruning"),
    )
    trials = {"learning_rate": np.geomspace(1e-3, 0.3, 8)}
    result = gt.sweep(task, gt.adam, trials, steps=64, prune=True, checkpoint=directory)
    full, finished = gt.sweep(task, gt.adam, trials, steps=64), ~result.pruned
    assert finished.sum() >= 2 and (result.status[~finished] == "pruned").all()
    np.testing.assert_allclose(result.loss[finished], full.loss[finished], rtol=1e-3)
    np.testing.assert_allclose(result.score[finished], full.score[finished], rtol=1e-3)


def test_format_1_resumes_with_muon_soap_and_a_chain(copy_fixture):
    def loss(params, batch):
        return regression.loss(params["kernel"].sum(1) + params["bias"], batch)

    def chain(learning_rate):
        return optax.chain(optax.clip(1.0), gt.adam(learning_rate))

    start = {"kernel": jnp.eye(3, 2), "bias": jnp.zeros(3)}
    task = gt.Task(lambda key: start, loss, DATA, lambda params: loss(params, (X, Y)))
    optimizers, directory = (
        {"muon": gt.muon, "soap": gt.soap, "chain": chain},
        copy_fixture("format_1/matrices"),
    )
    before = np.load(directory / "1/default/arrays.npz")["loss"][..., :16]
    options = {"trials": {"learning_rate": [0.1]}, "steps": 64, "eval_every": 16}
    result = gt.sweep(task, optimizers, checkpoint=directory, **options)
    np.testing.assert_array_equal(result.loss[..., :16], before)
    assert (result.score < 0.1).all()
    np.testing.assert_allclose(result.loss[2], gt.sweep(task, chain, **options).loss[0], rtol=1e-3)


def compute_whole_set_loss(rate):
    """The validation loss after the 64 steps of `stored_tasks.run_validated_sweep`."""
    weights = np.ones(3)
    for x, y in regression.iter_batches(64):
        weights -= rate * 2 * x.T @ (x @ weights - y) / len(x)
    x, y = map(np.concatenate, zip(*stored_tasks.BATCHES))
    return np.mean((x @ weights - y) ** 2)


@pytest.mark.filterwarnings("error:.*earlier release")
@pytest.mark.parametrize("name", ["format_2/mean_unfinished", "format_3/mean_unfinished"])
def test_a_sweep_whose_metric_is_a_mean_resumes(name, copy_fixture):
    result = stored_tasks.run_validated_sweep(None, checkpoint=copy_fixture(name))
    assert result.score == pytest.approx(
        list(map(compute_whole_set_loss, stored_tasks.RATES)), 1e-4
    )


@pytest.mark.parametrize("name", ["rmse_finished", "rmse_unfinished"])
def test_scores_of_an_earlier_definition_are_archived_and_computed_again(name, copy_fixture):
    directory = copy_fixture(f"format_2/{name}")
    earlier = gt.load(directory) if name == "rmse_finished" else None
    with pytest.warns(UserWarning, match="earlier release.*starts again"):
        result = stored_tasks.run_validated_sweep(stored_tasks.compute_rmse, checkpoint=directory)
    expected = np.sqrt(list(map(compute_whole_set_loss, stored_tasks.RATES)))
    assert result.score == pytest.approx(expected, 1e-4) == gt.load(directory).score
    if earlier is not None:
        regression.assert_same_result(gt.load(directory / "earlier-release"), earlier, rtol=0)


def test_a_finished_search_of_0_2_0_is_returned_with_its_cosine_schedule(copy_fixture):
    stored = gt.load(directory := copy_fixture("format_2/tune_finished"))
    result = stored_tasks.run_regression_tune(checkpoint=directory)
    regression.assert_same_result(result, stored, rtol=0)
    rate, decay = (stored.best.hyperparams[x] for x in ("learning_rate", "weight_decay"))
    assert result.best.tx == gt.adamw(gt.warmup_cosine(rate, 2, 40), weight_decay=decay)
    expected = gt.adamw(gt.warmup_cosine(rate, 5, 100), weight_decay=decay)
    assert stored.best.make_optimizer(100) == result.best.make_optimizer(100) == expected


@pytest.mark.parametrize(
    ("name", "run_tune"),
    [
        ("format_2/tune_unfinished", stored_tasks.run_regression_tune),
        ("format_3/tune_unfinished", stored_tasks.run_classifier_tune),
        ("format_3/tune_stable_decay_unfinished", stored_tasks.run_classifier_tune),
    ],
)
def test_an_unfinished_search_keeps_its_trials_and_schedule(name, run_tune, copy_fixture):
    directory = copy_fixture(name)
    with np.load(directory / "snapshot.npz") as snapshot:
        stored_loss = snapshot["runs.loss"]
    result = run_tune(checkpoint=directory)
    assert not (directory / "earlier-release").exists()
    assert ("warmup_stable_decay" if "stable" in name else "warmup_cosine") in str(result)
    is_stored = np.isfinite(stored_loss)
    assert (result.loss[: len(stored_loss), 0][is_stored] == stored_loss[is_stored]).all()
    assert result.best.score == pytest.approx(run_tune().best.score, rel=0.2)
    regression.assert_same_result(run_tune(checkpoint=directory), result, rtol=0)


def test_a_classifiers_search_restarts_under_the_selection_score(copy_fixture):
    with pytest.warns(UserWarning, match="earlier release"):
        directory = copy_fixture("format_2/tune_classifier_unfinished")
        result = stored_tasks.run_classifier_tune(checkpoint=directory)
    assert "selection score" in result.metrics
    assert result.best.score == pytest.approx(
        stored_tasks.run_classifier_tune().best.score, rel=0.2
    )


def test_format_3_keeps_statuses_and_the_state_of_averaged_weights(copy_fixture):
    opened = gt.load(directory := copy_fixture("format_3/diverged_after_best"))
    assert opened.status.item() == "diverged" and opened.best.params == 2 * 0.5**8
    assert stored_tasks.run_diverging_sweep(checkpoint=directory).best.step == 8
    best = stored_tasks.run_averaged_sweep(
        checkpoint=copy_fixture("format_3/averaged_unfinished")
    ).best
    theta = average = 2.0
    total = 0.0
    for step in range(64):
        total, theta = total + average, 0.9 * theta
        average += (theta - average) * 17 / (step + 17)
    assert best.state == pytest.approx(total, rel=1e-4)


def test_a_result_and_a_run_that_0_2_0_pickled_load():
    """Three steps on theta**2 / 2 from 2: SGD at the rates 0.1 and 0.5, and momentum at 0.5."""
    result, run = pickle.loads(Path(__file__).with_name("result_0_2_0.pickle").read_bytes())
    expected = [2 * 0.9**3, 2 * 0.5**3, -0.5]
    np.testing.assert_allclose(result.seed_scores.T, [np.square(expected) / 2] * 2, rtol=1e-5)
    assert [result.run(trial).params for trial in range(3)] == pytest.approx(expected)
    assert result.trials["momentum"].tolist() == [None, None, 0.5] and "3 trials" in str(result)
    assert (run.params, run.hyperparams) == (expected[1], {"learning_rate": 0.5})
