"""Chain links around sparse leaves: each gives the dense result or an error that names them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gradtransforms as gt

PARAMS = {"table": np.float32([[1, 2], [3, 4], [5, 6], [7, 8]]), "bias": np.float32([1, -1])}
VALUES = np.float32([[1, -2], [3, 1], [2, 5], [7, 7], [9, 9]])
SPARSE = {"table": gt.SparseRows([3, 1, 3, -1, 4], VALUES), "bias": np.float32([2, 1])}
DENSE = {"table": np.float32([[0, 0], [3, 1], [0, 0], [3, 3]]), "bias": SPARSE["bias"]}
TABLE_ONLY, BIAS_ONLY = {"table": True, "bias": False}, {"table": False, "bias": True}
INNER = gt.adagrad(0.1)

SUPPORTED_LINKS = {
    "apply_if_finite": optax.apply_if_finite(INNER, 3),
    "centralize": optax.centralize(),
    "chain": optax.chain(gt.scale_by_rss(), gt.trace(0.5), gt.sgd(0.1)),
    "conditionally_mask": optax.conditionally_mask(INNER, lambda step: step == 0),
    "conditionally_transform": optax.conditionally_transform(INNER, lambda step: step == 0),
    "freeze": optax.freeze(TABLE_ONLY),
    "identity": optax.identity(),
    "inject_hyperparams": optax.inject_hyperparams(gt.adagrad)(0.1),
    "masked": optax.masked(optax.adam(0.1), BIAS_ONLY),
    "multi_transform": optax.multi_transform({0: INNER}, {"table": 0, "bias": 0}),
    "named_chain": optax.named_chain(("inner", INNER)),
    "partition": optax.partition({True: INNER, False: optax.adam(0.1)}, TABLE_ONLY),
    "schedule_free": optax.contrib.schedule_free(INNER, 0.1),
    "selective_transform": optax.selective_transform(INNER, freeze_mask=BIAS_ONLY),
    "set_to_zero": optax.set_to_zero(),
    "snapshot": optax.snapshot("bias", lambda updates: updates["bias"]),
    "split_real_and_imaginary": optax.contrib.split_real_and_imaginary(INNER),
    "with_extra_args_support": optax.with_extra_args_support(INNER),
    "zero_nans": optax.zero_nans(),
}
ARGUMENTS = {
    **dict.fromkeys(["inner", "base_optimizer", "optimizer", "adv_optimizer"], INNER),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps", "key"], 2),
    "step_size_fn": lambda count: 0.5,
    "measure": optax.tree.norm,
}
# These run the user's own function, need parameters of another type, or are old names.
NOT_LINKS = {"stateless", "stateless_with_tree_map", "lookahead", "inject_stateful_hyperparams"}
UNSUPPORTED_LINKS = {
    name: factory
    for module in (optax.contrib, optax)
    for name, factory in vars(module).items()
    if inspect.isfunction(factory)
    and "GradientTransformation" in str(inspect.signature(factory).return_annotation)
    and not (name.startswith("_") or name in SUPPORTED_LINKS or name in NOT_LINKS)
} | {"MultiSteps": lambda: optax.MultiSteps(INNER, 2).gradient_transformation()}


def run_two_steps(tx, grads):
    params, state = PARAMS, tx.init(PARAMS)
    for _ in range(2):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


def assert_matches_dense(*chains):
    for tx in chains:
        actual, expected = run_two_steps(tx, SPARSE), run_two_steps(tx, DENSE)
        for name in PARAMS:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5)


@pytest.mark.parametrize("name", SUPPORTED_LINKS)
def test_a_supported_link_gives_the_dense_result_first_or_last_in_a_chain(name):
    link = SUPPORTED_LINKS[name]
    assert_matches_dense(optax.chain(link, gt.sgd(0.1)), optax.chain(gt.scale_by_rss(), link))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", UNSUPPORTED_LINKS)
def test_every_other_optax_link_fails_and_names_the_cause(name):
    arguments = {
        key: ARGUMENTS.get(key, 0.5)
        for key, parameter in inspect.signature(UNSUPPORTED_LINKS[name]).parameters.items()
        if key in ("key", "learning_rate", "weight_decay")
        or (parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD)
    }
    tx, table, rows = UNSUPPORTED_LINKS[name](**arguments), PARAMS["table"], SPARSE["table"]

    def update(grads):
        extra = {"value": 1.0, "grad": grads, "value_fn": jnp.sum}
        accepted = extra.keys() & inspect.signature(tx.update).parameters
        return tx.update(grads, tx.init(table), table, **{key: extra[key] for key in accepted})

    with pytest.raises((TypeError, ValueError, AssertionError), match="SparseRows"):
        jax.eval_shape(update, rows)
    # Untraced indices reject `.real` and `.conj()` with a message that is JAX's alone.
    with pytest.raises(Exception, match="SparseRows|abstract method"):
        jax.eval_shape(lambda: update(rows))


def test_the_survey_of_optax_finds_its_links():
    assert {"scale", "clip_by_global_norm", "add_noise", "adam", "prodigy"} <= set(
        UNSUPPORTED_LINKS
    )


def test_injected_hyperparameters_work_when_the_table_is_the_first_leaf():
    tx, table = optax.inject_hyperparams(gt.sgd)(0.5), jnp.zeros(2)
    updates, _ = tx.update(gt.SparseRows([1], [2.0]), tx.init(table), table)
    assert updates.to_dense(2).tolist() == [0, -1]


def test_a_zeroed_gradient_indexes_no_row():
    tx = optax.chain(optax.set_to_zero(), gt.adamw(0.1, weight_decay=0.5, lazy=True))
    new = jax.jit(lambda grads: run_two_steps(tx, grads))(SPARSE)
    np.testing.assert_array_equal(new["table"], PARAMS["table"])


def test_a_scalar_index_is_centralized_as_a_row():
    rows, _ = optax.centralize().update(gt.SparseRows(1, [1.0, 3.0]), ())
    assert rows.to_dense(2).tolist() == [[0, 0], [-1, 1]]


def test_any_link_follows_densify():
    accumulated = optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation()
    assert_matches_dense(optax.chain(gt.densify(), optax.clip(2.5), accumulated))


@pytest.mark.parametrize("link", [gt.densify(), gt.clip_by_global_norm(1.0)])
def test_our_links_need_fitting_params_for_sparse_leaves_only(link):
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        link.update(SPARSE, link.init(PARAMS))
    with pytest.raises(AssertionError, match=r"\['table'\]"):
        link.update(SPARSE, link.init(PARAMS), {**PARAMS, "table": np.zeros((4, 3))})
    assert link.update({"a": jnp.zeros(1), "b": None}, ())[0] == {"a": 0, "b": None}


@jax.jit
def clip_gradients(limit, grads, params):
    return gt.clip_by_global_norm(limit).update(grads, (), params)[0]


@given(
    indices=arrays(np.int32, 5, elements=st.integers(-1, 4), fill=st.nothing()),
    limit=st.sampled_from([0.0, 0.5, 8.0, np.inf]),
    scale=st.sampled_from([0.0, 1e-25, 1.0, 1e25]),
)
def test_clipping_counts_repeated_rows_together_and_padding_not_at_all(indices, limit, scale):
    table = scale * np.float64((np.arange(4)[:, None] == indices) @ VALUES)
    bias, bound = scale * np.float64(SPARSE["bias"]), limit * (scale or 1)
    norm = np.sqrt((table**2).sum() + (bias**2).sum())
    factor = 1 if norm <= bound else bound / norm
    grads = {"table": gt.SparseRows(indices, scale * VALUES), "bias": np.float32(bias)}
    actual = clip_gradients(bound, grads, PARAMS)
    np.testing.assert_allclose(actual["table"].to_dense(4), factor * table, atol=1e-5 * scale)
    np.testing.assert_allclose(actual["bias"], factor * bias, rtol=1e-5)


def test_clipping_keeps_16_bits_without_overflow():
    rows = clip_gradients(1.0, gt.SparseRows([0, 0], jnp.full(2, 6e4, jnp.float16)), jnp.zeros(1))
    assert (rows.dtype, rows.values.tolist()) == (jnp.float16, [0.5, 0.5])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_clipping_does_not_hide_a_non_finite_gradient(bad):
    assert np.isnan(clip_gradients(1.0, gt.SparseRows([0], [bad]), jnp.zeros(1)).values).all()


def test_a_negative_limit_is_rejected():
    with pytest.raises(ValueError, match="max_norm"):
        gt.clip_by_global_norm(-1.0)
