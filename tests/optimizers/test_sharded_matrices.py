"""Muon and SOAP on models that are split over devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import gradtransforms as gt

each_optimizer = pytest.mark.parametrize("tx", [gt.muon(0.1), gt.soap(0.1)], ids=["muon", "soap"])
RNG = np.random.default_rng(0)


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2,), ("x",), axis_types=(axis_type,))


def compute_last_update(update, state, gradients):
    for g in gradients:
        step, state = update(g, state)
    return step, state


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=2e-4)


@each_optimizer
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_a_stack_sharded_along_its_layers_stays_on_its_devices(tx, axis_type):
    gradients = [{"layers": np.float32(RNG.normal(size=(4, 3, 3)))} for _ in range(3)]
    update = jax.jit(tx.update)
    expected, _ = compute_last_update(update, tx.init(gradients[0]), gradients)
    with jax.set_mesh(make_mesh(axis_type)):
        gradients = jax.device_put(gradients, P("x"))
        initial_state = jax.jit(tx.init)(gradients[0])
        compiled = update.lower(gradients[0], initial_state).compile()
        step, state = compute_last_update(compiled, initial_state, gradients)
    assert not any(
        word in compiled.as_text() for word in ("all-gather", "all-reduce", "all-to-all")
    )
    stacks = [x for x in jax.tree.leaves((initial_state, state, step)) if x.ndim]
    assert all(x.addressable_shards[0].data.shape == (2, 3, 3) for x in stacks)
    assert_close(step, expected)


@each_optimizer
@pytest.mark.parametrize("specs_from", ["flax", "optax"])
def test_state_takes_partition_specs(tx, specs_from):
    init = nn.with_partitioning(nn.initializers.normal(), (None, "x"))
    boxed = nn.Dense(4, kernel_init=init).init(jax.random.key(0), jnp.ones(3))
    params = boxed if specs_from == "flax" else nn.unbox(boxed)
    gradients = [jax.tree.map(lambda x: RNG.normal(size=x.shape), params) for _ in range(3)]
    state, mesh = tx.init(params), make_mesh()
    if specs_from == "flax":
        specs = nn.get_partition_spec(state)
    else:
        specs = optax.tree_map_params(
            tx,
            lambda _, spec: spec,
            state,
            nn.get_partition_spec(boxed),
            transform_non_params=lambda _: P(),
        )
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    update = jax.jit(tx.update, out_shardings=(None, shardings))
    step, sharded = compute_last_update(update, jax.device_put(state, shardings), gradients)
    assert jax.tree.leaves(sharded.mu)[1].sharding.spec == P(None, "x")
    assert_close(step, compute_last_update(tx.update, state, gradients)[0])


@each_optimizer
def test_nnx_trains_a_partitioned_kernel(tx):
    inputs = np.float32(RNG.normal(size=(8, 3)))

    def train_kernel(init):
        model = nnx.Linear(3, 4, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(3):
            optimizer.update(model, nnx.grad(lambda model: jnp.cos(model(inputs)).sum())(model))
        return model.kernel[...]

    init = nnx.initializers.normal(1.0)
    with jax.set_mesh(make_mesh()):
        kernel = train_kernel(nnx.with_partitioning(init, (None, "x")))
    assert kernel.sharding.spec == P(None, "x")
    assert_close(kernel, train_kernel(init))
