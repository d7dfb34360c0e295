"""Behavior that depends on how JAX traces and lowers. A failure here means that JAX changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import regression

import gradtransforms as gt
from gradtransforms.tracing.jaxpr_analysis import TracedFunction


def make_loss(y, wrapper):
    """A loss that closes over y, where the lowered text may not show it."""
    jitted = jax.jit(lambda theta: jnp.mean((theta - y) ** 2) / 2)
    return {
        "jit": lambda theta, batch=None: jitted(theta),
        "jit in scan": lambda theta, batch=None: jax.lax.map(jitted, theta[None])[0],
        "jit in remat": lambda theta, batch=None: jax.checkpoint(jitted)(theta),
    }[wrapper]


@pytest.mark.parametrize("size", [3, 300, 1500])
@pytest.mark.parametrize("wrapper", ["jit", "jit in scan", "jit in remat"])
def test_a_second_sweep_trains_on_its_own_data(size, wrapper):
    for mean in 1, 7:
        loss = make_loss(np.full(size, mean, np.float32), wrapper)
        best = gt.sweep(gt.Task(lambda key: 0.0, loss, None, loss), gt.sgd(0.5), steps=30).best
        assert (best.params, best.score) == pytest.approx((mean, 0), abs=1e-5)


def test_a_column_that_picks_the_data_or_a_host_callback():
    losses = {
        name: make_loss(np.full(300, y, np.float32), "jit") for name, y in (("a", 1), ("b", 7))
    }

    def make_callback_loss(y):
        return lambda theta: (
            (theta - jax.pure_callback(lambda: np.float32(y), jnp.zeros(()))) ** 2 / 2
        )

    losses |= {"c": make_callback_loss(2), "d": make_callback_loss(3)}
    task = gt.Task(lambda key: 0.0, lambda theta, batch, name: losses[name](theta))
    result = gt.sweep(task, gt.sgd(0.5), {"name": list(losses)}, steps=30)
    assert [result.run(trial).params for trial in range(4)] == pytest.approx([1, 7, 2, 3])


@pytest.mark.parametrize("wrapper", [None, "jit"])
def test_later_rounds_compile_nothing(wrapper, compilations):
    loss = wrapper and make_loss(np.arange(1000, dtype=np.float32), wrapper)
    task = gt.Task(lambda key: 0.0, loss) if wrapper else regression.create_task()
    gt.sweep(task, gt.adam, {"learning_rate": [0.1, 0.2, 0.3]}, steps=5)
    compilations.clear()
    gt.sweep(task, gt.adam, {"learning_rate": [0.4, 0.5, 0.6]}, steps=9)
    assert compilations == []


def test_a_changed_closure_is_not_served_from_the_cache():
    scale = [1.0, np.ones(300)]
    task = gt.Task(lambda key: 2.0, lambda theta, batch: scale[0] * jnp.mean(scale[1] * theta**2))
    for number, array in (1.0, 1.0), (3.0, 1.0), (3.0, 5.0):
        scale[:] = number, np.full(300, array)
        result = gt.sweep(task, gt.sgd, {"learning_rate": [0.01]}, steps=1)
        assert result.loss.item() == pytest.approx(4 * number * array)


def test_what_a_jitted_function_closes_over_becomes_an_argument():
    traced = TracedFunction(make_loss(np.arange(1000, dtype=np.float32), "jit"), 0.0)
    assert [x.shape for x in traced.constants] == [(1000,)]
    assert traced([np.full(1000, 4, np.float32)], 0.0) == 8


def test_primitives_still_have_the_names_that_batching_looks_for():
    x = jnp.eye(2)
    assert TracedFunction(lambda x: jnp.convolve(x[0], x[1]), x).convolves
    assert TracedFunction(jnp.dot, x, x).multiplies_matrices
    for function in (
        jnp.linalg.qr,
        jnp.linalg.eigh,
        jnp.linalg.svd,
        jnp.linalg.inv,
        jnp.linalg.cholesky,
    ):
        assert TracedFunction(function, x).has_factorization
    for kind in "rbg", "threefry2x32":
        traced = TracedFunction(jax.random.normal, jax.random.key(0, impl=kind))
        assert traced.uses_rbg_prng == (kind == "rbg")
