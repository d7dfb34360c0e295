"""Muon: its Newton-Schulz steps against an SVD, its scale, and its routing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Literal
from numpy.testing import assert_allclose, assert_array_equal
from optimizer_catalog import compute_first_update

import gradtransforms as gt

G = np.float32([[2, 1], [-1, 3]])
CONVERGED = 9


def compute_updates(tx, gradients):
    params = jax.tree.map(lambda g: jnp.ones(g.shape[1:]), gradients)
    return jax.lax.scan(lambda s, g: tx.update(g, s, params)[::-1], tx.init(params), gradients)[1]


def sample_normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def compute_exact_step(g):
    u, _, vh = np.linalg.svd(np.asarray(g, np.result_type(g, float)), full_matrices=False)
    return -0.2 * np.sqrt(max(g.shape[-2:])) * u @ vh


def sample_singular_vectors(rank, rows, columns):
    return np.linalg.qr(sample_normal(rows, rank))[0], np.linalg.qr(
        sample_normal(columns, rank)[::-1]
    )[0]


def compute_alignment(update, g):
    update, g = np.float64(update), np.float64(g)
    return -np.vdot(update, g) / (np.linalg.norm(update, 2) * np.linalg.norm(g, "nuc"))


def transform_singular_values(sigma, **hyperparams):
    """Return the step's singular values for `sigma`. The exact step maps each to 1."""
    scale = 0.2 * len(sigma) ** 0.5
    return (
        -np.diag(compute_first_update(gt.muon(1.0, **hyperparams), np.diag(np.float32(sigma))))
        / scale
    )


@pytest.mark.parametrize(
    "count, low, error",
    [(1, 0.39, 0.1), (2, 0.1, 0.1), (3, 0.025, 0.1), (None, 0.0058, 0.1), (5, 0.0014, 0.1)]
    + [(6, 0.00034, 0.1), (8, 0.0001, 0.001)],
)
def test_the_steps_map_the_documented_range_to_one(count, low, error):
    sigma = np.geomspace(1e-6, 1, 100)
    actual = transform_singular_values(sigma, ns_steps=count)
    assert actual.min() > 0 and actual.max() < 1 + error
    assert actual[sigma / np.linalg.norm(sigma, 8) >= low].min() > 1 - error


@pytest.mark.parametrize("shape", [(16, 16), (16, 48), (48, 16)])
def test_singular_vectors_are_kept(shape):
    u, v = sample_singular_vectors(16, *shape)
    for sigma in (np.ones(16), np.geomspace(1, 1e-5, 16), np.eye(16)[0], np.arange(16.0) // 8):
        actual = compute_first_update(gt.muon(-1.0), np.float32(u * sigma @ v.T)) / (
            0.2 * max(shape) ** 0.5
        )
        assert np.linalg.norm(actual - u * transform_singular_values(sigma) @ v.T, 2) < 5e-3


def evaluate_with_rounded_products(program, arguments):
    """Run a jaxpr as a TPU would, with the factors of each product rounded to bfloat16."""
    values = dict(
        zip(program.jaxpr.constvars + program.jaxpr.invars, [*program.consts, *arguments])
    )

    def read_atoms(variables):
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in program.jaxpr.eqns:
        primitive, inputs = equation.primitive, read_atoms(equation.invars)
        if primitive.name == "dot_general":
            assert equation.params["precision"] is None
            inputs = [jax.lax.reduce_precision(x, 8, 7) for x in inputs]
        if primitive.name == "jit":
            outputs = evaluate_with_rounded_products(equation.params["jaxpr"], inputs)
        else:
            outputs = primitive.bind(*inputs, **equation.params)
        values.update(zip(equation.outvars, outputs if primitive.multiple_results else [outputs]))
    return read_atoms(program.jaxpr.outvars)


@pytest.mark.parametrize(
    "shape, count", [((3, 3), None), ((4, 12), None), ((48, 16), None), ((4, 12), CONVERGED)]
)
def test_it_is_stable_with_products_rounded_to_bfloat16(shape, count):
    rng = np.random.default_rng(0)
    u, _, vh = np.linalg.svd(rng.normal(size=(500, *shape)), full_matrices=False)
    sigma = np.arange(1, min(shape) + 1) ** -rng.uniform(0, 4, (500, 1, 1))
    g, tx = np.float32(u * sigma @ vh), gt.muon(1.0, ns_steps=count, matrices=gt.MatrixAxes(1, 2))
    traced = jax.make_jaxpr(lambda g: compute_first_update(tx, g))(g)
    [rounded] = jax.jit(lambda g: evaluate_with_rounded_products(traced, [g]))(g)
    assert abs(rounded - compute_first_update(tx, g)).max() > 1e-3
    assert np.linalg.svdvals(rounded).max() < 1.2 * 0.2 * max(shape) ** 0.5
    assert min(map(compute_alignment, rounded, g)) > 0.8


def test_layers_whose_gradients_shrink_tenfold_take_equal_steps():
    g = sample_normal(4, 16, 48) * np.float32(0.1 ** np.arange(4))[:, None, None]
    step = compute_first_update(gt.muon(1.0), {"layers": g})["layers"]
    assert_allclose(np.sqrt(np.mean(step**2, axis=(1, 2))), 0.2, rtol=0.05)


def test_adams_leaves_can_have_a_rate_and_a_decay_of_their_own():
    gradients = {"embedding": sample_normal(5, 4, 2), "kernel": sample_normal(5, 2, 2)}
    schedule = optax.linear_schedule(0.01, 0.0, 5)
    tx = gt.muon(0.1, weight_decay=0.3, adam_learning_rate=schedule, adam_weight_decay=0.05)
    actual = compute_updates(tx, gradients)
    adamw = optax.adamw(schedule, weight_decay=0.05, nesterov=True)
    assert_allclose(actual["embedding"], compute_updates(adamw, gradients["embedding"]), atol=1e-6)
    expected = compute_updates(gt.muon(0.1, weight_decay=0.3), gradients["kernel"])
    assert_allclose(actual["kernel"], expected, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e20, 1e38])
def test_the_step_is_the_same_at_every_scale(scale):
    assert_allclose(
        compute_first_update(gt.muon(1.0), scale * G),
        compute_first_update(gt.muon(1.0), G),
        rtol=1e-4,
    )
    assert_allclose(
        compute_first_update(gt.muon(1.0, ns_steps=CONVERGED), scale * G),
        compute_exact_step(G),
        1e-4,
    )


def test_a_transposed_layer_takes_the_transposed_step():
    g = sample_normal(4, 16)
    assert_allclose(
        compute_first_update(gt.muon(1.0), g.T).T, compute_first_update(gt.muon(1.0), g), atol=1e-4
    )


def test_zero_and_non_finite_gradients():
    assert_array_equal(compute_first_update(gt.muon(1.0), np.zeros((4, 16), np.float32)), 0)
    for non_finite_value in (np.inf, np.nan):
        assert np.isnan(
            compute_first_update(gt.muon(1.0), np.where(G == 1, np.float32(non_finite_value), G))
        ).any()


def test_a_row_with_no_gradient_is_unchanged():
    g = sample_normal(4, 16) * np.float32([[1], [0], [1], [1]])
    assert_array_equal(compute_first_update(gt.muon(1.0), g)[1], 0)


def test_complex_matrices():
    g = sample_normal(2, 5) + 1j * sample_normal(5, 2).T
    assert_allclose(
        compute_first_update(gt.muon(1.0, ns_steps=CONVERGED), g), compute_exact_step(g), atol=1e-4
    )


@pytest.mark.parametrize("nesterov", [True, False])
def test_several_steps_follow_the_formula(nesterov):
    gradients, m, expected = sample_normal(6, 3, 4), 0, []
    for g in np.float64(gradients):
        m = 0.8 * m + 0.2 * g
        expected.append(0.1 * (2 * compute_exact_step(0.8 * m + 0.2 * g if nesterov else m) - 0.3))
    tx = gt.muon(
        0.1, beta=0.8, nesterov=nesterov, ns_steps=CONVERGED, consistent_rms=0.4, weight_decay=0.3
    )
    assert_allclose(compute_updates(tx, gradients), expected, atol=1e-5)


@pytest.mark.parametrize(
    "matrices",
    [
        None,
        {"embedding": False, "block": True},
        lambda params: {name: name != "embedding" for name in params},
    ],
    ids=["default", "prefix", "function"],
)
@pytest.mark.parametrize("nesterov", [True, False])
def test_non_matrix_leaves_follow_adamw(matrices, nesterov):
    block = {
        "kernel": sample_normal(5, 2, 2),
        "bias": sample_normal(5, 3),
        "conv_bias": sample_normal(5, 3, 1, 1),
    }
    gradients = {
        "embedding": sample_normal(5, 4, 2),
        "block": {**block, "scalar": sample_normal(5)},
    }
    shared_kwargs = {"weight_decay": 0.3, "nesterov": nesterov}
    tx = gt.muon(0.1, matrices=matrices, adam_b1=0.8, adam_b2=0.9, eps=0.01, **shared_kwargs)
    actual = compute_updates(tx, gradients)
    adamw = compute_updates(optax.adamw(0.1, 0.8, 0.9, 0.01, **shared_kwargs), gradients)
    kernel, _ = (tree["block"].pop("kernel") for tree in (actual, adamw))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), actual, adamw)
    assert_allclose(
        kernel, compute_updates(gt.muon(0.1, **shared_kwargs), block["kernel"]), atol=1e-5
    )


@pytest.mark.parametrize(
    "axes, as_matrices",
    [
        (gt.MatrixAxes(), lambda x: x.reshape(-1, 5)),
        (gt.MatrixAxes(0, (1, 2, 3)), lambda x: x.reshape(2, -1)),
        (gt.MatrixAxes(-2, -1), lambda x: x),
        (gt.MatrixAxes((3, 0), 1), lambda x: x.transpose(2, 3, 0, 1).reshape(4, 10, 3)),
    ],
    ids=["flax convolution", "equinox convolution", "stack", "scattered"],
)
def test_layouts(axes, as_matrices):
    g = sample_normal(2, 3, 4, 5)
    actual = compute_first_update(gt.muon(1.0, ns_steps=CONVERGED, matrices=axes), g)
    assert_allclose(as_matrices(np.asarray(actual)), compute_exact_step(as_matrices(g)), atol=1e-4)


def test_each_matrix_of_a_stack_has_its_own_scale():
    stack = np.stack([1e-20 * G, 0 * G, 1e20 * G])
    actual, expected = (
        compute_first_update(gt.muon(1.0, matrices=gt.MatrixAxes(-2, -1)), g) for g in (stack, G)
    )
    assert_allclose(actual, [expected, 0 * expected, expected], rtol=1e-4)


def assert_as_good_as_optax(g):
    optax_tx = optax.contrib.muon(1.0, consistent_rms=0.2)
    update, optax_update = (
        compute_first_update(gt.muon(1.0), g),
        optax_tx.update(g, optax_tx.init(g), g)[0],
    )
    assert compute_alignment(update, g) >= compute_alignment(optax_update, g)
    assert np.linalg.norm(update) >= 0.7 * np.linalg.norm(optax_update)


@pytest.mark.parametrize(
    "shape", [(64, 256), (129, 33), (384, 384), pytest.param((2048, 2048), marks=pytest.mark.slow)]
)
def test_the_step_is_as_aligned_as_optaxs_and_nearly_as_long(shape):
    rank = min(shape)
    u, v = sample_singular_vectors(rank, *shape)
    for sigma in np.geomspace(1, 1e-3, rank), *(np.arange(1.0, rank + 1) ** -k for k in (1, 1.5)):
        assert_as_good_as_optax(np.float32(u * sigma @ v.T))


@pytest.mark.parametrize(
    "hyperparams, error, message",
    [
        ({"ns_steps": 0}, ValueError, "ns_steps must be an integer >= 1"),
        ({"beta": 1}, ValueError, "beta must be in"),
        ({"adam_b2": 1}, ValueError, "adam_b2 must be in"),
        ({"adam_weight_decay": -1}, ValueError, "adam_weight_decay must be in"),
        ({"consistent_rms": -1}, ValueError, "consistent_rms must be in"),
        ({"matrices": "kernel"}, TypeError, "matrices holds 'kernel'"),
        ({"matrices": {"kernel": True}}, ValueError, "matrices does not match"),
        ({"matrices": gt.MatrixAxes()}, ValueError, r"\['bias'\], of shape \(2,\).*not a matrix"),
        ({"matrices": {"kernel": gt.MatrixAxes(0, 2), "bias": False}}, ValueError, "'kernel'"),
    ],
)
def test_errors_name_the_cause(hyperparams, error, message):
    with pytest.raises(error, match=message):
        gt.muon(0.1, **hyperparams).init({"kernel": G, "bias": G[0]})
