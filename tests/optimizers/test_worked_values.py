"""The textbook's worked values, and the properties that explain each optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optimizer_catalog import assert_close, assert_same, compute_updates, run_descent

import gradtransforms as gt


def compute_quadratic_loss(theta):
    return theta**2 / 2


def compute_trajectory(tx, steps=40):
    return np.asarray(run_descent(tx, compute_quadratic_loss, jnp.float32(2), steps)[0], np.float64)


@pytest.mark.parametrize(
    "tx, expected",
    [
        (gt.sgd(0.1), 2 * 0.9 ** np.arange(1, 41)),
        (gt.sgd(0.1, momentum=0.9), [1.8, 1.44]),
        (gt.sgd(0.1, momentum=0.9, nesterov=True), [2 - 0.1 * (2 + 0.9 * 2)]),
        (gt.adagrad(0.1), [1.9, 1.831125]),
        (gt.rmsprop(0.1), [1.683772, 1.473875]),
        (gt.adam(0.1), [1.9]),
        (gt.adam(0.1, bias_correction=False), [1.683772]),
        (gt.adamw(0.1, weight_decay=0.5), [1.8]),
    ],
)
def test_steps_on_a_quadratic(tx, expected):
    assert_close(compute_trajectory(tx)[: len(expected)], np.array(expected), rtol=0, atol=1e-6)


def test_state_on_a_quadratic():
    _, momentum = run_descent(gt.sgd(0.1, momentum=0.9), compute_quadratic_loss, jnp.float32(2), 40)
    assert_close(momentum.trace[:2], np.array([2, 3.6]))
    _, adam = run_descent(gt.adam(0.1), compute_quadratic_loss, jnp.float32(2), 40)
    assert_close([adam.mu[0], adam.nu[0], adam.count[0]], [0.2, 0.004, 1], atol=0)
    masses = [gt.Decay.of("beta", beta).mass(1) for beta in (0.9, 0.999)]
    assert_close([adam.mu[0] / masses[0], adam.nu[0] / masses[1]], [2, 4])


def test_zero_momentum_is_sgd_exactly():
    assert_same(compute_trajectory(gt.sgd(0.1, momentum=0.0)), compute_trajectory(gt.sgd(0.1)))


def test_one_sgd_step():
    tx = gt.sgd(0.1)
    assert gt.apply_updates(5.0, tx.update(3.0, tx.init(5.0))[0]) == pytest.approx(4.7)


def test_momentum_under_a_constant_gradient_reaches_ten_times_the_gradient():
    assert_close(compute_updates(gt.trace(0.9), np.full(200, 3.0))[0][-1], 30)


def test_momentum_damps_an_oscillation():
    u, _ = compute_updates(gt.trace(0.9), np.tile([1.0, -1.0], 100))
    assert_close(u[:4], np.array([1, -0.1, 0.91, -0.181]))
    assert_close(u[-2:], np.array([1, -1]) / 1.9)


def test_only_noise_takes_descent_off_a_saddle():
    def compute_saddle_loss(theta, noise=0.0):
        return (theta[0] ** 2 - theta[1] ** 2) / 2 + noise * theta.sum()

    for tx in gt.sgd(0.1), gt.sgd(0.1, 0.9), gt.adam(0.1):
        assert not run_descent(tx, compute_saddle_loss, jnp.zeros(2), 100)[0].any()

    tx, theta = gt.sgd(0.1), jnp.zeros(2)
    state, gradient = tx.init(theta), jax.jit(jax.grad(compute_saddle_loss))
    for noise in np.random.default_rng(0).permutation([0.01, -0.01] * 50):
        update, state = tx.update(gradient(theta, noise), state)
        theta = theta + update
    assert compute_saddle_loss(theta) < -1


def test_bias_correction_compensates_for_zero_initialization():
    gradients = np.random.default_rng(0).normal(3, 1, (20, 4000))
    _, states = compute_updates(gt.scale_by_adam(), gradients)
    assert_close(states.mu.mean(axis=1), 3 * (1 - 0.9 ** np.arange(1, 21)), rtol=0.02)
    for beta, first in (0.9, 10), (0.999, 1000):
        factor = 1 / gt.Decay.of("beta", beta).mass(jnp.arange(1, 20_001))
        assert_close([factor[0], factor[-1]], [first, 1])
        assert (np.diff(factor) <= 0).all()


@given(exponent=st.floats(-3, 18), sign=st.sampled_from([-1, 1]))
def test_adam_steps_by_the_rate_at_every_scale(exponent, sign):
    updates, _ = compute_updates(gt.adam(0.1), np.full(200, sign * 10.0**exponent))
    assert_close(updates, -0.1 * sign, rtol=1e-4)


def test_adam_keeps_moving_under_pure_noise():
    noise = np.random.default_rng(0).normal(size=(4000, 100))
    updates = np.asarray(compute_updates(gt.adam(1.0), noise)[0][2000:])
    assert abs(updates.mean()) < 0.01
    assert np.sqrt(np.mean(updates**2)) == pytest.approx(np.sqrt(0.1 / 1.9), rel=0.02)


def test_a_small_step_lowers_the_loss_by_the_squared_gradient():
    def compute_decrease(rate):
        return compute_quadratic_loss(2) - compute_quadratic_loss(
            compute_trajectory(gt.sgd(rate))[0]
        )

    assert compute_decrease(1e-3) == pytest.approx(1e-3 * 2**2, rel=1e-3)
    assert compute_decrease(2.5) < 0


@pytest.mark.parametrize("rate", [-0.5, 0, 0.5, 1, 1.5, 2, 2.5])
def test_sgd_multiplies_by_one_minus_the_rate(rate):
    assert_close(compute_trajectory(gt.sgd(rate)), 2 * (1.0 - rate) ** np.arange(1, 41), atol=0)


@pytest.mark.parametrize("beta", [0.0, 0.5, 0.9])
def test_stability_ends_at_the_limit_set_by_the_top_curvature(beta):
    limit = 2 * (1 + beta) / 5
    inside, outside = (
        abs(
            run_descent(
                gt.sgd(fraction * limit, beta), compute_ill_conditioned_loss, jnp.ones(2), 400
            )[0][-1]
        ).max()
        for fraction in (0.98, 1.02)
    )
    assert inside < 1e-3 and not outside < 1e3


def compute_ill_conditioned_loss(theta):
    return (theta[0] ** 2 + 5 * theta[1] ** 2) / 2


def test_adagrads_rate_never_rises():
    gradients = np.random.default_rng(0).lognormal(0, 2, 200)
    rates = -np.asarray(compute_updates(gt.adagrad(0.1), gradients)[0]) / gradients
    assert (rates[1:] <= rates[:-1] * (1 + 1e-6)).all()
    steady, _ = compute_updates(gt.adagrad(0.1), np.full(200, 3.0))
    assert_close(steady, -0.1 / np.sqrt(np.arange(1, 201)))


def test_adagrad_stalls_where_rmsprop_converges():
    # AdaGrad travels at most 2η√t, which is 0.8 here.
    assert compute_trajectory(gt.adagrad(0.02), 400)[-1] > 1.2
    assert abs(compute_trajectory(gt.rmsprop(0.02), 400)[-1]) < 0.02


def test_tuned_adagrad_beats_tuned_sgd_on_rare_features():
    rng = np.random.default_rng(0)
    present = rng.random((2000, 200)) < 1 / np.arange(1, 201)
    # As in text, rare features are more informative than common ones.
    truth = rng.normal(size=200) * np.log(np.arange(1, 201))
    labels = np.sign(present @ truth + rng.logistic(size=2000))

    def compute_online_loss(tx):
        def run_step(carry, example):
            (weights, state), (x, y) = carry, example
            loss, g = jax.value_and_grad(lambda w: jax.nn.softplus(-y * (w @ x)))(weights)
            update, state = tx.update(g, state)
            return (weights + update, state), loss

        start = jnp.zeros(200)
        return jax.lax.scan(run_step, (start, tx.init(start)), (1.0 * present, labels))[1].mean()

    def compute_best_loss(make):
        losses = jax.jit(jax.vmap(lambda rate: compute_online_loss(make(rate))))(
            np.geomspace(0.01, 10, 13)
        )
        assert 0 < losses.argmin() < 12
        return losses.min()

    assert compute_best_loss(gt.adagrad) < 0.97 * compute_best_loss(gt.sgd)


def test_rmsprops_rate_recovers_when_gradients_shrink():
    gradients = np.repeat([10.0, 0.1], [20, 180])
    rates = -np.asarray(compute_updates(gt.rmsprop(0.1), gradients)[0]) / gradients
    assert (np.diff(rates[19:120]) > 0).all()
    assert rates[-1] == pytest.approx(0.1 / 0.1, rel=1e-3)


@pytest.mark.parametrize("tx", [gt.rmsprop(0.5, decay=0, eps=0), gt.adam(0.5, b1=0, b2=0, eps=0)])
def test_zero_decay_and_zero_epsilon_is_sign_descent(tx):
    gradients = np.array([3.0, -4.0, 0.0, 1e-30, -1e15, 1e-3, 0.0])
    assert_close(compute_updates(tx, gradients)[0], -0.5 * np.sign(gradients), rtol=2e-7, atol=0)
