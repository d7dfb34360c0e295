"""`smoothness` against dense eigenvalues, brute force and closed forms."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import gradtransforms as gt
from gradtransforms import norms

each_seed = given(seed=st.integers(0, 10**6))
X = np.float32(np.random.default_rng(0).normal(size=(12, 3)))


@jax.jit
def estimate_quadratic_smoothness(a, norm):
    return gt.smoothness(lambda x: x @ a @ x / 2, jnp.ones(len(a)), norm)


def sample_symmetric_matrix(seed, n, convex):
    root = np.random.default_rng(seed).normal(size=(n, n))
    return root @ root.T if convex else root + root.T


def maximize_on_cube(a):
    """Visit the stationary point of every face."""
    best = 0
    for x in np.array(list(itertools.product([-1.0, 0, 1], repeat=len(a)))):
        free = x == 0
        x[free] = -np.linalg.solve(a[free][:, free], a[free] @ x)
        best = max(best, x @ a @ x) if abs(x).max() <= 1 else best
    return best


def compute_top_eigenvalue(loss, params):
    flat, unravel = ravel_pytree(params)
    return np.linalg.eigvalsh(np.float64(jax.jit(jax.hessian(lambda x: loss(unravel(x))))(flat)))[
        -1
    ]


@each_seed
@pytest.mark.parametrize("n", [2, 60])
def test_l2_is_the_top_eigenvalue(n, seed):
    a = sample_symmetric_matrix(seed, n, convex=seed % 2)
    expected = max(np.linalg.eigvalsh(a)[-1], 0)
    assert_allclose(estimate_quadratic_smoothness(a, norms.L2()), expected, rtol=1e-4, atol=1e-5)


@each_seed
def test_linf_matches_brute_force_over_sign_vectors(seed):
    a, signs = (
        sample_symmetric_matrix(seed, 6, True),
        np.array(list(itertools.product([-1, 1], repeat=6))),
    )
    best = np.einsum("si,ij,sj->s", signs, a, signs).max()
    assert 0.95 * best <= estimate_quadratic_smoothness(a, norms.Linf()) <= best * (1 + 1e-5)


@each_seed
def test_linf_is_a_close_lower_bound_without_convexity(seed):
    a = sample_symmetric_matrix(seed, 6, False)
    best = maximize_on_cube(a)
    assert 0.95 * best <= estimate_quadratic_smoothness(a, norms.Linf()) <= best * (1 + 1e-5)


@each_seed
def test_the_estimate_covers_the_step_that_would_be_taken(seed):
    a = sample_symmetric_matrix(seed, 60, True)
    step = np.sign(a.sum(axis=1))
    assert estimate_quadratic_smoothness(a, norms.Linf()) >= step @ a @ step * (1 - 1e-5)


@pytest.mark.parametrize(
    "norm, convex, saddle",
    [
        (norms.L2(), 6, 2),
        (norms.Linf(), 21, 3),
        (norms.L1(), 6, 2),
        (norms.Lp(4), np.sqrt(91), np.sqrt(5)),
    ],
    ids=str,
)
def test_diagonal_hessians(norm, convex, saddle):
    hessian = np.diag(np.arange(1.0, 7))
    for scale in (1e-25, 1, 1e25):
        assert_allclose(
            estimate_quadratic_smoothness(scale * hessian, norm), scale * convex, rtol=1e-3
        )
    assert_allclose(
        estimate_quadratic_smoothness(np.diag([1.0, -3, 2, -9, -1, 0]), norm), saddle, rtol=0.02
    )
    assert (
        estimate_quadratic_smoothness(-hessian, norm)
        == estimate_quadratic_smoothness(0 * hessian, norm)
        == 0
    )
    assert np.isnan(estimate_quadratic_smoothness(np.nan * hessian, norm))


def test_rounding_is_not_taken_for_curvature():
    root = np.random.default_rng(0).normal(size=(60, 3))
    assert estimate_quadratic_smoothness(-root @ root.T, norms.L2()) == 0


@pytest.mark.parametrize("norm", [norms.L2(), norms.Linf()], ids=str)
def test_low_precision_products_are_not_taken_for_curvature(norm):
    root = np.float32(np.random.default_rng(0).normal(size=(60, 3)))

    def compute_loss(x, bits, curvature):
        def round_mantissa(x):
            return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=bits)

        return curvature * x @ x / 2 - jnp.sum((round_mantissa(x) @ round_mantissa(root)) ** 2) / 2

    for bits in 7, 10:  # bfloat16 and TF32
        estimate = jax.jit(
            lambda up, bits=bits: gt.smoothness(
                lambda x: compute_loss(x, bits, up), jnp.ones(60), norm
            )
        )
        assert estimate(0.0) == 0
        assert_allclose(estimate(5.0), 5 if norm == norms.L2() else 5 * 60, rtol=0.1)


def test_an_accelerators_precision_does_not_affect_the_estimate():
    a = np.float32(sample_symmetric_matrix(0, 60, convex=False))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        actual = gt.smoothness(lambda x: x @ a @ x / 2, jnp.ones(60), norms.L2())
    assert_allclose(actual, np.linalg.eigvalsh(a)[-1], rtol=1e-5)


def test_spectral_and_per_leaf_norms():
    def compute_loss(p):
        return (jnp.sum((X @ p["w"]) ** 2) + 3 * jnp.sum(p["b"] ** 2)) / 2

    params = {"w": jnp.zeros((3, 2)), "b": jnp.zeros(4)}
    actual = gt.smoothness(compute_loss, params, {"w": norms.Spectral(), "b": norms.Linf()})
    assert_allclose(actual, np.linalg.eigvalsh(X.T @ X)[1:].sum() + 3 * 4, rtol=1e-4)


def test_a_million_parameters():
    curvature = np.linspace(0.5, 1, 10**6, dtype=np.float32)
    curvature[1234] = 50
    params = np.zeros(10**6, np.float32)
    for norm, expected in [(norms.L2(), 50), (norms.Linf(), curvature.sum()), (norms.L1(), 50)]:
        actual = gt.smoothness(lambda x: curvature @ x**2 / 2, params, norm, restarts=1)
        assert_allclose(actual, expected, rtol=1e-3)


def test_an_equinox_model_keeps_its_functions_and_hyperparameters_fixed():
    key = jax.random.key(0)
    layers = [eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=key), eqx.nn.Dropout(0.5)]
    model = eqx.nn.Sequential(layers)

    def compute_loss(model):
        return jnp.mean((jax.vmap(lambda x: model(x, key=key))(X) - X[:, :2]) ** 2)

    arrays, rest = eqx.partition(model, eqx.is_array)
    expected = compute_top_eigenvalue(
        lambda arrays: compute_loss(eqx.combine(arrays, rest)), arrays
    )
    assert_allclose(gt.smoothness(compute_loss, model, norms.L2()), expected, rtol=1e-4)


def test_a_flax_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 3, rngs=rngs))

    def compute_loss(model):
        return jnp.mean((model(X) - X) ** 2)

    graph, state = nnx.split(model)
    expected = compute_top_eigenvalue(lambda state: compute_loss(nnx.merge(graph, state)), state)
    assert_allclose(gt.smoothness(compute_loss, model, norms.L2()), expected, rtol=1e-4)


@pytest.mark.parametrize("norm, expected", [(norms.L2(), 6), (norms.Linf(), 2 + 4 + 6)], ids=str)
def test_mixed_leaves_under_strict_promotion(norm, expected):
    params = {"a": 1.0, "b": jnp.ones(1, jnp.bfloat16), "z": np.complex64(1j), "n": 3, "no": None}
    params |= {"name": "relu", "key": jax.random.key(0), "empty": np.zeros(0)}

    def compute_loss(p):
        return p["a"] ** 2 + 2 * p["b"][0] ** 2 + p["n"] * (p["z"] * p["z"].conj()).real

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_allclose(gt.smoothness(compute_loss, params, norm), expected, rtol=1e-4)


def test_a_loss_that_requires_bfloat16():
    image = jnp.full((1, 1, 4), 2, jnp.bfloat16)

    def compute_loss(kernel):
        return jnp.sum(jax.lax.conv(image, kernel, (1,), "VALID") ** 2)

    actual = gt.smoothness(compute_loss, jnp.ones((1, 1, 1), jnp.bfloat16), norms.L2())
    assert_allclose(actual, 2 * 4 * 2**2, rtol=1e-2)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_closed_over_data_is_an_argument_and_not_part_of_the_program(convert, monkeypatch):
    data, real_jit, sizes = convert(np.tile(X, (10**4, 1))), jax.jit, []

    def jit_and_measure(function):
        def call_jitted(*arguments):
            sizes.append(len(real_jit(function).lower(*arguments).as_text()))
            return real_jit(function)(*arguments)

        return call_jitted

    monkeypatch.setattr(jax, "jit", jit_and_measure)
    actual = gt.diagnose(lambda w: jnp.mean((data @ w) ** 2) / 2, jnp.ones(3), {})
    assert 0 < max(sizes) < data.nbytes / 10
    assert_allclose(actual.norms["L2"].smoothness, np.linalg.eigvalsh(X.T @ X / 12)[-1], rtol=1e-2)


def test_it_maps_over_points():
    estimate_at_points = jax.vmap(lambda x: gt.smoothness(lambda x: x**4 / 12, x, norms.Linf()))
    assert_allclose(estimate_at_points(jnp.arange(3.0)), [0, 1, 4], rtol=1e-5)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"loss": jnp.sin}, ValueError, r"one scalar, but returned shape \(2,\)"),
        ({"loss": lambda x: (x.sum(), {"x": x})}, ValueError, "must return one scalar"),
        ({"loss": 1.0}, TypeError, "loss must be a function"),
        ({"params": np.arange(2)}, ValueError, "no floating-point leaf"),
        ({"norm": norms.Spectral()}, ValueError, r"of shape \(2,\): the Spectral norm"),
        ({"norm": "l2"}, TypeError, "norm must be an instance"),
        ({"iterations": 0}, ValueError, "iterations must be"),
        ({"restarts": 1.5}, ValueError, "restarts must be"),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        gt.smoothness(**{"loss": jnp.sum, "params": np.ones(2), "norm": norms.L2(), **changes})
