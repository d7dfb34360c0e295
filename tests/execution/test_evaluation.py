"""Validation data, which weights are kept, early stopping and callbacks."""

import threading

import jax.numpy as jnp
import numpy as np
import pytest
import regression
from regression import DATA, PARABOLA, X, Y

import gradtransforms as gt

RATES = {"learning_rate": [0.01, 0.1]}
UNEVEN = [(X[:32], Y[:32]), (X[32:48], Y[32:48]), (X[48:], Y[48:])]
# Descent from 2 to 0 passes the held-out optimum, 1, and so overfits.
OVERFITS = gt.Task(PARABOLA.init, PARABOLA.loss, evaluate=lambda theta: 1 + (theta - 1) ** 2)


@pytest.mark.parametrize(
    "form", [lambda: gt.minibatches((X, Y), 16), lambda: UNEVEN, UNEVEN.__iter__]
)
@pytest.mark.parametrize("evaluate", [None, lambda w, batch: {"loss": regression.loss(w, batch)}])
def test_each_validation_row_counts_once(form, evaluate):
    task = gt.Task(regression.init, regression.loss, DATA, evaluate, validation=form())
    result = gt.sweep(task, gt.sgd, RATES, steps=10, eval_every=5)
    expected = [[regression.run_numpy_sgd(rate, 0, n)[2] for n in (5, 10)] for rate in (0.01, 0.1)]
    np.testing.assert_allclose(result.metrics["loss"][:, 0], expected, rtol=1e-4)


def test_each_row_counts_once_in_batches_that_are_time_major():
    sequences = np.float32(np.arange(7 * 9).reshape(7, 9) ** 2)
    batches = [(sequences[:, i : i + 4], sequences[0, i : i + 4]) for i in (0, 4, 8)]

    def evaluate(theta, batch):
        return {"loss": theta**2 + jnp.mean(batch[0].sum(0) - batch[1])}

    task = gt.Task(PARABOLA.init, PARABOLA.loss, None, evaluate, validation=batches)
    score = gt.sweep(task, gt.sgd(1.0), steps=1).best.score
    assert score == pytest.approx(sequences[1:].sum(0).mean())


def test_loss_outputs_are_validated_too():
    def loss(w, batch):
        return regression.loss(w, batch), {"positive": jnp.mean(batch[1] > 0)}

    result = gt.sweep(gt.Task(regression.init, loss, DATA, validation=UNEVEN), gt.sgd(0.1), steps=2)
    assert result.metrics["positive"].item() == pytest.approx(np.mean(Y > 0))


def compute_validation_curve(rate, steps):
    thetas = 2 * (1 - rate) ** np.arange(1, steps + 1)
    return thetas, 1 + (thetas - 1) ** 2


@pytest.mark.parametrize("prune", [False, True])
def test_the_best_evaluation_is_scored_and_its_model_returned(prune):
    rates = [0.001, 0.05, 0.3]
    options = {"steps": 64, "eval_every": 1, "keep": "best", "prune": prune}
    result = gt.sweep(OVERFITS, gt.sgd, {"learning_rate": rates}, seeds=2, **options)
    for trial, seed in (1, 0), (2, 1):
        thetas, curve = compute_validation_curve(rates[trial], 64)
        run = result.run(trial, seed)
        assert run.step == run.opt_state.count == curve.argmin() + 1
        assert (run.score, run.params) == pytest.approx((curve.min(), thetas[curve.argmin()]), 1e-5)
    assert result.best.trial == np.argmin(
        [compute_validation_curve(rate, 64)[1].min() for rate in rates]
    )


def test_patience_stops_a_run_early():
    task, steps = regression.add_step_counter(OVERFITS)
    result = gt.sweep(
        task, gt.sgd, {"learning_rate": [0.1, 1e-4]}, steps=200, eval_every=1, patience=3
    )
    assert result.status.ravel().tolist() == ["stopped early", "finished"]
    assert result.best.step == compute_validation_curve(0.1, 200)[1].argmin() + 1 == 7
    assert np.isfinite(result.loss[0, 0]).sum() == 10 and len(steps) == 210


def test_a_run_that_diverges_after_its_best_evaluation_keeps_it():
    def create_diverging_sgd(learning_rate):
        return gt.sgd(lambda count: jnp.where(count < 8, learning_rate, 1e30))

    with pytest.warns(UserWarning, match="best trial, 0, diverged.*that of step 8"):
        result = gt.sweep(
            PARABOLA, create_diverging_sgd, {"learning_rate": [0.5, 30]}, steps=20, keep="best"
        )
    assert result.status.ravel().tolist() == ["diverged", "diverged"] and result.diverged.all()
    assert "3.052e-05 (diverged)" in str(result) and result.score[1] == np.inf
    assert result.best.params == 2 * 0.5**8


def test_the_average_follows_its_formula():
    theta = average = 2.0
    for step in range(50):
        theta *= 1 - 1.9
        average += (theta - average) * 17 / (step + 17)
    best = gt.sweep(PARABOLA, gt.sgd(1.9), steps=50, keep="average").best
    assert (best.params, best.trained_params) == pytest.approx((average, theta), rel=1e-3)
    assert best.score == pytest.approx(average**2 / 2, rel=1e-2)


def test_overfitting_is_reported_and_a_falling_curve_is_not():
    trials = {"learning_rate": [0.05, 0.1, 0.2]}
    with pytest.warns(UserWarning, match='The runs overfit.*keep="best"'):
        result = gt.sweep(OVERFITS, gt.sgd, trials, steps=64, eval_every=4, maximize=False)
    assert "before you widen it" in result.cautions[-1]
    assert "overfit" not in str(gt.sweep(PARABOLA, gt.sgd, trials, steps=64, eval_every=4))


def test_the_callback_receives_each_evaluation_in_order_and_in_the_callers_thread():
    evaluations = {}

    def callback(trial, seed, step, metrics):
        assert threading.get_ident() == me
        evaluations.setdefault((trial, seed), []).append((step, metrics["evaluation"]))

    me = threading.get_ident()
    result = gt.sweep(
        regression.create_task(), gt.sgd, RATES, steps=10, seeds=2, eval_every=4, callback=callback
    )
    assert len(evaluations) == 4 and (result.seconds > 0).all()
    for run, actual in evaluations.items():
        assert actual == list(zip([4, 8, 10], result.metrics["evaluation"][run]))
