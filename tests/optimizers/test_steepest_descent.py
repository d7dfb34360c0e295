"""Steepest descent on trees, and the optimizers that are sign descent."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from optimizer_catalog import compute_first_update

import gradtransforms as gt
from gradtransforms import norms

NORMS = [norms.L2(), norms.Linf(), norms.L1(), norms.Lp(3), norms.Spectral()]
G = np.float32([[2, 1], [-1, 3]])
HISTORY = np.float32(np.random.default_rng(0).normal(size=(20, 5)) * [1e-9, 1, 1e9, 1, 0])


def compute_updates(tx, gradients):
    def scan_step(carry, g):
        update, state = tx.update(g, carry[1], carry[0])
        return (carry[0] + update, state), update

    params = jnp.ones(gradients.shape[1:])
    return jax.lax.scan(scan_step, (params, tx.init(params)), gradients)[1]


def compute_lp_step(g, p):
    q = p / (p - 1)
    return -(np.linalg.norm(g, q) ** (2 - q)) * np.sign(g) * np.abs(g) ** (q - 1)


@pytest.mark.parametrize(
    "norm, expected, dual",
    [
        (norms.L2(), [-1.5, 2, 0], 5),
        (norms.Linf(), [-3.5, 3.5, 0], 7),
        (norms.L1(), [0, 2, 0], 4),
        (norms.Lp(3), compute_lp_step([3, -4, 0], 3) / 2, (3**1.5 + 8) ** (2 / 3)),
    ],
    ids=str,
)
def test_worked_values_hold_however_the_vector_is_split(norm, expected, dual):
    g = np.float32([3, -4, 0])
    assert_allclose(compute_first_update(gt.steepest_descent(0.5, norm), g), expected, rtol=1e-6)
    parts = [g[:1], None, g[1:2], g[:0], g[2:]]
    actual = compute_first_update(gt.steepest_descent(0.5, norm, normalize=True), parts)
    assert_allclose(np.hstack(jax.tree.leaves(actual)) * dual, expected, rtol=1e-6)


def test_spectral_step_matches_an_svd():
    u, sigma, vh = np.linalg.svd(np.float64(G))
    actual = compute_first_update(gt.steepest_descent(0.5, norms.Spectral()), G)
    assert_allclose(actual, -0.5 * sigma.sum() * u @ vh, rtol=1e-5)


@pytest.mark.parametrize(
    "choice",
    [
        {"kernel": norms.Spectral(), "rest": norms.L2()},
        lambda tree: jax.tree.map(lambda x: norms.Spectral() if x.ndim > 1 else norms.L2(), tree),
    ],
    ids=["prefix", "function"],
)
def test_duals_of_norms_chosen_per_leaf_add(choice):
    g = {"kernel": np.diag([2.0, -3]), "rest": [np.array([3.0, 4]), np.array(-1.0)]}
    actual = compute_first_update(gt.steepest_descent(1 / (5 + 5 + 1), choice), g)
    expected = {"kernel": np.diag([-1.0, 1]), "rest": [np.array([-0.6, -0.8]), np.array(1.0)]}
    chex.assert_trees_all_close(actual, expected, atol=1e-6)


@pytest.mark.parametrize("norm", NORMS, ids=str)
@given(seed=st.integers(0, 10**6))
def test_a_step_at_one_over_h_gives_the_guaranteed_decrease(norm, seed):
    rng = np.random.default_rng(seed)
    x, root = rng.normal(size=4), rng.normal(size=(4, 4))
    a = root @ root.T
    if isinstance(norm, norms.Lp | norms.Spectral):
        a = np.eye(4)  # the largest ‖Δ‖₂² on these two unit balls is known
    g, signs = a @ x, np.array(list(itertools.product([-1, 1], repeat=4)))
    h, dual = {
        norms.L2: (np.linalg.eigvalsh(a)[-1], np.linalg.norm(g)),
        norms.Linf: (max(s @ a @ s for s in signs), abs(g).sum()),
        norms.L1: (a.diagonal().max(), abs(g).max()),
        norms.Lp: (4 ** (1 / 3), np.linalg.norm(g, 1.5)),
        norms.Spectral: (2, np.linalg.norm(g.reshape(2, 2), "nuc")),
    }[type(norm)]
    updated = x + np.ravel(compute_first_update(gt.steepest_descent(1 / h, norm), g.reshape(2, 2)))
    assert (x @ a @ x - updated @ a @ updated) / 2 >= dual**2 / (2 * h) * (1 - 1e-5)


@pytest.mark.parametrize("norm", NORMS, ids=str)
@pytest.mark.parametrize("normalize", [False, True])
def test_zero_tiny_huge_and_non_finite_gradients(norm, normalize):
    def run_step(scale):
        tx = gt.steepest_descent(1.0, norm, normalize=normalize)
        return np.float64(
            compute_first_update(tx, [scale * G, np.float32(scale * np.ones((2, 2)))])
        )

    assert_array_equal(run_step(0), 0)
    for scale in (1e-35, 1e35):
        assert_allclose(
            run_step(scale) / (1 if normalize else scale), run_step(1), rtol=1e-5, atol=1e-6
        )
    for non_finite_value in (np.inf, np.nan):
        assert not np.isfinite(run_step(non_finite_value)).any()


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_comes_before_the_norm(nesterov):
    hyperparams = {"momentum": 0.9, "nesterov": nesterov}
    velocity = compute_updates(optax.sgd(0.1, **hyperparams), HISTORY)
    actual = compute_updates(gt.steepest_descent(0.1, norms.L2(), **hyperparams), HISTORY)
    assert_allclose(actual, velocity, rtol=1e-4)
    actual = compute_updates(gt.steepest_descent(0.1, norms.Linf(), **hyperparams), HISTORY)
    assert_allclose(actual, abs(velocity).sum(1, keepdims=True) * np.sign(velocity), rtol=1e-4)


@pytest.mark.parametrize("per_leaf", [False, True])
def test_p_can_be_traced(per_leaf):
    g, ps = np.float32([3, -4, 0]), np.float32([1.5, 2, 4])

    def run_step(p):
        tx = gt.steepest_descent(1.0, [norms.Lp(p)] if per_leaf else norms.Lp(p))
        return tx.update([g], tx.init([g]))[0][0]

    assert_allclose(jax.jit(jax.vmap(run_step))(ps), [compute_lp_step(g, p) for p in ps], rtol=1e-5)


def test_a_users_norm_needs_one_method():
    class LargestRow(norms.Norm):
        def unit(self, g):
            return g / jnp.linalg.norm(g, axis=1, keepdims=True)

    tx, g = gt.steepest_descent(1.0, LargestRow()), np.float32([[3, 4], [0, 2]])
    for scale in (0, 1e-30, 1, 1e30):
        expected = -7 * scale * np.array([[0.6, 0.8], [0, 1]])
        assert_allclose(compute_first_update(tx, scale * g), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "name, hyperparams",
    [("sign_sgd", {}), ("lion", {}), ("lion", {"b1": 0.5, "b2": 0.8, "weight_decay": 0.3})],
)
def test_sign_optimizers_match_optax(name, hyperparams):
    actual, expected = (
        compute_updates(getattr(m, name)(0.1, **hyperparams), HISTORY) for m in (gt, optax)
    )
    assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        gt.sign_sgd(0.1),
        gt.steepest_descent(0.1, norms.Linf(), normalize=True),
        gt.lion(0.1, b1=0, weight_decay=0),
        gt.rmsprop(0.1, decay=0, eps=0),
        gt.adam(0.1, b1=0, b2=0, eps=0),
    ],
    ids=["sign_sgd", "steepest_descent", "lion", "rmsprop", "adam"],
)
def test_zero_decay_rates_give_sign_descent(tx):
    assert_allclose(compute_updates(tx, HISTORY), -0.1 * np.sign(HISTORY), rtol=1e-6)


@pytest.mark.parametrize(
    "norm, error, message",
    [
        (norms.Spectral(), ValueError, r"\['bias'\], of shape \(2,\): the Spectral norm does not"),
        (norms.L2, TypeError, "must be an instance"),
        ("l2", TypeError, "must be an instance"),
        (None, TypeError, "must be an instance"),
        (2, TypeError, "norm holds 2"),
        ({"kernel": norms.L2()}, ValueError, "norm does not match the parameters"),
        ({"kernel": norms.L2(), "bias": None}, ValueError, r"\['bias'\].*not a norm"),
    ],
)
def test_a_norm_that_does_not_fit_is_named(norm, error, message):
    with pytest.raises(error, match=message):
        gt.steepest_descent(0.1, norm).init({"kernel": G, "bias": G[0]})
