"""Entire runs against float64 NumPy: eager, jitted, scanned and from a stored state."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpy_reference
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optimizer_catalog import (
    apply_step,
    assert_close,
    assert_same,
    compute_updates,
    run_eagerly,
    run_scanned,
    sample_tree,
)

import gradtransforms as gt

PARAMS, GRADIENTS = sample_tree(0), sample_tree(1, 20)
# The name, the static flags, the traceable scalars, and the equivalent in optax.
CASES = {
    "sgd": ("sgd", {}, {}, optax.sgd),
    "momentum": ("sgd", {}, {"momentum": 0.8}, optax.sgd),
    "nesterov": ("sgd", {"nesterov": True}, {"momentum": 0.8}, optax.sgd),
    "adagrad": (
        "adagrad",
        {},
        {"initial_accumulator_value": 0.2, "eps": 0.0, "eps_root": 0.1},
        lambda eps, eps_root, **rest: optax.adagrad(eps=eps_root, **rest),
    ),
    "rmsprop": (
        "rmsprop",
        {},
        {"decay": 0.7, "eps": 0.1},
        lambda **hyperparams: optax.rmsprop(eps_in_sqrt=False, **hyperparams),
    ),
    # The key is spelled as in states_0_1_0.npz.
    "centred": (
        "rmsprop",
        {"centered": True, "nesterov": True},
        {"decay": 0.7, "eps": 0.0, "eps_root": 0.1, "initial_scale": 0.3, "momentum": 0.6},
        lambda eps, eps_root, **rest: optax.rmsprop(eps=eps_root, **rest),
    ),
    "adam": ("adam", {}, {"b1": 0.8, "b2": 0.95, "eps": 0.1, "eps_root": 0.01}, optax.adam),
    "uncorrected": ("adam", {"bias_correction": False}, {"eps": 0.1, "weight_decay": 0.1}, None),
    "nadamw": ("adamw", {"nesterov": True}, {"b1": 0.8, "weight_decay": 0.1}, optax.adamw),
}
each_case = pytest.mark.parametrize(
    "name, flags, scalars, make_optax_tx", CASES.values(), ids=CASES
)
run_jitted = jax.jit(run_scanned)


@each_case
def test_eager_jitted_and_scanned_runs_match_numpy_and_optax(name, flags, scalars, make_optax_tx):
    hyperparams = {"learning_rate": 0.05, **flags, **scalars}
    tx = getattr(gt, name)(**hyperparams)
    expected = [numpy_reference.run_optimizer(name, PARAMS, GRADIENTS, **hyperparams)]
    if make_optax_tx is not None:
        expected.append(run_eagerly(make_optax_tx(**hyperparams), PARAMS, GRADIENTS)[0])
    for params, _ in [
        run_eagerly(tx, PARAMS, GRADIENTS),
        run_eagerly(tx, PARAMS, GRADIENTS, step=jax.jit(apply_step)),
        run_jitted(tx, PARAMS, GRADIENTS),
    ]:
        for other in expected:
            assert_close(params, other, atol=1e-5)


@each_case
def test_every_number_can_be_vmapped(name, flags, scalars, make_optax_tx):
    trials = {k: v * np.array([1, 0.5, 0]) for k, v in scalars.items()}
    trials["learning_rate"] = np.array([0.05, -0.01, 0.02])

    def compute_final_params(trial):
        return run_scanned(getattr(gt, name)(**flags, **trial), PARAMS, GRADIENTS)[0]

    finals = jax.jit(jax.vmap(compute_final_params))(trials)
    for i in range(2 if "centered" in flags else 3):  # decay=0 gives zero variance
        trial = {k: v[i] for k, v in trials.items()}
        expected = numpy_reference.run_optimizer(name, PARAMS, GRADIENTS, **flags, **trial)
        assert_close({k: v[i] for k, v in finals.items()}, expected, atol=1e-5)


@each_case
def test_float64_and_complex_runs_match_numpy_to_rounding(name, flags, scalars, make_optax_tx):
    def sample_mixed_tree(seed, *leading):
        real, both = (sample_tree(seed, *leading, dtype=d) for d in (np.float64, np.complex128))
        return {"w": real["w"], "b": both["b"]}

    params, gradients = sample_mixed_tree(0), sample_mixed_tree(1, 20)
    hyperparams = {"learning_rate": 0.05, **flags, **scalars}
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        actual, _ = run_jitted(getattr(gt, name)(**hyperparams), params, gradients)
    expected = numpy_reference.run_optimizer(name, params, gradients, **hyperparams)
    assert_close(actual, expected, rtol=1e-12, atol=1e-12)


@given(
    b1=st.floats(0, 0.99),
    b2=st.floats(0.5, 0.9999999),
    exponent=st.integers(-12, 12),
    seed=st.integers(0, 100),
)
def test_adam_matches_numpy_for_any_hyperparameters_and_scale(b1, b2, exponent, seed):
    gradients = jax.tree.map(lambda g: g * np.float32(10.0**exponent), sample_tree(seed, 20))
    expected = numpy_reference.run_optimizer("adam", PARAMS, gradients, 0.05, b1=b1, b2=b2)
    assert_close(run_jitted(gt.adam(0.05, b1, b2), PARAMS, gradients)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "name, link, hyperparams",
    [
        ("sgd", gt.trace(0.8, nesterov=True), {"momentum": 0.8, "nesterov": True}),
        ("adagrad", gt.scale_by_rss(), {}),
        ("rmsprop", gt.scale_by_rms(centered=True), {"centered": True}),
        ("adam", gt.scale_by_adam(), {}),
    ],
)
def test_a_link_and_a_rate_make_the_optimizer(name, link, hyperparams):
    expected = numpy_reference.run_optimizer(name, PARAMS, GRADIENTS, 0.05, **hyperparams)
    for last in optax.scale(-0.05), gt.sgd(0.05):
        assert_close(run_eagerly(optax.chain(link, last), PARAMS, GRADIENTS)[0], expected)


@pytest.mark.parametrize("name", ["sgd", "rmsprop"])
def test_a_schedule_starts_at_count_zero_and_multiplies_after_momentum(name):
    hyperparams = {"learning_rate": lambda count: 0.1 / (1 + count), "momentum": 0.8}
    actual, _ = run_eagerly(getattr(gt, name)(**hyperparams), PARAMS, GRADIENTS)
    assert_close(actual, numpy_reference.run_optimizer(name, PARAMS, GRADIENTS, **hyperparams))


@pytest.mark.parametrize("name", numpy_reference.RULES)
def test_weight_decay_is_decoupled_and_masked(name):
    decayed, plain = (
        numpy_reference.run_optimizer(name, PARAMS, GRADIENTS, 0.05, d) for d in (0.3, 0)
    )
    for mask in {"w": True, "b": False}, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree):
        tx = getattr(gt, name)(0.05, weight_decay=0.3, mask=mask)
        assert_close(run_eagerly(tx, PARAMS, GRADIENTS)[0], {"w": decayed["w"], "b": plain["b"]})


def test_weight_decay_follows_a_schedule():
    tx = gt.sgd(0.5, weight_decay=lambda count: 0.1 * count)
    assert_close(run_eagerly(tx, 1.0, np.zeros(3))[0], 1 * 0.95 * 0.9)


def test_lists_numpy_and_jax_arrays_give_the_same_run():
    gradients = [[1.0, -2.0], [0.5, 3.0]]
    results = []
    for kind in list, np.array, jnp.array:
        tx, params = gt.adam(kind([0.1])[0]), kind([1.0, 2.0])
        state = tx.init(params)
        for grads in gradients:
            params, state = apply_step(tx, params, state, kind(grads))
        results.append(np.array(params))
    assert_close(results[1:], results[:1] * 2, rtol=2e-7, atol=0)


def test_the_count_saturates_instead_of_wrapping():
    tx, largest = gt.adam(1.0), np.iinfo(np.int32).max
    state = optax.tree.set(tx.init(0.0), count=jnp.int32(largest), mu=1.0, nu=1.0)
    update, state = tx.update(1.0, state)
    assert_close([update, state.count], [-1, largest])


@given(
    warmup=st.integers(0, 10), span=st.integers(1, 10), peak=st.floats(0.1, 2), end=st.floats(0, 1)
)
def test_warmup_cosine_follows_its_formula(warmup, span, peak, end):
    count = np.arange(25)
    decayed_rate = (
        end + (peak - end) * np.cos(np.pi / 2 * np.clip((count - warmup) / span, 0, 1)) ** 2
    )
    expected = np.where(count < warmup, peak * count / max(warmup, 1), decayed_rate)
    assert_close(gt.warmup_cosine(peak, warmup, warmup + span, end)(count), expected)
    assert_close(evaluate_traced_schedule(peak, warmup, warmup + span, end, count), expected)


@jax.jit
def evaluate_traced_schedule(peak, warmup, total, end, count):
    return gt.warmup_cosine(peak, warmup, total, end)(count)


@given(
    phases=st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(1, 6)),
    peak=st.floats(0.1, 2),
    end=st.floats(0, 1),
)
def test_warmup_stable_decay_is_piecewise_linear(phases, peak, end):
    knots, count = np.cumsum([0, *phases]).tolist(), np.arange(25)
    expected = np.interp(count, knots, [0, peak, peak, end])
    arguments = peak, phases[0], knots[-1], phases[-1], end
    for make_schedule in gt.warmup_stable_decay, jax.jit(gt.warmup_stable_decay):
        assert_close(make_schedule(*arguments)(count), expected)
        assert_close((make_schedule(*arguments) / 2)(count), expected / 2)


def test_a_warmup_that_fills_the_run_ends_at_the_end_value():
    updates, _ = compute_updates(gt.sgd(gt.warmup_cosine(1.0, 2, 2, end=0.25)), np.ones(4))
    assert_same(updates, np.array([0, -0.5, -0.25, -0.25]))


@pytest.mark.parametrize("case", CASES)
def test_a_state_stored_by_the_first_release_continues(case):
    """The file holds each case after ten steps. Never rewrite it."""
    name, flags, scalars, _ = CASES[case]
    hyperparams = {"learning_rate": 0.05, **flags, **scalars}
    tx = getattr(gt, name)(**hyperparams)
    stored = np.load(Path(__file__).parent / "states_0_1_0.npz")

    def restore_tree(prefix, template):
        def read_array(path, leaf):
            array = stored[prefix + jax.tree_util.keystr(path)]
            assert (array.shape, array.dtype) == (leaf.shape, leaf.dtype)
            return array

        return jax.tree.map_with_path(read_array, template)

    start, gradients = restore_tree("start", PARAMS), restore_tree("gradients", GRADIENTS)
    params, state = restore_tree(case, (start, tx.init(start)))
    expected = numpy_reference.run_optimizer(name, start, gradients, **hyperparams)
    converted = [gt.convert_state(old, tx, params) for old in (state, jax.tree.leaves(state))]
    for old in state, *converted:
        final, _ = run_eagerly(tx, params, {k: g[10:] for k, g in gradients.items()}, old)
        assert_close(final, expected, atol=1e-5)


def test_a_stored_16_bit_state_continues_with_its_master():
    stored, tx = np.load(Path(__file__).parent / "states_0_1_0.npz"), gt.adam(1e-3)
    state = jax.tree.map_with_path(
        lambda path, _: stored["bfloat16" + jax.tree_util.keystr(path)], tx.init(jnp.bfloat16(1))
    )
    assert_same(gt.convert_state(jax.tree.leaves(state), tx, jnp.bfloat16(1)), state)
    params, state = run_eagerly(tx, jnp.bfloat16(1), np.ones(99, jnp.bfloat16), state)
    assert float(state.master) == pytest.approx(0.9, abs=1e-5)
    assert params == jnp.bfloat16(0.9)


def test_stored_bfloat16_state_continues():
    """The file holds this chain after ten gradients of 1. Never rewrite it."""
    stored = np.load(Path(__file__).parent / "states_0_2_0.npz")
    tx = optax.chain(
        gt.trace(0.5, state_dtype=jnp.bfloat16), gt.adam(0.01, state_dtype=jnp.bfloat16)
    )
    start = {"x": np.ones(64, jnp.bfloat16)}
    params, state = jax.tree.map_with_path(
        lambda path, leaf: stored[jax.tree_util.keystr(path)].view(leaf.dtype),
        (start, tx.init(start)),
    )
    params, _ = run_eagerly(tx, params, {"x": np.ones((10, 64), jnp.bfloat16)}, state)
    traces = {"x": 2 - 0.5 ** np.arange(20)}
    expected = numpy_reference.run_optimizer("adam", {"x": np.ones(())}, traces, 0.01)["x"]
    assert np.float64(params["x"]).mean() == pytest.approx(expected, abs=3e-3)
