"""The manual's example rules against their references, and each part of the `Rule` interface."""

import functools
from typing import Literal, Optional

import jax
import jax.numpy as jnp
import numpy as np
import numpy_reference
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from optimizer_catalog import (
    EXAMPLES,
    MANUAL,
    apply_step,
    assert_close,
    run_descent,
    run_eagerly,
    sample_tree,
    unstack_tree,
)

import gradtransforms as gt

PARAMS, GRADIENTS = sample_tree(0, rows=4), sample_tree(1, 8, rows=4)
FIRST = unstack_tree(GRADIENTS)[0]
DECAY = {"weight_decay": 0.1, "mask": {"w": True, "b": False}}


def compute_quadratic_loss(params):
    return sum(jnp.sum((x - 3) ** 2) for x in jax.tree.leaves(params))


def run_quadratic_descent(tx, steps=30):
    """Return the parameters and the state after `steps` steps on the quadratic loss."""
    run = jax.jit(lambda: run_descent.__wrapped__(tx, compute_quadratic_loss, PARAMS, steps))
    return jax.tree.map(lambda x: x[-1], run())


def decay_rate(count):
    return 0.3 / (1 + 0.1 * count)


@pytest.mark.parametrize(
    "tx, optax_tx",
    [
        (MANUAL.lamb(decay_rate, **DECAY), optax.lamb(decay_rate, **DECAY)),
        (MANUAL.adafactor(0.05, min_size=2), optax.adafactor(0.05, min_dim_size_to_factor=2)),
        (
            MANUAL.prodigy(d0=1e-4, **DECAY),
            optax.contrib.prodigy(
                estim_lr0=1e-4, weight_decay=0.1, weight_decay_mask=DECAY["mask"]
            ),
        ),
        (
            MANUAL.schedule_free_adamw(0.1, weight_decay=0.1),
            optax.contrib.schedule_free_adamw(0.1, weight_decay=0.1),
        ),
    ],
    ids=["lamb", "adafactor", "prodigy", "schedule_free"],
)
def test_an_example_follows_optax(tx, optax_tx):
    (actual, state), (expected, optax_state) = (
        run_quadratic_descent(tx),
        run_quadratic_descent(optax_tx),
    )
    assert compute_quadratic_loss(expected) < compute_quadratic_loss(PARAMS) / 1.5
    assert_close(actual, expected, atol=2e-3)
    if isinstance(optax_state, optax.contrib.ScheduleFreeState):
        expected = optax.contrib.schedule_free_eval_params(optax_state, expected)
    assert_close(gt.weights_to_evaluate(state, actual), expected, atol=2e-3)


def test_cautious_adamw_follows_its_formula():
    actual, _ = run_eagerly(MANUAL.cautious_adamw(0.05, weight_decay=0.1), PARAMS, GRADIENTS)
    for key, theta in PARAMS.items():
        theta, state = np.float64(theta), {"m": 0, "s": 0}
        for t, g in enumerate(np.float64(GRADIENTS[key]), 1):
            adam = numpy_reference.compute_adam_direction(g, t, state)
            agrees = adam * g > 0
            theta = theta - 0.05 * (adam * agrees / max(agrees.mean(), 1e-3) + 0.1 * theta)
        assert_close(actual[key], theta)


def test_schedule_free_adamw_follows_its_three_sequences_under_a_warm_up():
    tx = MANUAL.schedule_free_adamw(lambda count: 0.05 * count)
    params, state = run_eagerly(tx, PARAMS, GRADIENTS)
    for key, start in PARAMS.items():
        x, z, moments, total = np.float64(start), np.float64(start), {"m": 0, "s": 0}, 0
        for t, g in enumerate(np.float64(GRADIENTS[key]), 1):
            rate = 0.05 * (t - 1)
            z = z - rate * numpy_reference.compute_adam_direction(g, t, moments, b1=0)
            total += rate**2
            x = x + (z - x) * (rate**2 / total if total else 0)
        assert_close(params[key], 0.9 * x + 0.1 * z)
        assert_close(gt.weights_to_evaluate(state, params)[key], x)


@pytest.mark.parametrize("make", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_takes_sparse_and_frozen_leaves_and_hides_no_infinity(make):
    tx = make(0.05)
    state, rows = tx.init(PARAMS), gt.SparseRows([2, 0], FIRST["w"][:2])
    sparse = tx.update({"w": rows, "b": None}, state, PARAMS)
    assert_close(sparse, tx.update({"w": rows.to_dense(4), "b": None}, state, PARAMS))
    assert sparse[0]["b"].tolist() == [0, 0]
    update, _ = tx.update(FIRST | {"b": np.float32([np.inf, 1])}, state, PARAMS)
    assert not np.isfinite(update["b"][0])


WRAPPERS = {
    "chain": lambda make: optax.chain(optax.clip(9.0), make(0.1)),
    "inject": lambda make: optax.inject_hyperparams(lambda rate: make(rate))(0.1),
    "partition": lambda make: optax.apply_if_finite(
        optax.partition({"w": make(0.1), "b": optax.sgd(0.1)}, {"w": "w", "b": "b"}), 1
    ),
}


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("make", [MANUAL.schedule_free_adamw, optax.contrib.schedule_free_adamw])
def test_the_weights_to_evaluate_are_found_in_any_wrapper(make, wrap):
    # Under a gradient of 1, z falls by 0.1 at each step, and x is the mean of its three values.
    ones = jax.tree.map(lambda x: np.ones((3, *x.shape), x.dtype), PARAMS)
    params, state = run_eagerly(WRAPPERS[wrap](make), PARAMS, ones, step=apply_step)
    expected = {"w": PARAMS["w"] - 0.2, "b": PARAMS["b"] - (0.3 if wrap == "partition" else 0.2)}
    assert_close(jax.jit(gt.weights_to_evaluate)(state, params), expected, atol=1e-5)


def test_the_weights_to_evaluate_are_found_in_an_nnx_optimizer():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, MANUAL.schedule_free_adamw(0.1), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    nnx.update(model, gt.weights_to_evaluate(optimizer.opt_state, nnx.state(model, nnx.Param)))
    assert_close(model.bias[...], -0.2)


def test_other_optimizers_evaluate_the_parameters_themselves():
    tx = optax.chain(optax.scale_by_adam(), gt.sgd(0.1, 0.9))
    assert gt.weights_to_evaluate(tx.init(PARAMS), PARAMS) is PARAMS


def test_state_that_has_another_structure_defines_no_eval_weights():
    state = optax.flatten(optax.contrib.schedule_free_sgd()).init(PARAMS)
    with pytest.raises(ValueError, match="weights to evaluate cannot be found"):
        gt.weights_to_evaluate(state, PARAMS)


def define_rule(**parts):
    return type("Mine", (gt.Rule,), {"update": lambda self, g, t: (g, ()), **parts})


@pytest.mark.parametrize(
    "annotation",
    [int, int | None, "int | None", Optional[int], Literal[2, 3], int | str],  # noqa: UP045
    ids=str,
)
@pytest.mark.parametrize("k", [3, np.int64(3)])
def test_an_integer_field_stays_a_python_integer(annotation, k):
    def update(self, g, t):
        assert type(self.k) is int
        return jax.lax.top_k(g, self.k)[0][-1] + 0 * g, ()

    tx = gt.link(define_rule(__annotations__={"k": annotation}, update=update)(k))
    assert tx.update(np.arange(5.0), tx.init(np.zeros(5)))[0][0] == 2


def test_an_integer_field_rejects_a_tracer_and_an_optional_float_takes_one():
    integer_rule, float_rule = (
        define_rule(__annotations__={"k": kind}) for kind in (int | None, float | None)
    )
    with pytest.raises(TypeError, match="k is static"):
        jax.jit(lambda k: gt.link(integer_rule(k)))(3)
    assert jax.jit(lambda k: gt.link(float_rule(k)))(0.5).rule_transformation.rule.k == 0.5


@pytest.mark.parametrize(
    "build, message",
    [
        (
            lambda: gt.link(define_rule(slots=("mu",))(), dtypes={"m": jnp.bfloat16}),
            r"'m'.*\('mu',\)",
        ),
        (lambda: gt.link(define_rule(update=lambda self, g, t, *, rate: 0)()), "a link has none"),
        (lambda: gt.link(define_rule(clock=lambda self, t: t)()), "Mine.clock.*update_all"),
        (
            lambda: gt.link(define_rule(for_leaf=lambda self, *_: self)()),
            "Mine.for_leaf.*for_leaves",
        ),
        (
            lambda: gt.link(define_rule(update=lambda self, g, t, param=None: 0)()),
            r"`param` only.*`\*`",
        ),
        (
            lambda: gt.link(
                define_rule(update_all=lambda self, leaves, t: leaves[0].update(sise=1))()
            ),
            "no keyword-only argument 'sise'",
        ),
        (
            lambda: gt.optimizer(
                MANUAL.AdamaxForVectors(MANUAL.prodigy().rule_transformation.rule), 1.0
            ),
            "Prodigy.update_all would never be called",
        ),
        (lambda: gt.link(define_rule(scalars={"count": 0})()), "distinct names"),
        (
            lambda: gt.link(define_rule(update=lambda self, g, t, *, param: 0)()),
            "needs the parameters",
        ),
        (
            lambda: gt.link(define_rule(update_all=lambda self, leaves, t: leaves)()),
            "update_all must",
        ),
        (lambda: gt.link(define_rule(for_leaves=lambda self, params: "adam")()), "for_leaves must"),
        (
            lambda: gt.link(
                define_rule(slots=("s",), elementwise=True, init=lambda _, x: (x.sum(),))()
            ),
            "elementwise, so its slots",
        ),
    ],
)
def test_a_mistake_in_a_rule_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx = build()
        tx.update(np.ones(2), tx.init(np.ones(2)))


def test_each_leaf_follows_its_own_rule_with_or_without_params():
    tx = gt.optimizer(MANUAL.AdamaxForVectors(MANUAL.adamax(1.0).rule_transformation.rule), 0.05)
    params, state = run_eagerly(tx, PARAMS, GRADIENTS)
    assert_close(params["w"], PARAMS["w"] - 0.05 * np.sign(GRADIENTS["w"]).sum(0))
    assert_close(params["b"], run_eagerly(optax.adamax(0.05), PARAMS, GRADIENTS)[0]["b"], 1e-4)
    assert_close(tx.update(FIRST, state), tx.update(FIRST, state, params))


def test_state_of_another_shape_does_not_determine_the_size_of_a_table():
    factored = define_rule(
        slots=("columns",),
        init=lambda self, zeros: (zeros.sum(0, keepdims=True),),
        update=lambda self, g, t, columns: (g, (columns,)),
    )
    tx = gt.link(factored())
    with pytest.raises(ValueError, match="Pass params"):
        tx.update(gt.SparseRows([3], [[1.0, 2.0]]), tx.init(PARAMS["w"]))


def test_factored_state_takes_no_axis_names_from_flax():
    boxed, grads = (x | {"w": linen.Partitioned(x["w"], ("x", None))} for x in (PARAMS, FIRST))
    tx = EXAMPLES["adafactor"](0.05)
    params, state = apply_step(tx, boxed, tx.init(boxed), grads)
    assert linen.get_partition_spec(state).v_col["w"] == PartitionSpec()
    assert linen.get_partition_spec(gt.adam(0.1).init(boxed)).nu["w"] == PartitionSpec("x", None)
    assert_close(linen.unbox(params), apply_step(tx, PARAMS, tx.init(PARAMS), FIRST)[0])


def test_a_rule_that_mixes_entries_is_not_gathered():
    mesh, tx = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,)), MANUAL.lamb(0.1)
    params = jax.device_put(PARAMS, NamedSharding(mesh, PartitionSpec("x")))
    compiled = jax.jit(functools.partial(apply_step, tx)).lower(params, tx.init(params), params)
    program = compiled.compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program
