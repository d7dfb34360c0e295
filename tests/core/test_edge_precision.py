"""Inputs at the edges of each dtype, where the usual formulas are silently wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy_reference
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optimizer_catalog import (
    OPTIMIZERS,
    assert_close,
    assert_same,
    compute_updates,
    run_eagerly,
    run_scanned,
    sample_tree,
    unstack_tree,
)

import gradtransforms as gt

pytestmark = pytest.mark.usefixtures("xla_optimizations")

ADAPTIVE = ["adagrad", "rmsprop", "adam"]
each_16_bit_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
run_jitted = jax.jit(run_scanned)


def compute_update_at_zero(tx, g):
    return tx.update(g, tx.init(g), jnp.zeros_like(g))[0]


@jax.jit
def compute_updates_at_zero(tx, gradients):
    """Return the update of a weight that stays at zero, for each of the stacked `gradients`."""
    weight = jnp.zeros_like(gradients[0])

    def run_step(state, gradient):
        update, new_state = tx.update(gradient, state, weight)
        return new_state._replace(master=state.master), update

    return jax.lax.scan(run_step, tx.init(weight), gradients)[1]


@each_16_bit_dtype
def test_adam_keeps_tracking_16_bit_gradients(dtype):
    constant_updates = compute_updates_at_zero(gt.adam(1.0), np.ones(6000, dtype))
    assert constant_updates[4999] == pytest.approx(-1, abs=1e-4)
    after_drop = compute_updates_at_zero(
        gt.adam(1.0), np.repeat([1, 0.01], [1000, 5000]).astype(dtype)
    )
    assert float(after_drop[-1]) == pytest.approx(-0.151, abs=1e-3)


@each_16_bit_dtype
@pytest.mark.parametrize(
    "tx, expected",
    [
        (gt.adagrad(1.0), -(6000**-0.5)),
        (gt.rmsprop(1.0, decay=0.999), -((1 - 0.999**6000) ** -0.5)),
        (gt.sgd(1.0, momentum=0.999), -1000 * (1 - 0.999**6000)),
    ],
)
def test_other_state_keeps_tracking_16_bit_gradients(tx, expected, dtype):
    assert_close(compute_updates_at_zero(tx, np.ones(6000, dtype))[-1], expected, rtol=2**-8)


@pytest.mark.parametrize("name", ADAPTIVE)
def test_float16_squares_neither_underflow_nor_overflow(name):
    g = np.array([0, 1e-6, -1e-4, 6e4], np.float16)
    expected = numpy_reference.run_optimizer(name, {"x": 0 * g}, {"x": g[None]}, 1.0)["x"]
    assert_close(compute_update_at_zero(getattr(gt, name)(1.0), g), expected, rtol=1e-3, atol=0)


def test_small_adam_steps_move_a_bfloat16_weight():
    ones = np.ones(100, jnp.bfloat16)
    for run in run_eagerly, run_jitted:
        weight, _ = run(gt.adam(1e-3), jnp.bfloat16(1), ones)
        assert weight.dtype == jnp.bfloat16 and weight == jnp.bfloat16(0.9)


@each_optimizer
def test_16_bit_parameters_follow_a_float32_run(make):
    def downcast_tree(tree):
        return {"w": tree["w"].astype(jnp.bfloat16), "b": tree["b"].astype(jnp.float16)}

    def upcast_tree(tree):
        return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)

    tx, params = make(1e-4), downcast_tree(sample_tree(0))
    gradients = downcast_tree(jax.tree.map(lambda g: g + 1, sample_tree(1, 60)))
    expected, _ = run_eagerly(tx, upcast_tree(params), upcast_tree(gradients))
    actual, state = run_eagerly(tx, params, gradients)
    assert_close(state.master, expected, atol=2e-5)
    assert_close(actual, expected, rtol=2**-8)


@each_16_bit_dtype
@pytest.mark.parametrize("gradient_dtype", [None, jnp.float32])
@given(start=st.floats(-100, 100), exponent=st.integers(-9, 1), seed=st.integers(0, 99))
def test_the_rounding_residual_accumulates_at_any_size_of_step(
    dtype, gradient_dtype, start, exponent, seed
):
    start, rate = np.asarray(start, dtype), 10.0**exponent
    gradients = np.random.default_rng(seed).normal(0.5, 1, 50).astype(gradient_dtype or dtype)
    weight, state = run_jitted(gt.sgd(rate), start, gradients)
    expected = float(start) - rate * gradients.astype(float).sum()
    # Each step rounds in float32. Only one near the weight's own size rounds in the update too.
    steps = rate * gradients.astype(float)
    path = abs(float(start) - steps.cumsum())
    large = abs(steps)[4 * abs(steps) > path].sum()
    tolerance = 2.0**-24 * (path + abs(steps)).sum() + float(jnp.finfo(gradients.dtype).eps) * large
    assert float(state.master) == pytest.approx(expected, abs=tolerance)
    tolerance += float(jnp.spacing(abs(weight)))
    assert float(weight) == pytest.approx(expected, abs=tolerance + 2.0**-24)


def test_weight_decay_alone_shrinks_a_bfloat16_weight():
    weight, _ = run_jitted(gt.adamw(1e-2, weight_decay=0.1), jnp.bfloat16(1), np.zeros(100))
    assert float(weight) == pytest.approx(0.999**100, abs=2**-8)


@pytest.mark.parametrize(
    "tx, start, gradient, displacement",
    [
        (gt.sgd(1e-4, 0.9), 0, 2e-5, -1.98e-5),
        (gt.adamw(1e-5, weight_decay=0.1), 0.02, 0, -2.0e-5),
        (optax.chain(gt.trace(0.999), optax.scale(-1e-6)), 0, 300, -110.5),
    ],
)
def test_a_float16_gradient_moves_a_float32_weight_in_full(tx, start, gradient, displacement):
    weight, _ = run_scanned(tx, np.float32(start), np.full(1000, gradient, np.float16))
    assert float(weight) - start == pytest.approx(displacement, rel=0.03)


def test_without_params_a_float16_gradient_gets_a_float32_update():
    tx = gt.sgd(1e-4)
    assert_close(tx.update(np.float16(2e-5), tx.init(1.0))[0], -2e-9, rtol=0.01, atol=0)


@pytest.mark.parametrize("state_dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("scale", [0.5, 0.7])
def test_a_later_link_scales_the_steps_of_a_bfloat16_weight(scale, state_dtype):
    tx = optax.chain(gt.adam(1e-3, state_dtype=state_dtype), optax.scale(scale))
    ones = np.ones((50, 64), jnp.bfloat16)
    weights, _ = run_scanned(tx, ones[0], ones)
    assert np.float64(weights).mean() - 1 == pytest.approx(-0.05 * scale, abs=1.1 * 2**-8)


@each_16_bit_dtype
@given(exponent=st.integers(-12, 3), count=st.integers(0, 10**6))
def test_every_weight_equals_its_rounded_master(dtype, exponent, count):
    """This holds for each finite value, although the update is dithered."""
    weights = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        weights = weights[(abs(np.float32(weights)) > 1e-30) & (abs(np.float32(weights)) < 3e4)]
    grads = np.float32(weights) * np.random.default_rng(count).uniform(-1, 1, weights.size)
    tx = gt.sgd(2.0**exponent / 32)
    state = tx.init(weights)._replace(count=jnp.int32(count))
    update, state = tx.update(grads.astype(dtype), state, weights)
    assert_same(optax.apply_updates(weights, update), state.master.astype(dtype))


@each_16_bit_dtype
@pytest.mark.parametrize("gradient_dtype", [None, jnp.float32])
def test_steps_in_one_program_round_as_separate_ones_do(dtype, gradient_dtype):
    tx, ones = gt.sgd(0.75 * float(jnp.finfo(dtype).eps)), np.ones(12, gradient_dtype or dtype)
    weight, state = jax.jit(run_eagerly)(tx, dtype(1.5), ones)
    assert float(weight) == float(state.master) == 1.5 - 9 * float(jnp.finfo(dtype).eps)


def test_a_chain_that_ends_in_sgd_accumulates_the_rounding_residual():
    tx = optax.chain(optax.scale_by_lion(), gt.sgd(1e-3))
    assert run_scanned(tx, jnp.bfloat16(1), np.ones(100, jnp.bfloat16))[0] == jnp.bfloat16(0.9)


@pytest.mark.parametrize(
    "tx, dtype, size",
    [
        (gt.sgd(0.1), "float32", 0),
        (gt.sgd(0.1), "bfloat16", 4),
        (gt.sgd(0.1, 0.9), "float32", 4),
        (gt.sgd(0.1, 0.9, accumulator_dtype=jnp.bfloat16), "float32", 2),
        (gt.adagrad(0.1), "float32", 4),
        (gt.rmsprop(0.1), "float32", 4),
        (gt.rmsprop(0.1, centered=True, momentum=0.9), "float32", 12),
        (gt.rmsprop(0.1, momentum=0.9, accumulator_dtype="bfloat16"), "float32", 6),
        (gt.adam(0.1), "float32", 8),
        (gt.adam(0.1), "float16", 12),
        (gt.adam(0.1), "complex64", 12),
        (gt.adam(0.1, mu_dtype=jnp.bfloat16), "float32", 6),
        (gt.adam(0.1, mu_dtype=jnp.bfloat16), "bfloat16", 10),
        (gt.adam(0.1, state_dtype=jnp.bfloat16), "float32", 4),
        (gt.adam(0.1, state_dtype=jnp.bfloat16), "bfloat16", 4),
        (gt.sgd(0.1, state_dtype=jnp.bfloat16), "bfloat16", 0),
        (gt.scale_by_adam(), "bfloat16", 8),
    ],
)
def test_bytes_of_state_per_parameter(tx, dtype, size):
    state = jax.eval_shape(tx.init, jax.ShapeDtypeStruct((1000,), dtype))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) // 1000 == size


def test_bfloat16_state_keeps_its_dtype_and_is_accurate():
    params, gradients = sample_tree(0), sample_tree(1, 20)
    actual, state = run_jitted(gt.adam(0.05, mu_dtype=jnp.bfloat16), params, gradients)
    assert state.mu["w"].dtype == jnp.bfloat16
    assert_close(actual, numpy_reference.run_optimizer("adam", params, gradients, 0.05), atol=5e-3)


@pytest.mark.parametrize("beta", [0.9999999, 1 - 1e-12])
def test_decay_rates_near_one_are_not_rounded(beta):
    one = np.float32(1)
    for hyperparams in {"b1": beta}, {"b2": beta}:
        assert_close(compute_update_at_zero(gt.adam(1.0, **hyperparams), one), -1)
    assert_close(compute_update_at_zero(gt.rmsprop(1.0, beta, eps=0), one), -((1 - beta) ** -0.5))
    assert_close(
        jax.jit(lambda b2: compute_update_at_zero(gt.adam(1.0, b2=b2), one))(beta), -1, 1e-4
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_adam_takes_a_gradient_whose_square_overflows(dtype):
    g = np.asarray(1e20, dtype)
    assert_close(
        [compute_update_at_zero(gt.adam(1.0), g), jax.jit(compute_update_at_zero)(gt.adam(1.0), g)],
        [-1, -1],
    )


@pytest.mark.parametrize("eps", [1e-8, 0.0])
@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize("dtype, max_representable", [(np.float32, 1e19), (np.float64, 1e154)])
def test_overflow_is_never_a_silent_zero(name, eps, dtype, max_representable):
    g = np.geomspace(max_representable / 1e3, np.finfo(dtype).max / 2, 300).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        update = np.asarray(compute_update_at_zero(getattr(gt, name)(1.0, eps=eps), g))
    is_correct = np.isclose(update, -(10**0.5) if name == "rmsprop" else -1)
    assert is_correct[g <= max_representable].all() and (is_correct | ~np.isfinite(update)).all()


@pytest.mark.parametrize("name", ADAPTIVE)
def test_underflow_with_no_epsilon_still_gives_a_descent_step(name):
    g = np.geomspace(1e-35, 1e-10, 300).astype(np.float32)
    update = np.asarray(compute_update_at_zero(getattr(gt, name)(1.0, eps=0), g))
    assert ((update <= -0.999) & (update >= -3.2)).all()
    assert not compute_update_at_zero(getattr(gt, name)(1.0, eps=0), 0 * g).any()


def test_centered_rmsprop_is_finite_under_a_constant_gradient():
    gradients = np.tile(np.linspace(0.1, 9, 50), (2000, 1))
    assert np.isfinite(compute_updates(gt.rmsprop(1.0, centered=True), gradients)[0]).all()


@each_optimizer
@given(exponents=st.lists(st.integers(-36, 15), min_size=4, max_size=4))
def test_finite_gradients_of_any_ordinary_size_give_a_finite_run(make, exponents):
    scales = 10.0 ** np.array(exponents)
    gradients = jax.tree.map(lambda g: (g.T * scales).T.astype(np.float32), sample_tree(1, 4))
    result = run_eagerly(make(0.05), sample_tree(0), gradients)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))


@each_optimizer
@pytest.mark.parametrize("is_16_bit", [False, True], ids=["float32", "16-bit"])
def test_a_non_finite_gradient_is_never_hidden(make, is_16_bit):
    dtypes = {"w": jnp.bfloat16, "b": jnp.float16} if is_16_bit else dict.fromkeys("wb", np.float32)
    params = {key: x.astype(dtypes[key]) for key, x in sample_tree(0).items()}
    for non_finite_value in np.nan, np.inf, -np.inf:
        for key in params:
            grads = jax.tree.map(np.copy, params)
            grads[key].flat[1] = non_finite_value
            for tx in make(0.05), make(0.0):
                updates, _ = tx.update(grads, tx.init(params), params)
                assert not np.isfinite(float(np.asarray(updates[key]).flat[1]))


@pytest.mark.parametrize(
    "name, setting", [("adam", "b1"), ("sgd", "momentum"), ("rmsprop", "decay")]
)
@pytest.mark.parametrize("gradient_dtype", [jnp.float32, jnp.bfloat16])
def test_a_vmapped_decay_rate_scans_over_bfloat16_parameters(name, setting, gradient_dtype):
    def compute_final_weight(beta):
        tx = getattr(gt, name)(0.01, **{setting: beta})
        return run_scanned(tx, jnp.bfloat16(1), np.ones(10, gradient_dtype))[0]

    start, ones = {"x": np.ones(())}, {"x": np.ones(10)}
    expected = [
        numpy_reference.run_optimizer(name, start, ones, 0.01, **{setting: b}) for b in (0.5, 0.9)
    ]
    actual = jax.jit(jax.vmap(compute_final_weight))(np.array([0.5, 0.9]))
    assert_close(actual, np.array([run["x"] for run in expected]), rtol=2**-8)


def test_float32_stays_float32_when_x64_is_on():
    params, gradients = sample_tree(0), sample_tree(1, 20)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        tx = gt.adamw(gt.warmup_cosine(0.05, 0, 1, 0.05), nesterov=True, weight_decay=0.1)
        actual, state = run_jitted(tx, params, gradients)
    assert state.mu["w"].dtype == state.nu["w"].dtype == np.float32
    assert_close(
        actual, numpy_reference.run_optimizer("adam", params, gradients, 0.05, 0.1, nesterov=True)
    )


def test_a_weight_that_the_caller_overwrites_keeps_its_value():
    tx, weight = gt.sgd(2.0**-4), jnp.ones(2, jnp.bfloat16)
    update, state = tx.update(weight, tx.init(weight), weight)
    projected = optax.apply_updates(weight, update).at[0].set(0.5)
    update, state = tx.update(weight, state, projected)
    assert_same(optax.apply_updates(projected, update), np.array([7, 14]) / 16)


def test_small_steps_add_up_while_the_caller_changes_the_weight():
    tx, weight = gt.sgd(2.0**-12), jnp.bfloat16(1.5)
    state = tx.init(weight)
    for i in range(256):
        update, state = tx.update(jnp.bfloat16(1), state, weight)
        weight = optax.apply_updates(weight, update) + jnp.bfloat16((-1) ** i / 8)
    assert weight == 1.5 - 256 * 2.0**-12


def test_parameters_may_be_upcast_after_init_but_not_downcast():
    tx, float32_params, bfloat16_params = (
        gt.sgd(1e-9),
        {"w": jnp.float32(1)},
        {"w": jnp.bfloat16(1)},
    )
    assert_close(
        tx.update(float32_params, tx.init(bfloat16_params), float32_params)[0]["w"], -1e-9, atol=0
    )
    with pytest.raises(TypeError, match=r"\['w'\] is bfloat16.*init\(\) after casting"):
        tx.update(bfloat16_params, tx.init(float32_params), bfloat16_params)


@each_16_bit_dtype
def test_a_16_bit_run_is_differentiable_from_a_zero_weight(dtype):
    def compute_final_weight(rate, start):
        return run_scanned(gt.sgd(rate), start, np.ones(8, dtype))[0].astype(float)

    by_rate, by_start = jax.grad(compute_final_weight, (0, 1))(1e-3, jnp.zeros((), dtype))
    assert (by_rate, by_start) == (-8, 1)


def test_a_donated_16_bit_step_needs_no_temporary_array():
    def run_step(weights, state, g):
        update, state = tx.update(g, state, weights)
        return optax.apply_updates(weights, update), state

    tx, weights = gt.adam(1e-3), jnp.ones(2**16, jnp.bfloat16)
    compiled = jax.jit(run_step, donate_argnums=(0, 1)).lower(weights, tx.init(weights), weights)
    assert compiled.compile().memory_analysis().temp_size_in_bytes < weights.nbytes


def test_the_master_copy_recovers_from_a_non_finite_update():
    tx, weight = gt.sgd(1e-3), jnp.bfloat16(1)
    state = tx.init(weight)
    for g in unstack_tree(np.array([np.inf, 1], jnp.bfloat16)):
        update, state = tx.update(g, state, weight)
    assert_same(update, 0)
    assert_close(state.master, 1 - 1e-3)


def test_injected_rates_are_rejected_in_bfloat16_and_exact_in_float32():
    weight = jnp.bfloat16(0)
    for transform in (lambda function: function), jax.jit:
        with pytest.raises(TypeError, match="b1 is bfloat16.*hyperparam_dtype=jnp.float32"):
            transform(optax.inject_hyperparams(gt.adam)(1.0, b2=0.9999).init)(weight)
    tx = optax.inject_hyperparams(gt.adam, hyperparam_dtype=jnp.float32)(1.0, b2=0.9999)
    step, state = tx.update(jnp.bfloat16(1), tx.init(weight), weight)
    assert step == -1
    assert_close(state.inner_state.nu, 1 - 0.9999, rtol=1e-3, atol=0)


@pytest.mark.parametrize("params", [sample_tree(0), np.ones(2, np.float32), np.float32(1)])
def test_a_state_averaged_over_replicas_continues(params):
    tx = gt.adam(0.1)
    _, state = tx.update(params, tx.init(params), params)
    averaged = jax.tree.map(lambda x: (x + x) / 2, state)
    assert_close(tx.update(params, averaged, params)[0], tx.update(params, state, params)[0])
