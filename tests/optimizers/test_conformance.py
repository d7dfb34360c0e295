"""The interface that the JAX ecosystem requires of a transformation, for every optimizer.

To cover a new optimizer, add one line to `optimizer_catalog.OPTIMIZERS`.
"""

import copy
import functools
import inspect
import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from optimizer_catalog import (
    EXAMPLES,
    LINKS,
    OPTIMIZERS,
    apply_step,
    assert_close,
    assert_same,
    run_eagerly,
    run_scanned,
    sample_tree,
    unstack_tree,
)

import gradtransforms as gt

RATE = 0.05
PARAMS, GRADIENTS = sample_tree(0, rows=4), sample_tree(1, 4, rows=4)
FIRST = unstack_tree(GRADIENTS)[0]
MATRIX = OPTIMIZERS | {"plain_sgd": gt.sgd} | EXAMPLES
each_optimizer = pytest.mark.parametrize("make", MATRIX.values(), ids=MATRIX)
each_transformation = pytest.mark.parametrize(
    "tx",
    [make(RATE) for make in MATRIX.values()] + [make() for make in LINKS.values()],
    ids=[*MATRIX, *LINKS],
)


@pytest.fixture(autouse=True)
def enable_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def wrap_in_strict_promotion(tx):
    """Keep strict promotion in `tx` inside a library that needs standard promotion."""
    return optax.GradientTransformationExtraArgs(*map(jax.numpy_dtype_promotion("strict"), tx))


def train_eagerly(tx, gradients=GRADIENTS):
    return run_eagerly(tx, PARAMS, gradients)[0]


def get_shapes(tree):
    return jax.tree.map(np.shape, tree)


def compute_quadratic_loss(params, args=None):
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(params))


def test_the_catalog_holds_every_public_optimizer_and_link():
    functions = {name: f for name in dir(gt) if inspect.isfunction(f := getattr(gt, name))}
    builders = {
        name
        for name, f in functions.items()
        if inspect.signature(f).return_annotation in (gt.Transformation, "Transformation")
        or "learning_rate" in inspect.signature(f).parameters
    }
    assert builders - {"optimizer", "link"} == {*OPTIMIZERS, *LINKS} - {"user_rule"}


def test_the_user_rule_is_adamax():
    with jax.numpy_dtype_promotion("standard"):
        expected = train_eagerly(optax.adamax(RATE))
    assert_close(train_eagerly(OPTIMIZERS["user_rule"](RATE)), expected, 1e-4)


@each_transformation
def test_a_chain_forwards_keywords_that_are_ignored(tx):
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    chained = optax.chain(optax.scale(2.0), tx)
    step = functools.partial(
        apply_step, value=1.0, value_fn=compute_quadratic_loss, unheard_of="anything"
    )
    doubled = jax.tree.map(lambda g: 2 * g, GRADIENTS)
    assert_same(run_eagerly(chained, PARAMS, GRADIENTS, step=step)[0], train_eagerly(tx, doubled))


@each_optimizer
def test_a_line_search_reduces_too_large_a_rate(make):
    tx = optax.chain(
        wrap_in_strict_promotion(make(50.0)), optax.scale_by_backtracking_linesearch(40, 1e-4)
    )

    @jax.jit
    def run_step(params, state):
        value, grad = jax.value_and_grad(compute_quadratic_loss)(params)
        return apply_step(
            tx, params, state, grad, value=value, grad=grad, value_fn=compute_quadratic_loss
        )

    with jax.numpy_dtype_promotion("standard"):
        assert compute_quadratic_loss(
            run_step(PARAMS, tx.init(PARAMS))[0]
        ) < compute_quadratic_loss(PARAMS)


@each_optimizer
def test_optimistix_minimizes_with_it(make):
    tx, params = make(RATE), PARAMS
    solver, start = optx.OptaxMinimiser(tx, rtol=0, atol=0), jax.tree.map(jnp.asarray, PARAMS)
    solution = optx.minimise(compute_quadratic_loss, solver, start, max_steps=4, throw=False)
    state = tx.init(params)
    for _ in range(4):
        params, state = apply_step(tx, params, state, jax.tree.map(lambda x: 2 * x, params))
    assert_close(solution.value, params, atol=1e-3)
    assert compute_quadratic_loss(solution.value) < compute_quadratic_loss(PARAMS)


@each_transformation
def test_masked_and_partition_take_tuples_and_leafless_trees(tx):
    params, gradients = (PARAMS, (np.float32(1),)), (GRADIENTS, (np.ones(4, np.float32),))
    parts = {"ours": tx, "unused": tx, "frozen": optax.set_to_zero()}
    partitioned, _ = run_eagerly(optax.partition(parts, ("ours", "frozen")), params, gradients)
    assert_same(partitioned, (train_eagerly(tx), (1,)))
    masked, _ = run_eagerly(optax.masked(tx, (True, False)), params, gradients)
    assert_same(masked, (train_eagerly(tx), (5,)))
    for empty in {}, (), None, optax.MaskedNode():
        assert tx.update(empty, tx.init(empty), empty)[0] == empty


@each_optimizer
def test_accumulating_and_skipping_steps_in_a_scan(make):
    tx = optax.apply_if_finite(
        optax.MultiSteps(wrap_in_strict_promotion(make(RATE)), 2).gradient_transformation(), 9
    )
    noisy = jax.tree.map(lambda g: np.insert(np.repeat(g, 2, axis=0), 3, np.nan, axis=0), GRADIENTS)
    with jax.numpy_dtype_promotion("standard"):
        params, _ = run_scanned(tx, PARAMS, noisy)
    assert_close(params, train_eagerly(make(RATE)), atol=1e-4)


@each_transformation
@pytest.mark.parametrize(
    "param_dtype, gradient_dtype",
    [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "float16"), ("complex64",) * 2],
)
def test_updates_take_the_wider_dtype_and_state_keeps_its_own(tx, param_dtype, gradient_dtype):
    def make_abstract_params(dtype):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), PARAMS)

    def get_types(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)

    state = jax.eval_shape(tx.init, make_abstract_params(param_dtype))
    after = jax.eval_shape(
        tx.update, make_abstract_params(gradient_dtype), state, make_abstract_params(param_dtype)
    )
    wider = max(param_dtype, gradient_dtype, key=lambda name: jnp.dtype(name).itemsize)
    assert get_types(after) == get_types((make_abstract_params(wider), state))
    floats = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.inexact)]
    assert all(x.dtype.itemsize >= 4 for x in floats)


@each_transformation
def test_a_zero_gradient_gives_a_zero_step_and_finite_state(tx):
    zeros = jax.tree.map(np.zeros_like, PARAMS)
    updates, state = tx.update(zeros, tx.init(zeros), params=zeros)
    assert_same(updates, zeros)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(tx.update(FIRST, state, zeros)))


@each_optimizer
def test_injected_hyperparameters_are_traced_and_can_be_changed(make):
    tx = optax.inject_hyperparams(make)(learning_rate=123.0)
    state = optax.tree.set(tx.init(PARAMS), learning_rate=jnp.float32(RATE))
    step = jax.jit(apply_step, static_argnums=0)
    params, _ = run_eagerly(tx, PARAMS, GRADIENTS, state, step)
    # The first bases that SOAP finds for a matrix that is not square are sensitive to rounding.
    assert_close(params, train_eagerly(make(RATE)), atol=3e-3)


@each_transformation
def test_optaxs_tools_address_the_state(tx):
    _, state = run_eagerly(tx, PARAMS, GRADIENTS)
    slots = [
        name for name in state._fields if get_shapes(getattr(state, name)) == get_shapes(PARAMS)
    ]
    if "count" in state._fields:
        assert optax.tree.get(state, "count") == 4
        assert optax.tree.set(state, count=0).count == 0
    labels = {"w": "matrix", "b": "vector"}
    mapped = optax.tree_map_params(
        tx, lambda _, label: label, state, labels, transform_non_params=lambda _: "other"
    )
    for name in state._fields:
        assert getattr(mapped, name) == (labels if name in slots else "other")
    for name in slots:
        assert_same(optax.tree.get(state, name), getattr(state, name))


@each_transformation
def test_it_is_a_value(tx):
    init, update = tx
    state = init(PARAMS)
    for tx_copy in pickle.loads(pickle.dumps(tx)), copy.deepcopy(tx), jax.tree.map(lambda x: x, tx):
        assert tx_copy == tx and hash(tx_copy) == hash(tx)
        restored = pickle.loads(pickle.dumps(state))
        assert_same(tx_copy.update(FIRST, restored, PARAMS), update(FIRST, state, PARAMS))


@each_optimizer
def test_equal_optimizers_and_new_rates_do_not_retrace(make):
    traces = []

    def record_trace(tx):
        traces.append(tx)

    call_static, call_traced = jax.jit(record_trace, static_argnums=0), jax.jit(record_trace)
    for rate in 0.1, np.float64(0.1), 0.1, 0.2:
        call_static(make(rate))
    assert len(traces) == 2
    for rate in 0.1, 0.2, 1:
        call_traced(make(rate))
    assert len(traces) == 3


@each_optimizer
def test_flax_train_state_trains_with_donated_buffers(make):
    from flax.training.train_state import TrainState

    model = linen.Dense(2)
    params = {"params": {"kernel": jnp.array(PARAMS["w"]), "bias": jnp.array(PARAMS["b"])}}
    state = TrainState.create(apply_fn=model.apply, params=params, tx=make(RATE))

    @functools.partial(jax.jit, donate_argnums=0)
    def run_step(state):
        grads = jax.grad(lambda params: compute_squared_error(model.apply(params, INPUTS)))(
            state.params
        )
        return state.apply_gradients(grads=grads)

    for _ in range(4):
        before, state = state, run_step(state)
    layer = state.params["params"]
    assert all(x.is_deleted() for x in jax.tree.leaves((before.params, before.opt_state.count)))
    assert_trained(make, layer["kernel"], layer["bias"])


@each_optimizer
def test_flax_nnx_trains(make):
    model = nnx.Linear(
        4,
        2,
        kernel_init=lambda *_: jnp.array(PARAMS["w"]),
        bias_init=lambda *_: jnp.array(PARAMS["b"]),
        rngs=nnx.Rngs(0),
    )
    optimizer = nnx.Optimizer(model, make(RATE), wrt=nnx.Param)

    @nnx.jit
    def run_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: compute_squared_error(model(INPUTS)))(model))

    for _ in range(4):
        run_step(model, optimizer)
    assert_trained(make, model.kernel[...], model.bias[...])


class Layer(eqx.Module):
    kernel: jax.Array
    bias: jax.Array
    activation: object = jnp.positive
    gain: float = 1.0

    def __call__(self, x):
        return self.activation(self.gain * x @ self.kernel + self.bias[None])


@each_optimizer
def test_equinox_trains_with_a_callable_mask_and_donated_buffers(make):
    model = Layer(jnp.array(PARAMS["w"]), jnp.array(PARAMS["b"]))
    arrays = eqx.filter(model, eqx.is_array)
    tx = make(RATE, weight_decay=0.1, mask=jax.tree.map(lambda x: x.ndim > 1, arrays))
    state = tx.init(arrays)

    @eqx.filter_jit(donate="all")
    def run_step(model, state):
        grads = eqx.filter_grad(lambda model: compute_squared_error(model(INPUTS)))(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(4):
        model, state = run_step(model, state)
    assert model.activation is jnp.positive and type(model.gain) is float
    masked = functools.partial(make, weight_decay=0.1, mask={"w": True, "b": False})
    assert_trained(masked, model.kernel, model.bias)


INPUTS, TARGETS = np.split(np.random.default_rng(2).normal(size=(8, 6)).astype(np.float32), [4], 1)


def compute_squared_error(outputs):
    return ((outputs - TARGETS) ** 2).mean()


def assert_trained(make, kernel, bias):
    """Compare with four steps on the same linear model, whose gradient is written out."""
    tx, params = make(RATE), PARAMS
    state = tx.init(params)

    def compute_outputs(params):
        return INPUTS @ np.asarray(params["w"]) + np.asarray(params["b"])

    for _ in range(4):
        error = 2 * (compute_outputs(params) - TARGETS) / TARGETS.size
        params, state = apply_step(tx, params, state, {"w": INPUTS.T @ error, "b": error.sum(0)})
    assert_close({"w": kernel, "b": bias}, params, atol=1e-3)
    assert compute_squared_error(compute_outputs(params)) < compute_squared_error(
        compute_outputs(PARAMS)
    )


@each_optimizer
def test_orbax_restores_a_run_that_continues_identically(make, tmp_path):
    tx = make(RATE)
    saved = run_eagerly(tx, PARAMS, GRADIENTS)
    assert all(x.size for x in jax.tree.leaves(saved))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), PARAMS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(tmp_path / "run", (saved[0], tx.init(shapes)))
    assert_same(
        run_eagerly(tx, *jax.device_get((params, GRADIENTS, state))),
        run_eagerly(tx, saved[0], GRADIENTS, saved[1]),
    )


@each_optimizer
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_state_is_sharded_like_its_parameter(make, axis_type):
    tx, mesh = make(RATE), jax.make_mesh((2,), ("x",), axis_types=(axis_type,))
    sharding = NamedSharding(mesh, PartitionSpec("x"))

    def assert_sharded(params, state):
        slots = [getattr(state, name) for name in tx.rule_transformation.rule.slots]
        for tree in params, *slots:
            for key, x in tree.items():
                if getattr(x, "shape", None) == PARAMS[key].shape:
                    assert x.sharding.is_equivalent_to(sharding, x.ndim)

    params = jax.device_put(PARAMS, sharding)
    assert_sharded(params, jax.jit(tx.init)(params))
    with jax.set_mesh(mesh):
        assert_sharded(params, tx.init(params))
        state, step = jax.jit(tx.init)(params), jax.jit(apply_step, donate_argnums=(1, 2))
        assert_sharded(params, state)
        params, state = step(tx, params, state, jax.device_put(FIRST, sharding))
    assert_sharded(params, state)
    assert_close(params, apply_step(tx, PARAMS, tx.init(PARAMS), FIRST)[0], atol=1e-4)


@each_optimizer
def test_it_lowers_for_cuda_and_tpu_with_no_host_callback(make):
    params = {"w": PARAMS["w"].astype(jnp.bfloat16), "b": PARAMS["b"]}

    def run_training(peak):
        return run_scanned(make(gt.warmup_cosine(peak, 1, 4)), params, GRADIENTS)[0]

    with jax.numpy_dtype_promotion("standard"):  # for `optax.apply_updates` on mixed dtypes
        exported = jax.export.export(jax.jit(jax.vmap(run_training)), platforms=["cuda", "tpu"])(
            np.ones(3)
        )
    assert exported.platforms == ("cuda", "tpu")
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())
    assert not exported.ordered_effects and not exported.unordered_effects
