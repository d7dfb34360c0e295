"""Transparent SAM is scored at its last synchronization, never at perturbed weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import regression
from flax import nnx
from regression import X, Y

import gradtransforms as gt

SYNC_PERIOD = 3
STEP_COUNT = 8


def make_sam(learning_rate, make_outer=optax.sgd):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))
    return optax.contrib.sam(make_outer(learning_rate), ascent, SYNC_PERIOD)


OPTIMIZERS = {
    "chain": lambda learning_rate: optax.chain(optax.clip(2.0), make_sam(learning_rate)),
    "inject": optax.inject_hyperparams(lambda learning_rate: make_sam(learning_rate)),
}


def compute_trajectory(tx):
    """Return the weights after 0 to `STEP_COUNT` steps of a plain loop."""

    @jax.jit
    def take_step(params, opt_state, batch):
        updates, opt_state = tx.update(jax.grad(regression.loss)(params, batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    trajectory = [regression.init(jax.random.key(0))]
    opt_state = tx.init(trajectory[0])
    for batch in regression.iter_batches(STEP_COUNT):
        params, opt_state = take_step(trajectory[-1], opt_state, batch)
        trajectory.append(params)
    return np.array(trajectory)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_sweep_scores_the_last_synchronized_weights_at_every_step(name):
    make_optimizer, trials = OPTIMIZERS[name], {"learning_rate": [0.1]}
    task = regression.create_task()
    result = gt.sweep(task, make_optimizer, trials, steps=STEP_COUNT, eval_every=1, keep="last")
    trajectory = compute_trajectory(make_optimizer(0.1))
    synchronized = trajectory[np.arange(1, STEP_COUNT + 1) // SYNC_PERIOD * SYNC_PERIOD]
    expected = np.mean((synchronized @ X.T - Y) ** 2, 1)
    np.testing.assert_allclose(result.metrics["evaluation"][0, 0], expected, rtol=1e-4)
    np.testing.assert_allclose(result.best.params, synchronized[-1], rtol=1e-4)
    np.testing.assert_allclose(result.best.trained_params, trajectory[-1], rtol=1e-4)


def test_a_partition_evaluates_the_outer_optimizer_at_the_synchronized_weights():
    sam = make_sam(0.1, optax.contrib.schedule_free_sgd)
    tx = optax.partition({"w": sam, "b": optax.sgd(0.1)}, {"w": "w", "b": "b"})

    @jax.jit
    def train_and_evaluate(params):
        def take_step(_, carry):
            updates, opt_state = tx.update({"w": 1.0, "b": 1.0}, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), opt_state

        params, opt_state = jax.lax.fori_loop(
            0, SYNC_PERIOD + 1, take_step, (params, tx.init(params))
        )
        return gt.weights_to_evaluate(opt_state, params)

    # `w` has had one outer step and one adversarial step, and `b` four steps.
    actual = train_and_evaluate({"w": jnp.zeros(()), "b": jnp.zeros(())})
    assert actual == pytest.approx({"w": -0.1, "b": -0.4})


def test_the_synchronized_weights_are_found_in_an_nnx_optimizer():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make_sam(0.1), wrt=nnx.Param)
    for _ in range(SYNC_PERIOD + 1):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    weights = gt.weights_to_evaluate(optimizer.opt_state, nnx.state(model, nnx.Param))
    np.testing.assert_allclose(weights["bias"][...], -0.1, rtol=1e-5)
