"""SOAP against a float64 reference, and the properties of its rotation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose, assert_array_equal
from optimizer_catalog import compute_updates
from soap_reference import run_documented_soap, run_published_soap

import gradtransforms as gt

ADAM = {"b1": 0.9, "b2": 0.95, "eps": 1e-8, "nesterov": False}
HYPERPARAMS = {**ADAM, "shampoo_beta": 0.8, "precondition_frequency": 4}


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize(
    "gradients, axes",
    [
        (sample_normal(30, 4, 3), (0, 1)),
        (sample_normal(30, 2), (0,)),
        (sample_normal(30, 5, 3), (1,)),
        (sample_normal(30, 3, 3) + 1j * sample_normal(30, 9).reshape(30, 3, 3), (0, 1)),
    ],
    ids=["matrix", "vector", "one axis too long", "complex"],
)
def test_steps_match_the_reference(gradients, axes):
    hyperparams = HYPERPARAMS | {"nesterov": len(axes) == 1}
    actual, _ = compute_updates(gt.soap(1.0, max_precondition_size=4, **hyperparams), gradients)
    assert_allclose(actual, list(run_documented_soap(gradients, axes, **hyperparams)), atol=5e-4)


def test_a_convolution_is_the_matrix_of_its_patches():
    gradients = sample_normal(12, 3, 3, 1, 4)
    actual, _ = compute_updates(
        gt.soap(1.0, matrices=gt.MatrixAxes(3, (0, 1, 2)), block_size=4, **HYPERPARAMS), gradients
    )
    expected = list(run_documented_soap(gradients.reshape(12, 9, 4), (1,), **HYPERPARAMS))
    assert_allclose(actual.reshape(12, 9, 4), expected, atol=5e-4)


def test_a_long_shorter_side_is_rotated_in_blocks():
    gradients = sample_normal(12, 9, 5)
    actual, _ = compute_updates(gt.soap(1.0, block_size=3, **HYPERPARAMS), gradients)
    blocks = [
        list(run_documented_soap(x, (1,), **HYPERPARAMS)) for x in np.split(gradients, [2], axis=2)
    ]
    assert_allclose(actual, np.concatenate(blocks, axis=2), atol=5e-4)


def test_its_steps_become_those_of_the_published_algorithm():
    # Initialization and refresh differ, which has no effect once the eigenvectors converge.
    p, q = (np.linalg.qr(sample_normal(n, n))[0] for n in (4, 3))
    sizes = sample_normal(401, 1, 3) * [9, 3, 1]
    gradients = p[:, :3] * sizes @ q.T
    stream = iter(gradients)
    expected = list(run_published_soap(lambda w: next(stream), 0, np.ones(400), eps=1e-2))
    tx = gt.soap(1.0, 0.95, 0.95, 1e-2, nesterov=False, precondition_frequency=10)
    assert_allclose(compute_updates(tx, gradients[1:])[0][-50:], expected[-50:], atol=2e-3)


def test_the_defaults_train_as_well_as_the_published_algorithm():
    x = sample_normal(64, 8) * np.geomspace(1, 0.03, 8) @ np.linalg.qr(sample_normal(8, 8))[0]
    y, peaks = x @ sample_normal(8, 5), np.geomspace(0.03, 1, 4)
    shape = np.asarray(jax.vmap(gt.warmup_cosine(1.0, 5, 100))(jnp.arange(100)))

    def compute_gradient(w):
        return x.T @ (x @ w - y)

    def train_soap(peak):
        tx, w = gt.soap(gt.warmup_cosine(peak, 5, 100)), jnp.zeros((8, 5))

        def scan_step(carry, _):
            update, state = tx.update(compute_gradient(carry[0]), carry[1])
            return (carry[0] + update, state), None

        return jax.lax.scan(scan_step, (w, tx.init(w)), length=100)[0][0]

    def compute_best_loss(weights):
        return min(np.mean((x @ w - y) ** 2) for w in weights)

    published_weights = [
        sum(run_published_soap(compute_gradient, np.zeros((8, 5)), peak * shape)) for peak in peaks
    ]
    assert (
        compute_best_loss(jax.jit(jax.vmap(train_soap))(peaks))
        <= compute_best_loss(published_weights)
        < 0.01 * np.mean(y**2)
    )


@pytest.mark.parametrize("shape, limit", [((4, 3), 0), ((4, 3), 2), ((), 9), ((1, 1), 9)])
def test_with_no_axis_rotated_it_is_exactly_adam(shape, limit):
    gradients = sample_normal(12, *shape)
    actual, _ = compute_updates(gt.soap(0.1, **ADAM, max_precondition_size=limit), gradients)
    assert_array_equal(actual, compute_updates(gt.adam(0.1, 0.9, 0.95, 1e-8), gradients)[0])


def count_state_per_parameter(shapes):
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    table = gt.routing(gt.soap(0.1), params)
    assert all(route.step.startswith("SOAP") for route in table.values())
    state = jax.eval_shape(gt.soap(0.1).init, params)
    return sum(x.size for x in jax.tree.leaves(state)) / sum(x.size for x in params.values())


def test_full_size_models_are_preconditioned_and_fit():
    assert count_state_per_parameter({"embedding": (128_000, 4096)}) < 2.02
    gpt2 = {"wte": (50257, 768), "wpe": (1024, 768), "qkv_dense": (12, 768, 2304)}
    gpt2 |= {"dense_1": (12, 768, 768), "dense_2": (12, 768, 3072), "dense_3": (12, 3072, 768)}
    assert count_state_per_parameter(gpt2) == pytest.approx(2.6, abs=0.02)


def test_it_preconditions_a_rotated_ill_conditioned_quadratic():
    rotations = [np.linalg.qr(sample_normal(n, n))[0] for n in (6, 5)]

    def compute_final_loss(optimizer, condition, rate):
        left, right = (q * condition ** np.linspace(0, -0.25, len(q)) @ q.T for q in rotations)
        tx = optimizer(gt.warmup_cosine(rate, 10, 600), b1=0.9, b2=0.99)

        def compute_loss(w):
            return jnp.sum((left @ w @ right) ** 2)

        def scan_step(carry, _):
            update, state = tx.update(jax.grad(compute_loss)(carry[0]), carry[1])
            return (carry[0] + update, state), None

        w = jnp.asarray(sample_normal(6, 5))
        return compute_loss(jax.lax.scan(scan_step, (w, tx.init(w)), length=600)[0][0])

    def compute_tuned_losses(optimizer):
        grid = gt.grid(condition=[1e4, 1e6], rate=np.geomspace(0.01, 3, 12))
        losses = jax.jit(jax.vmap(functools.partial(compute_final_loss, optimizer)))(
            **{name: jnp.asarray(column) for name, column in grid.items()}
        )
        return np.reshape(losses, (2, 12)).min(axis=1)

    soap = functools.partial(gt.soap, shampoo_beta=0.99, precondition_frequency=10)
    assert (compute_tuned_losses(soap) < compute_tuned_losses(gt.adam) / np.array([1e4, 3])).all()


def test_the_basis_finds_the_eigenvectors_and_changes_only_when_due():
    q = np.linalg.qr(sample_normal(3, 3))[0]
    tx = gt.soap(1.0, **HYPERPARAMS)
    _, states = compute_updates(tx, np.tile(q * [1, 10, 100], (40, 1, 1)))
    bases = np.asarray(states.basis[0])
    assert_allclose(abs(q.T @ bases[-1]), np.eye(3)[::-1], atol=1e-3)
    _, states = compute_updates(tx, sample_normal(40, 3, 3))
    changed = 2 + np.flatnonzero(np.diff(states.basis[0], axis=0).any(axis=(1, 2)))
    assert changed.tolist() == [2, 3, *range(4, 41, 4)]


def test_moments_follow_their_directions_when_the_order_flips():
    # Gradients lie on the axes, so each refresh only reorders the basis, and SOAP must stay Adam.
    sizes = np.where(np.arange(36)[:, None] < 18, [9, 3, 1], [1, 3, 9])
    gradients = sizes * np.tile(np.eye(3), (12, 1))
    actual, states = compute_updates(gt.soap(1.0, **HYPERPARAMS), gradients)
    top_indices = abs(states.basis[0][:, :, 0]).argmax(axis=1)
    assert (top_indices[15], top_indices[-1]) == (0, 2)
    assert_allclose(actual, compute_updates(gt.adam(1.0, 0.9, 0.95, 1e-8), gradients)[0], atol=1e-5)


def find_primitive_paths(name, jaxpr, path=()):
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield path
        for inner in jaxprs_in_params(equation.params):
            yield from find_primitive_paths(name, inner, (*path, equation.primitive.name))


def test_the_refresh_stays_a_branch_under_vmap():
    tx, g = gt.soap(1.0, **HYPERPARAMS), jnp.asarray(sample_normal(30, 4, 3))
    _, states = compute_updates(gt.soap(1.0, max_precondition_size=4, **HYPERPARAMS), g)
    batched = jax.vmap(tx.update)  # each trial is at a different count
    for function, arguments in [
        (batched, (g, states)),
        (jax.vmap(batched), jax.tree.map(lambda x: x[None], (g, states))),
    ]:
        paths = list(find_primitive_paths("qr", jax.make_jaxpr(function)(*arguments).jaxpr))
        assert paths and all("cond" in path for path in paths)
    _, actual = jax.jit(batched)(g[1:], jax.tree.map(lambda x: x[:-1], states))
    jax.tree.map(lambda a, b: assert_allclose(a, b[1:], atol=1e-4), actual, states)


def test_zero_gradients_give_zero_steps():
    updates, states = compute_updates(gt.soap(1.0, **HYPERPARAMS), np.zeros((200, 6, 5)))
    assert_array_equal(updates, 0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(states))


@pytest.mark.parametrize("rank", [1, 5])
def test_rows_and_columns_with_no_gradient_are_unchanged(rank):
    gradients = sample_normal(6, rank) @ sample_normal(200, rank, 5)
    gradients[:, 0] = gradients[:, :, 2] = gradients[:100, 3] = 0
    updates = np.asarray(compute_updates(gt.soap(1.0, **HYPERPARAMS), gradients)[0])
    for unused_entries in (updates[:, 0], updates[:, :, 2], updates[:100, 3]):
        assert_array_equal(unused_entries, 0)
    assert updates[100, 3].any()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e17])
def test_rank_one_gradients_give_bounded_descent_and_an_orthogonal_basis(scale):
    g = np.outer(sample_normal(6), sample_normal(5))
    updates, states = compute_updates(gt.soap(1.0, **HYPERPARAMS), np.tile(scale * g, (200, 1, 1)))
    assert np.sqrt(np.mean(np.square(updates), axis=(1, 2))).max() < 1.5
    assert (np.sum(updates * g, axis=(1, 2)) < 0).all()
    basis = states.basis[0][-1]
    assert_allclose(basis.T @ basis, np.eye(6), atol=1e-5)


@pytest.mark.parametrize("scale", [1e-3, 1e15])
def test_the_step_does_not_depend_on_scale(scale):
    tx, gradients = gt.soap(1.0, max_precondition_size=4, **HYPERPARAMS), sample_normal(30, 4, 3)
    assert_allclose(
        compute_updates(tx, scale * gradients)[0], compute_updates(tx, gradients)[0], atol=1e-3
    )


@pytest.mark.parametrize(
    "name, value",
    [
        ("precondition_frequency", 0),
        ("precondition_frequency", 2.5),
        ("max_precondition_size", -1),
        ("block_size", 1),
        ("shampoo_beta", 1),
        ("b2", 1),
    ],
)
def test_errors_name_the_hyperparameter(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        gt.soap(0.1, **{name: value})
