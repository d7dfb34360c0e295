"""Norms: the duality identities, extreme gradients, and the exact spectral direction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import gradtransforms as gt
from gradtransforms import norms


def make_lp_norm(p):
    return lambda x: np.linalg.norm(np.ravel(x), p)


PAIRS = {
    "L2": (norms.L2(), make_lp_norm(2), make_lp_norm(2)),
    "Linf": (norms.Linf(), make_lp_norm(np.inf), make_lp_norm(1)),
    "L1": (norms.L1(), make_lp_norm(1), make_lp_norm(np.inf)),
    "Lp(3)": (norms.Lp(3), make_lp_norm(3), make_lp_norm(1.5)),
    "Lp(1.25)": (norms.Lp(1.25), make_lp_norm(1.25), make_lp_norm(5)),
    "Lp(1)": (norms.Lp(1), make_lp_norm(1), make_lp_norm(np.inf)),
    "Lp(inf)": (norms.Lp(np.inf), make_lp_norm(np.inf), make_lp_norm(1)),
    "Spectral": (
        norms.Spectral(),
        lambda x: np.linalg.norm(x, 2),
        lambda x: np.linalg.norm(x, "nuc"),
    ),
}
each_norm = pytest.mark.parametrize("norm, primal, dual", PAIRS.values(), ids=PAIRS)
matrices = arrays(np.float64, (3, 4), elements=st.integers(-1000, 1000)).filter(np.any)
G = np.array([[2.0, 1, 0, -4], [-1, 3, 0.5, 0], [1, 0, -2, 0.25]])


@jax.jit
def evaluate_norm(norm, g):
    return norm.direction(g), norm.dual(g)


def compute_polar_factor(g):
    u, _, vh = np.linalg.svd(g, full_matrices=False)
    return u @ vh


def make_matrix_with_spectrum(values, rows, columns):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (rows, columns))
    return u * values @ v.T, u @ v.T


@each_norm
@given(g=matrices, other=matrices, exponent=st.integers(-30, 30))
def test_duality_identities(norm, primal, dual, g, other, exponent):
    g = g * 10.0**exponent
    d, size = map(np.float64, evaluate_norm(norm, np.float32(g)))
    assert_allclose(primal(d), 1, rtol=1e-5)
    assert_allclose([size, np.vdot(g, d)], dual(g), rtol=1e-5)
    assert np.vdot(g, other) <= size * primal(other) * (1 + 1e-5)
    assert_allclose(evaluate_norm(norm, np.float32(-g))[0], -d, atol=1e-4)


@each_norm
def test_complex_gradients(norm, primal, dual):
    g = G + 1j * G[::-1]
    d, size = evaluate_norm(norm, np.complex64(g))
    assert_allclose([primal(np.asarray(d)), size], [1, dual(g)], rtol=1e-5)


@each_norm
def test_zero_tiny_and_huge_gradients(norm, primal, dual):
    for result in evaluate_norm(norm, np.float32(0 * G)):
        assert_array_equal(result, 0)
    for scale in (1e-37, 1e-20, 1e20, 8e37):
        d, _ = evaluate_norm(norm, np.float32(scale * G))
        assert_allclose(d, evaluate_norm(norm, np.float32(G))[0], atol=1e-5)


@each_norm
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_gradient_has_a_non_finite_dual(norm, primal, dual, bad):
    assert not np.isfinite(evaluate_norm(norm, np.float32(np.where(G == 3, bad, G)))[1])


@pytest.mark.parametrize("name", ["L2", "Lp(3)", "Spectral"])
def test_the_dual_norms_gradient_is_the_direction_and_is_finite_at_zero(name):
    norm = PAIRS[name][0]
    compute_gradient = jax.jit(jax.grad(norm.dual))
    assert_allclose(compute_gradient(G), evaluate_norm(norm, np.float32(G))[0], atol=1e-5)
    assert_array_equal(compute_gradient(0 * G), 0)


@pytest.mark.parametrize("convert", [list, np.array, jnp.array, np.float16])
def test_lists_and_arrays_agree(convert):
    assert_allclose(norms.L2().direction(convert([3, -4, 0])), [0.6, -0.8, 0], rtol=1e-6)


def test_sign_keeps_entries_far_below_the_largest():
    for norm in (norms.Linf(), norms.Lp(np.inf)):
        assert_array_equal(evaluate_norm(norm, np.float32([1e30, -1e-30]))[0], [1, -1])


def test_l1_breaks_a_tie_by_the_first_entry():
    assert_array_equal(evaluate_norm(norms.L1(), np.float32([1, -2, 2]))[0], [0, -1, 0])


@pytest.mark.parametrize("p, limit", [(1 + 1e-6, [0, -1, 0]), (1e7, [1, -1, 0])])
def test_lp_approaches_its_limits(p, limit):
    assert_allclose(evaluate_norm(norms.Lp(p), np.float32([3, -4, 0]))[0], limit, atol=1e-5)


@pytest.mark.parametrize("shape", [(24, 24), (24, 60), (60, 24)])
@pytest.mark.parametrize("condition", [1, 1e2, 1e4])
def test_spectral_error_is_rounding_times_the_condition_number(shape, condition):
    g, expected = make_matrix_with_spectrum(np.geomspace(1, 1 / condition, 24), *shape)
    d, _ = evaluate_norm(norms.Spectral(), np.float32(g))
    assert np.linalg.norm(d - expected, 2) < 3e-6 + 1e-7 * condition


@pytest.mark.parametrize("rank", [1, 5, 23])
def test_spectral_direction_keeps_the_rank(rank):
    g, expected = make_matrix_with_spectrum(np.geomspace(1, 0.1, rank), 24, 60)
    assert_allclose(evaluate_norm(norms.Spectral(), np.float32(g))[0], expected, atol=1e-5)


def test_spectral_direction_in_float64():
    g, expected = make_matrix_with_spectrum(np.geomspace(1, 1e-9, 3), 3, 4)
    with jax.enable_x64():
        assert_allclose(evaluate_norm(norms.Spectral(), g)[0], expected, atol=1e-6)


@pytest.mark.parametrize("g", [G, G.T, np.eye(3, 4)], ids=["wide", "tall", "repeated"])
def test_spectral_derivative_matches_finite_differences(g):
    dg = np.random.default_rng(0).normal(size=g.shape)
    actual = jax.jit(lambda g, dg: jax.jvp(norms.Spectral().direction, (g,), (dg,))[1])(g, dg)
    assert_allclose(
        actual,
        (compute_polar_factor(g + 1e-6 * dg) - compute_polar_factor(g - 1e-6 * dg)) / 2e-6,
        atol=1e-5,
    )


def test_spectral_reads_other_layouts():
    g = np.random.default_rng(0).normal(size=(3, 2, 4))
    merged, _ = evaluate_norm(norms.Spectral(), g)
    assert_allclose(merged, compute_polar_factor(g.reshape(6, 4)).reshape(g.shape), atol=1e-5)
    stacked, dual = evaluate_norm(norms.Spectral(gt.MatrixAxes(0, 2)), g * [[1e-10], [1]])
    assert_allclose(
        stacked,
        np.stack([compute_polar_factor(g[:, 0]), compute_polar_factor(g[:, 1])], 1),
        atol=1e-5,
    )
    assert_allclose(dual, np.linalg.norm(g[:, 1], "nuc"), rtol=1e-5)


def test_matrix_axes_compare_by_value():
    assert gt.MatrixAxes(0, [1, 2]) == gt.MatrixAxes(np.int64(0), jnp.array([1, 2]))
    assert gt.MatrixAxes(0, 1) != gt.MatrixAxes(1, 0)


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: norms.Lp(0.5), ValueError, r"p must be in \[1, inf\], but is 0.5"),
        (lambda: norms.Lp(np.nan), ValueError, "p must be"),
        (lambda: norms.Lp("2"), TypeError, "p must be a real number"),
        (lambda: norms.Spectral().direction([1.0, 2.0]), ValueError, "Spectral norm does not fit"),
        (lambda: norms.Spectral((0, 1)), TypeError, "axes must be a MatrixAxes"),
        (lambda: norms.Norm().direction([1.0]), NotImplementedError, "must define unit"),
        (lambda: gt.MatrixAxes(0.5, 1), TypeError, "rows must be an axis"),
        (lambda: gt.MatrixAxes(0, None), TypeError, "columns must be an axis"),
        (lambda: gt.MatrixAxes(0, ()), TypeError, "columns must be an axis"),
        (lambda: gt.MatrixAxes(1, -1).stack_shape((2, 2)), ValueError, "names an axis twice"),
        (lambda: gt.MatrixAxes(0, 2).stack_shape((2, 2)), ValueError, "2 axes is not a matrix"),
    ],
)
def test_errors_name_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()
