"""State in bfloat16, and 16-bit weights with no float32 copy, both rounded stochastically."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy_reference
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from optimizer_catalog import (
    LINKS,
    MANUAL,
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

pytestmark = pytest.mark.usefixtures("xla_optimizations")

BFLOAT16_STATE = {"state_dtype": jnp.bfloat16}
PARAMS, GRADIENTS = sample_tree(0), sample_tree(1, 4)


@jax.jit
def run_with_uniform_gradient(tx, params, gradients):
    """Return the parameters and state after each of `gradients` has been given to every entry."""

    def run_step(carry, g):
        return apply_step(tx, *carry, jnp.full_like(params, g)), None

    return jax.lax.scan(run_step, (params, tx.init(params)), gradients)[0]


@pytest.mark.parametrize("name", sorted({*OPTIMIZERS, *LINKS} - {"user_rule"}))
def test_every_optimizer_downcasts_its_moments(name):
    tx = (
        LINKS[name](**BFLOAT16_STATE) if name in LINKS else OPTIMIZERS[name](0.05, **BFLOAT16_STATE)
    )
    params = jax.ShapeDtypeStruct((4, 6), jnp.bfloat16)
    state = jax.eval_shape(tx.init, params)
    assert all(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(state) if x.shape == params.shape)
    assert jax.eval_shape(tx.update, params, state, params) == (params, state)


@pytest.mark.parametrize(
    "tx, slot, expected",
    [
        (gt.adam(0.0, **BFLOAT16_STATE), "nu", 1 - 0.999**3000),
        (gt.adam(0.0, b2=0.99999, **BFLOAT16_STATE), "nu", 1 - 0.99999**3000),
        (gt.adam(0.0, b1=0.999, mu_dtype=jnp.bfloat16), "mu", 1 - 0.999**3000),
        (gt.sgd(0.0, 0.999, accumulator_dtype=jnp.float16), "trace", 1000 * (1 - 0.999**3000)),
        (gt.scale_by_rss(**BFLOAT16_STATE), "sum_of_squares", 3000),
    ],
)
def test_16_bit_state_tracks_at_any_decay_rate(tx, slot, expected):
    """Rounded to nearest, each of these would stall far below `expected`."""
    _, state = run_with_uniform_gradient(tx, jnp.zeros((16, 16)), np.ones(3000, np.float32))
    values = np.float64(getattr(state, slot))
    assert values.mean() == pytest.approx(expected, rel=0.01)
    assert values.std() < 0.1 * expected


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@given(start=st.floats(-100, 100), exponent=st.integers(-8, 0), fraction=st.floats(0.01, 0.99))
def test_a_weight_rounds_to_an_adjacent_value_without_bias(dtype, start, exponent, fraction):
    weight = dtype(start * 10.0**exponent if abs(start) > 1e-6 else 1)
    low = float(weight)
    high = float(np.nextafter(np.asarray(weight), np.asarray(np.inf, dtype)))
    tx = gt.sgd(-fraction * (high - low), **BFLOAT16_STATE)
    after = np.float64(run_with_uniform_gradient(tx, jnp.full(1000, weight), np.ones(1))[0])
    assert set(after) <= {low, high}
    assert (after == high).mean() == pytest.approx(fraction, abs=0.01)


def test_small_steps_add_up_with_no_master_copy():
    tx = gt.adam(1e-4, **BFLOAT16_STATE)
    weights, state = run_with_uniform_gradient(tx, jnp.ones(1000, jnp.bfloat16), np.ones(1000))
    assert np.float64(weights).mean() == pytest.approx(0.9, abs=2e-3)
    assert sum(x.nbytes for x in jax.tree.leaves(state)) == 4 * 1000 + 4


def test_a_run_is_close_to_float64_and_repeats_exactly():
    tx = gt.adam(0.05, **BFLOAT16_STATE)
    params, state = run_eagerly(tx, PARAMS, GRADIENTS)
    assert_close(params, numpy_reference.run_optimizer("adam", PARAMS, GRADIENTS, 0.05), atol=2e-3)
    assert_same(jax.jit(run_scanned)(tx, PARAMS, GRADIENTS)[1], state)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_sharding_changes_no_bit(axis_type):
    tx, mesh = gt.adam(0.05, **BFLOAT16_STATE), jax.make_mesh((2,), ("x",), axis_types=(axis_type,))
    params = jax.tree.map(jnp.bfloat16, PARAMS)
    expected = apply_step(tx, params, tx.init(params), params)
    sharding = NamedSharding(mesh, PartitionSpec("x"))
    with jax.set_mesh(mesh):
        params = jax.device_put(params, sharding)
        actual = jax.jit(apply_step)(tx, params, tx.init(params), params)
    assert actual[1].nu["w"].sharding.is_equivalent_to(sharding, 2)
    assert_same(actual, expected)


def test_sparse_rows_are_rounded_as_the_dense_table_is():
    tx, rng = gt.adagrad(0.01, **BFLOAT16_STATE), np.random.default_rng(0)
    table = jnp.asarray(rng.normal(size=(9, 5)), jnp.bfloat16)
    sparse = dense = table, tx.init(table)
    for indices in [7, 2, -1], [2, 8, 0], [8, 7, 2]:
        rows = gt.SparseRows(indices, jnp.asarray(rng.normal(size=(3, 5)), jnp.bfloat16))
        sparse, dense = apply_step(tx, *sparse, rows), apply_step(tx, *dense, rows.to_dense(9))
    assert_same(sparse, dense)
    assert (sparse[0] != table).any()


def test_rounding_keeps_nan_and_infinity():
    tx = gt.trace(0.5, **BFLOAT16_STATE)
    all_ones = np.uint32(0x7FFFFFFF).view(np.float32)  # the NaN of a GPU
    gradient = np.tile(np.float32([all_ones, np.inf, -np.inf]), 20)
    stored = tx.update(gradient, tx.init(gradient))[1].trace
    np.testing.assert_array_equal(np.float32(stored), gradient)


def test_a_run_has_the_derivative_of_the_unrounded_one():
    def compute_final_weight(rate):
        tx = gt.sgd(rate, 0.5, **BFLOAT16_STATE)
        return run_scanned(tx, jnp.bfloat16(1), jnp.ones(2, jnp.bfloat16))[0].astype(float)

    assert jax.jit(jax.grad(compute_final_weight))(1e-4) == -2.5


def test_a_copy_of_the_weights_and_small_statistics_stay_float32():
    prodigy, adafactor = MANUAL.prodigy().rule_transformation.rule, MANUAL.Adafactor(2)
    state = gt.optimizer(prodigy, 1.0, **BFLOAT16_STATE, dtypes={"nu": jnp.float32}).init(
        PARAMS["w"]
    )
    assert [x.dtype.itemsize for x in (state.mu, state.nu, state.start, state.d)] == [2, 4, 4, 4]
    assert (
        gt.optimizer(adafactor, 1.0, **BFLOAT16_STATE).init(PARAMS["w"]).v_row.dtype == jnp.float32
    )


@pytest.mark.parametrize("hyperparams", [{}, BFLOAT16_STATE], ids=["master", "random"])
def test_float32_copies_of_16_bit_weights_get_the_plain_update(hyperparams):
    tx, bfloat16_params = gt.sgd(1e-6, 0.5, **hyperparams), jax.tree.map(jnp.bfloat16, PARAMS)
    grads, initial_state = unstack_tree(GRADIENTS)[0], tx.init(bfloat16_params)
    update, state = tx.update(grads, initial_state, jax.tree.map(jnp.float32, bfloat16_params))
    assert_close(update, jax.tree.map(lambda g: -1e-6 * g, grads), atol=0)
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, initial_state)
    assert_same(apply_step(tx, bfloat16_params, state, grads)[0], bfloat16_params)


def test_an_unsupported_state_dtype_is_rejected():
    with pytest.raises(ValueError, match="state_dtype cannot be float16.*bfloat16"):
        gt.adam(0.1, state_dtype=jnp.float16)
    with pytest.raises(TypeError, match="state_dtype.*static_args"):
        optax.inject_hyperparams(gt.adam)(0.1, **BFLOAT16_STATE).init(PARAMS)
    tx = optax.inject_hyperparams(gt.adam, static_args="state_dtype")(0.1, **BFLOAT16_STATE)
    assert tx.init(PARAMS).inner_state.nu["w"].dtype == jnp.bfloat16
