"""`convert_state` in chains, from checkpoints, and on states that it must reject."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from optimizer_catalog import (
    MANUAL,
    assert_close,
    assert_same,
    run_eagerly,
    sample_tree,
    unstack_tree,
)

import gradtransforms as gt

PARAMS, GRADIENTS = sample_tree(0), sample_tree(1, 3)
NEXT = sample_tree(2)
MASK = {"w": True, "b": False}


def decay_rate(count):
    return 0.1 / (1 + count)


def assert_continues(source_tx, target_tx, serialize=lambda state: state, rtol=1e-4):
    params, source_state = run_eagerly(source_tx, PARAMS, GRADIENTS)
    update, _ = target_tx.update(
        NEXT, gt.convert_state(serialize(source_state), target_tx, params), params
    )
    assert_close(update, source_tx.update(NEXT, source_state, params)[0], rtol)


@pytest.mark.parametrize(
    "build",
    [
        lambda m: optax.chain(optax.clip(1.0), m.adamw(decay_rate, mask=MASK), optax.ema(0.5)),
        lambda m: m.adamw(0.1, weight_decay=decay_rate, mask=MASK),
        lambda m: optax.MultiSteps(m.lion(decay_rate), 2),
        lambda m: optax.inject_hyperparams(m.adam)(decay_rate),
        lambda m: optax.partition(
            {"x": m.sgd(0.1, 0.9), "y": m.sgd(0.2), "unused": m.adam(0.1)}, {"w": "x", "b": "y"}
        ),
    ],
)
def test_the_wrappers_around_an_optimizer_keep_their_state(build):
    assert_continues(build(optax), build(gt))


def test_a_users_rule_continues_from_fields_of_the_same_names():
    assert_continues(optax.lamb(0.1), MANUAL.lamb(0.1))


def test_a_state_changes_its_dtypes():
    assert_continues(optax.adam(0.1, mu_dtype=jnp.bfloat16), gt.adam(0.1), rtol=0.02)
    assert_continues(gt.adam(0.1), gt.adam(0.1, state_dtype=jnp.bfloat16), rtol=0.02)
    tx, bfloat16_params = gt.adam(0.1), jax.tree.map(jnp.bfloat16, PARAMS)
    assert_close(
        gt.convert_state(tx.init(PARAMS), tx, bfloat16_params).master, bfloat16_params, rtol=0
    )


def test_a_checkpoint_needs_no_target(tmp_path):
    def save_and_restore(state):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", state)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "run")

    hyperparams = {"learning_rate": decay_rate, "centered": True, "momentum": 0.9}
    target_tx = gt.rmsprop(eps=0, eps_root=1e-8, **hyperparams)
    assert_continues(optax.rmsprop(**hyperparams), target_tx, save_and_restore)


def test_the_leaves_of_a_first_release_chain_continue():
    """There the link had no count, and the optimizer ended in an unused byte."""
    link = gt.trace(0.5, accumulator_dtype=jnp.bfloat16)
    tx = optax.chain(optax.scale_by_schedule(decay_rate), link, gt.sgd(1.0))
    leaves = [np.int32(4), np.asarray(3, jnp.bfloat16), np.int32(4), np.int8(0)]
    state = jax.jit(lambda leaves: gt.convert_state(leaves, tx, 0.0))(leaves)
    assert_close(tx.update(jnp.float32(50), state)[0], -(0.5 * 3 + 50 * 0.1 / 5))
    for invalid_leaves, message in (leaves[:-1], "too few"), (leaves * 2, "too many"):
        with pytest.raises(ValueError, match=message):
            gt.convert_state(invalid_leaves, tx, 0.0)


def test_the_result_is_sharded_like_the_parameters():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    sharding = NamedSharding(mesh, PartitionSpec("x"))
    _, source_state = run_eagerly(optax.adam(0.1), PARAMS, GRADIENTS)
    state = gt.convert_state(source_state, gt.adam(0.1), jax.device_put(PARAMS, sharding))
    assert state.nu["w"].sharding.is_equivalent_to(sharding, 2)
    assert_same(state.nu, source_state[0].nu)


def stop_after_three_steps(count):
    return 0.1 * (count < 3)


@pytest.mark.parametrize(
    "source_tx, target_tx, message",
    [
        (optax.adabelief(0.1), gt.adam(0.1), "Adam cannot continue from a ScaleByBeliefState"),
        (optax.adam(0.1), gt.rmsprop(0.1, centered=True), "from a ScaleByAdamState"),
        (gt.adam(0.1), gt.rmsprop(0.1, centered=True), "another optimizer's"),
        (optax.rmsprop(0.1, bias_correction=True), gt.adam(0.1), r"needs \['mu', 'nu'\]"),
        (optax.sgd(0.1), gt.sgd(0.1, 0.9), r"needs \['trace'\]"),
        (optax.sgd(0.1, 0.9), gt.sgd(0.1), "TraceState"),
        (optax.rmsprop(0.1, momentum=0.9), gt.rmsprop(0.1), r"holds \['nu', 'trace'\]"),
        (optax.sgd(0.1), gt.sgd(decay_rate), "no `count`"),
        (
            optax.rmsprop(stop_after_three_steps, momentum=0.9),
            gt.rmsprop(stop_after_three_steps, momentum=0.9),
            "rate of 0",
        ),
        (optax.chain(optax.sgd(0.1), optax.ema(0.5)), optax.chain(gt.sgd(0.1)), "arrays under"),
        (optax.chain(optax.sgd(0.1)), optax.chain(gt.sgd(0.1), optax.ema(0.5)), "1/count.*missing"),
    ],
)
def test_what_cannot_be_converted_is_named(source_tx, target_tx, message):
    _, source_state = run_eagerly(source_tx, PARAMS, GRADIENTS)
    with pytest.raises(ValueError, match=message):
        gt.convert_state(source_state, target_tx, PARAMS)


@pytest.mark.parametrize(
    "params, message",
    [
        (PARAMS | {"b": np.ones(3)}, r"[mn]u/b: its shape is \(2,\), and must be \(3,\)"),
        (PARAMS | {"c": np.ones(3)}, "[mn]u/c: it was not saved"),
        ({"w": PARAMS["w"]}, "[mn]u/b: no such parameter"),
    ],
)
def test_state_for_other_parameters_is_rejected(params, message):
    with pytest.raises(ValueError, match=message):
        gt.convert_state(optax.adam(0.1).init(PARAMS), gt.adam(0.1), params)


def test_the_error_of_update_names_convert_state():
    with pytest.raises(TypeError, match="convert_state"):
        gt.adam(0.1).update(unstack_tree(GRADIENTS)[0], optax.adam(0.1).init(PARAMS))
