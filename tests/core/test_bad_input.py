"""Invalid input raises an error that names the cause. Leaves with no gradient are unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optimizer_catalog import (
    LINKS,
    OPTIMIZERS,
    apply_step,
    assert_close,
    assert_same,
    compute_updates,
    sample_tree,
)

import gradtransforms as gt

PARAMS, GRADS = sample_tree(0), sample_tree(1)
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


@each_optimizer
def test_a_gradient_of_another_shape_names_the_leaf_and_both_shapes(make):
    tx, params = make(0.1), {"layer": {"bias": np.ones(3)}}
    with pytest.raises(AssertionError, match=r"\['layer'\]\['bias'\].*\(3, 1\).*\(3,\)"):
        tx.update({"layer": {"bias": np.ones((3, 1))}}, tx.init(params), params)


@pytest.mark.parametrize("make", LINKS.values(), ids=LINKS)
def test_the_state_catches_a_wrong_shape_or_dtype_without_params(make):
    tx = make()
    with pytest.raises(AssertionError, match=r"\['x'\].*\(3, 1\).*\(3,\)"):
        tx.update({"x": np.ones((3, 1))}, tx.init({"x": np.ones(3)}))
    with pytest.raises(TypeError, match=r"\['x'\] is int32"):
        tx.update({"x": 1.0}, tx.init({"x": 100}))


@each_optimizer
def test_a_missing_leaf_is_named(make):
    tx = make(0.1)
    with pytest.raises(AssertionError, match=r"differ in structure at \['b'\]"):
        tx.update({"w": GRADS["w"]}, tx.init(PARAMS), PARAMS)


def test_apply_updates_rejects_to_broadcast_or_truncate():
    with pytest.raises(AssertionError, match=r"\['x'\].*\(3, 1\).*\(3,\)"):
        gt.apply_updates({"x": np.ones(3)}, {"x": np.ones((3, 1))})
    with pytest.raises(TypeError, match=r"\['x'\] is int32"):
        gt.apply_updates({"x": 100}, {"x": -0.5})
    with pytest.raises(TypeError, match=r"\['x'\].*complex"):
        gt.apply_updates({"x": 1.0}, {"x": 1j})


@each_optimizer
@pytest.mark.parametrize("convert", [list, np.array, jnp.array])
def test_several_rates_point_to_sweep(make, convert):
    with pytest.raises(ValueError, match="learning_rate.*sweep"):
        make(convert([0.1, 0.2, 0.3]))


def test_several_values_are_rejected_on_every_code_path():
    rates = np.array([0.1, 0.2, 0.3])
    stacked = jax.tree.map(lambda *values: np.array(values), *map(gt.sgd, rates))
    for build in [
        lambda: jax.jit(gt.adam)(rates),
        lambda: gt.adam(0.1, b1=rates),
        lambda: gt.warmup_cosine(rates, 1, 2),
        lambda: compute_updates(gt.sgd(lambda count: rates), np.ones((1, 3))),
        lambda: compute_updates(stacked, np.ones((1, 3))),
    ]:
        with pytest.raises(ValueError, match="a scalar.*sweep"):
            build()
    updates, _ = jax.vmap(compute_updates, (0, None))(stacked, np.ones(1))
    assert_close(updates[:, 0], -rates)


@each_optimizer
@pytest.mark.parametrize("rate", [None, np.nan, np.inf, "0.1", 1j, True])
def test_an_invalid_rate_is_rejected(make, rate):
    with pytest.raises((TypeError, ValueError), match="learning_rate must be.*finite"):
        make(rate)


@pytest.mark.parametrize(
    "make, hyperparams, message",
    [
        (gt.adam, {"b2": 1}, r"b2 must be in \[0, 1\)"),
        (gt.adam, {"b1": 1.5}, r"b1 must be in \[0, 1\)"),
        (gt.adam, {"b1": (0.9, 0.999)}, "b1 must be a scalar"),
        (gt.adam, {"eps": -1}, r"eps must be in \[0, inf\)"),
        (gt.adam, {"eps_root": np.nan}, r"eps_root must be in \[0, inf\)"),
        (gt.adam, {"nesterov": "yes"}, "nesterov must be True or False"),
        (gt.adam, {"mu_dtype": jnp.int8}, "`mu` must be a floating-point dtype"),
        (gt.adamw, {"weight_decay": -0.1}, r"weight_decay must be in \[0, inf\)"),
        (gt.adamw, {"mask": {"w": np.ones(3, bool)}}, "mask holds"),
        (gt.sgd, {"nesterov": True}, r"nesterov=True needs momentum in \[0, 1\)"),
        (gt.sgd, {"momentum": -0.1}, r"momentum must be in \[0, 1\)"),
        (gt.rmsprop, {"nesterov": True}, "nesterov=True needs momentum"),
        (gt.rmsprop, {"decay": 1.0}, r"decay must be in \[0, 1\)"),
        (gt.rmsprop, {"initial_scale": -1}, "initial_scale must be in"),
        (gt.adagrad, {"initial_accumulator_value": -1}, "initial_accumulator_value must be in"),
        (gt.lion, {"b2": 1}, r"b2 must be in \[0, 1\)"),
        (gt.warmup_cosine, {"warmup_steps": 5, "total_steps": 4}, "warmup_steps must be in"),
        (
            gt.warmup_stable_decay,
            {"warmup_steps": 1, "total_steps": 4, "decay_steps": 5},
            "decay_steps must be in",
        ),
        (gt.warmup_cosine, {"warmup_steps": 0, "total_steps": -1}, "total_steps must be in"),
    ],
)
def test_an_invalid_hyperparameter_is_named_with_its_range(make, hyperparams, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(0.1, **hyperparams)


@pytest.mark.parametrize(
    "build, valid_value, invalid_value",
    [
        (lambda x: gt.adam(0.1, b1=x), 0.9, 1.5),
        (lambda x: gt.adam(0.1, eps=x), 0.0, -1.0),
        (lambda x: gt.sgd(0.1, momentum=x), 0.9, -0.5),
        (lambda x: gt.lion(0.1, b1=x, weight_decay=None), 0.9, 1.5),
        (lambda x: gt.sgd(gt.warmup_cosine(0.1, 2, x)), 5.0, 1.0),
        (lambda x: gt.sgd(gt.warmup_cosine(0.1, 0, x)), 5.0, -1.0),
    ],
)
def test_an_invalid_traced_hyperparameter_gives_nan_in_its_own_trial(
    build, valid_value, invalid_value
):
    run = jax.jit(jax.vmap(lambda x: compute_updates(build(x), np.ones(2))[0][-1]))
    valid_update, invalid_update = run(np.array([valid_value, invalid_value]))
    assert valid_update < 0 and np.isnan(invalid_update)


def test_a_schedules_peak_can_be_vmapped():
    def compute_third_update(peak):
        return compute_updates(gt.sgd(gt.warmup_cosine(peak, 4, 10)), np.ones(3))[0][2]

    assert_close(jax.vmap(compute_third_update)(np.array([0.1, 0.2])), np.array([-0.05, -0.1]))


@each_optimizer
def test_an_integer_parameter_rejects_a_gradient(make):
    tx, params = make(1.0), {"steps": np.int32(100)}
    with pytest.raises(TypeError, match=r"\['steps'\] is int32"):
        tx.update({"steps": 1.0}, tx.init(params), params)


def test_a_real_parameter_rejects_a_complex_gradient():
    tx, params = gt.adam(0.1), {"x": 1.0}
    for provided in params, None:
        with pytest.raises(TypeError, match=r"\['x'\] the gradient is complex"):
            tx.update({"x": 1j}, tx.init(params), provided)


@each_optimizer
def test_float0_and_none_gradients_leave_a_leaf_and_its_state_unchanged(make):
    tx = make(0.1, weight_decay=0.5)
    params = {**PARAMS, "flag": np.array(True), "steps": np.int32(2**24 + 1)}
    absent = dict.fromkeys(["flag", "steps"], np.zeros((), jax.dtypes.float0))
    updated_params, state = apply_step(tx, params, tx.init(params), GRADS | absent)
    after, later = apply_step(tx, updated_params, state, GRADS | absent | {"w": None})
    assert after["steps"] == 2**24 + 1 and after["flag"].dtype == bool and after["flag"]
    assert_same(after["w"], updated_params["w"])
    assert (after["b"] != updated_params["b"]).all()
    for name in tx.rule_transformation.rule.slots:
        assert_same(getattr(later, name)["w"], getattr(state, name)["w"])


@pytest.mark.parametrize("last", [optax.scale(-0.1), gt.sgd(0.1)], ids=["optax", "ours"])
def test_absent_gradients_pass_along_a_jitted_chain(last):
    tx, params = optax.chain(gt.scale_by_adam(), last), {"x": 1.0, "frozen": 2.0, "steps": 7}

    @jax.jit
    def run_step(params):
        grads = jax.grad(lambda p: p["x"] * p["steps"], allow_int=True)(params) | {"frozen": None}
        return apply_step(tx, params, tx.init(params), grads)[0]

    assert_close(run_step(params), {"x": 0.9, "frozen": 2, "steps": 7})


def test_none_freezes_a_subtree_that_a_mask_descends_into():
    params = {"body": PARAMS, "head": 1.0}
    tx = gt.sgd(0.1, 0.9, weight_decay=1.0, mask=jax.tree.map(lambda _: True, params))
    after, _ = apply_step(tx, params, tx.init(params), {"body": None, "head": 1.0})
    assert_close(after, {"body": PARAMS, "head": 0.8})


def test_weight_decay_requires_the_parameters():
    tx = gt.adamw(0.1)
    with pytest.raises(ValueError, match="weight_decay needs the parameters"):
        tx.update(GRADS, tx.init(PARAMS))
    with pytest.raises(AssertionError, match=r"\['b'\], but the parameter has no array"):
        tx.update(GRADS, tx.init(PARAMS), PARAMS | {"b": None})


def test_a_mask_of_another_structure_is_rejected():
    tx = gt.adamw(0.1, mask={"w": True})
    with pytest.raises(ValueError, match="mask does not match the parameters"):
        tx.update(GRADS, tx.init(PARAMS), PARAMS)


def test_another_optimizers_state_is_rejected():
    for state in gt.adagrad(0.1).init(PARAMS), optax.adam(0.1).init(PARAMS), PARAMS:
        with pytest.raises(TypeError, match=r"its own init\(\)"):
            gt.adam(0.1).update(GRADS, state)


def test_optimizers_that_differ_are_unequal():
    different = [
        gt.adam(0.1),
        gt.adam(0.2),
        gt.adam(0.1, nesterov=True),
        gt.adam(0.1, mu_dtype=jnp.bfloat16),
        gt.adam(gt.warmup_cosine(0.1, 1, 2)),
        gt.adam(optax.constant_schedule(0.1)),
        gt.adam(optax.constant_schedule(0.2)),
        gt.adamw(0.1),
        gt.adamw(0.1, mask={"w": True}),
        gt.adamw(0.1, mask={"w": False}),
        gt.scale_by_adam(),
    ]
    assert len(set(different)) == len(different)
    assert gt.adam(gt.warmup_cosine(0.1, 1, 2)) in set(different)


@pytest.mark.parametrize("slots", ["mu", ("count",), ("master",), ("mu", "mu")])
def test_a_rule_with_unusable_slot_names_is_rejected(slots):
    rule = type("Mine", (gt.Rule,), {"slots": slots})
    with pytest.raises(ValueError, match="Mine.slots must be a tuple of distinct names"):
        gt.link(rule())


@pytest.mark.parametrize(
    "update",
    [
        lambda self, g, t, m: g,
        lambda self, g, t, m: (g, m),
        lambda self, g, t, m: (g, ()),
        lambda self, g, t, m: (g.sum(), (m,)),
    ],
)
def test_a_rule_with_an_invalid_update_result_is_named(update):
    tx = gt.link(type("Mine", (gt.Rule,), {"slots": ("mu",), "update": update})())
    with pytest.raises(ValueError, match=r"Mine.update must return \(direction, state\)"):
        tx.update(np.ones(2), tx.init(np.ones(2)))


def test_a_rule_with_an_invalid_init_result_is_named():
    tx = gt.link(type("Mine", (gt.Rule,), {"slots": ("mu",), "init": lambda self, x: x})())
    with pytest.raises(ValueError, match="Mine.init must return a tuple"):
        tx.init(np.ones((1, 2)))
