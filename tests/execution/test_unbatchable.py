"""A function that `vmap` refuses is computed one run at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import gradtransforms as gt

RATES = np.linspace(0.05, 0.8, 16)


def scale_on_host(x):
    one = jax.pure_callback(np.ones_like, x, jax.lax.stop_gradient(x))
    return x * one


def scale_by_ragged_dot(x):
    return jax.lax.ragged_dot(x[:, None], jnp.ones((2, 1, 1)), jnp.array([1, 2]))[:, 0]


@pytest.mark.parametrize("identity", [scale_on_host, scale_by_ragged_dot])
@pytest.mark.parametrize("config", [(8,), (8, True)])
def test_a_loss_without_a_batching_rule_trains(identity, config, set_batch_config, tmp_path):
    def compute_loss(x, batch=None):
        return jnp.sum(identity(x) ** 2) / 2

    set_batch_config(*config)
    task = gt.Task(lambda key, seed: identity(jnp.ones(3) + seed), compute_loss, None, compute_loss)
    result = gt.sweep(task, gt.sgd, {"learning_rate": RATES}, steps=3, seeds=2, checkpoint=tmp_path)
    expected = 1.5 * np.outer((1 - RATES) ** 6, [1, 4])
    np.testing.assert_allclose(result.seed_scores, expected, rtol=1e-4)


def test_an_ordered_callback_gets_each_step_of_each_run_once():
    logged = []

    def step(x, batch, step, rate):
        io_callback(
            lambda *values: logged.append(tuple(map(float, values))), None, rate, step, ordered=True
        )
        return (1 - rate) * x, {"loss": x}

    result = gt.sweep(gt.Algorithm(lambda key: 1.0, step), trials={"rate": RATES[:15]}, steps=3)
    jax.effects_barrier()
    np.testing.assert_allclose(result.score, (1 - RATES[:15]) ** 2, rtol=1e-5)
    by_run = sorted(logged, key=lambda values: values[0])
    np.testing.assert_allclose(by_run, [(x, i) for x in RATES[:15] for i in range(3)], rtol=1e-6)
