"""A whole run has the derivatives that finite differences give it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from optimizer_catalog import OPTIMIZERS, apply_step, assert_close, sample_tree

import gradtransforms as gt

HYPERPARAMS = {
    "sgd": {"momentum": 0.8},
    "adagrad": {"eps": 0.1},
    "rmsprop": {"decay": 0.8, "momentum": 0.5, "eps": 0.1},
    "adam": {"b1": 0.8, "b2": 0.9, "eps": 0.1},
    "adamw": {"b1": 0.8, "b2": 0.9},
    "lion": {"b1": 0.8, "b2": 0.9},
    "muon": {"beta": 0.8, "adam_b2": 0.9},
    "soap": {"b1": 0.8, "b2": 0.9, "eps": 0.1},
    "steepest_descent": {"momentum": 0.8},
    "user_rule": {"b1": 0.8, "b2": 0.9},
}


def compute_loss(params):
    # Nothing depends on b[1], so its gradient is exactly zero at every step.
    return jnp.sum((jnp.tanh(params["w"]) - 0.3 * params["b"][0]) ** 2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gradient_of_a_run_matches_finite_differences(name):
    def compute_final_loss(vector):
        peak, hyperparams, params = unravel(vector)
        tx = OPTIMIZERS[name](gt.warmup_cosine(peak, 1, 6), **hyperparams)

        def run_step(carry, _):
            return apply_step(tx, *carry, jax.grad(compute_loss)(carry[0])), None

        return compute_loss(jax.lax.scan(run_step, (params, tx.init(params)), length=5)[0][0])

    with jax.enable_x64():
        hyperparams = {"weight_decay": 0.1, **HYPERPARAMS.get(name, {})}
        point, unravel = ravel_pytree((0.05, hyperparams, sample_tree(0, dtype=np.float64)))
        evaluate, h = jax.jit(jax.value_and_grad(compute_final_loss)), 1e-6
        differences = [
            (float(evaluate(point + h * e)[0]) - float(evaluate(point - h * e)[0])) / (2 * h)
            for e in np.eye(point.size)
        ]
        assert_close(evaluate(point)[1], np.array(differences), rtol=1e-4, atol=1e-7)


def sum_first_update(tx, w):
    g = w * jnp.array([1.0, 0.0])
    return tx.update(g, tx.init(g))[0].sum()


@pytest.mark.parametrize(
    "tx, root",
    [
        (gt.adam(1.0, eps=0.1), 1),
        (gt.adagrad(1.0, eps=0.1), 1),
        (gt.rmsprop(1.0, eps=0.1), 0.1**0.5),
        (gt.rmsprop(1.0, eps=0.1, centered=True), 0.3),
    ],
)
def test_a_zero_gradient_leaves_first_and_second_derivatives_right(tx, root):
    """The step is −w / (root·w + 0.1). For Adam its derivative at 1 is −0.082645."""

    def run_step(w):
        return sum_first_update(tx, w)

    def compute_derivatives(w):
        first = jax.grad(run_step)
        return (
            run_step(w),
            first(w),
            jax.jacfwd(run_step)(w),
            jax.grad(first)(w),
            jax.jacfwd(first)(w),
        )

    value, derivative, second_derivative = (
        -1 / (root + 0.1),
        -0.1 / (root + 0.1) ** 2,
        0.2 * root / (root + 0.1) ** 3,
    )
    assert_close(
        jax.jit(compute_derivatives)(1.0),
        (value, derivative, derivative, second_derivative, second_derivative),
        rtol=1e-4,
    )


@pytest.mark.parametrize("make", [gt.adagrad, gt.rmsprop, gt.adam])
def test_zero_over_zero_has_a_zero_derivative(make):
    derivative = jax.grad(sum_first_update, argnums=1)
    assert_close(jax.jit(derivative)(make(1.0, eps=0), 1.0), 0)


def test_decay_rates_of_zero_have_their_one_sided_derivative():
    def compute_second_update(b1):
        tx = gt.adam(1.0, b1=b1, b2=0.0, eps=0.0)
        return tx.update(1.0, tx.update(3.0, tx.init(0.0))[1])[0]

    # m̂ = (3β + 1) / (1 + β), and the denominator is 1.
    assert_close(jax.jit(jax.grad(compute_second_update))(0.0), -2)


def test_the_rate_has_a_derivative_through_16_bit_rounding():
    def compute_updated_weight(rate, weight):
        tx = gt.sgd(rate)
        return apply_step(tx, weight, tx.init(weight), jnp.full_like(weight, 3))[0].astype(float)

    for dtype in jnp.bfloat16, jnp.float16:
        assert jax.jit(jax.grad(compute_updated_weight))(1e-5, dtype(1)) == -3
