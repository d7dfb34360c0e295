"""One step on a flat list of leaves: checks, casts, the rule, weight decay and the rate."""

import dataclasses
import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from gradtransforms.core import rounding, sharding, trees
from gradtransforms.core.leaf import (
    Leaf,
    get_row_count,
    make_missing_params_error,
    make_row_count_error,
    validate_leaf,
)
from gradtransforms.core.precision import cast_tree, get_compute_dtype, is_16_bit, is_low_precision
from gradtransforms.core.rule import (
    Rule,
    Slot,
    call_with_supported_kwargs,
    get_keyword_only_names,
    get_subrules,
)
from gradtransforms.core.sparse import SparseRows
from gradtransforms.core.validation import Scalar, assert_scalars

type LeafResult = tuple[jax.Array, tuple[Slot, ...]]
"""One leaf's direction and new state."""


class ResolvedRule(NamedTuple):
    """A rule with this step's learning rate (None in a link) and weight decay (None if absent)."""

    rule: Rule
    rate: Scalar | None
    decay: Scalar | None


class StepConfig(NamedTuple):
    """The static arguments of a step."""

    structure: PyTreeDef
    active_indices: tuple[int, ...]
    rule_indices: tuple[int, ...]
    """For each active leaf, the index of its `ResolvedRule`."""
    lazy: bool
    rounds_weights: bool
    counted: bool
    """Whether `t` advances. Stochastic rounding needs that, or its noise would be constant."""


# Inlined by JAX, since XLA would copy the whole program once more to do it.
@functools.partial(jax.jit, static_argnames="config", inline=True)
def step_leaves(
    root_rule: ResolvedRule,
    rules: list[ResolvedRule],
    leaves: list[Leaf],
    scalars: tuple[jax.Array, ...],
    t: jax.Array,
    config: StepConfig,
) -> tuple[list[Leaf], tuple[jax.Array, ...]]:
    """Return the leaves with updates in place of gradients, and the new scalars."""
    # Validation is bypassed when a transformation is rebuilt as a pytree, as in stacking.
    assert_scalars((root_rule, rules))
    all_paths = trees.get_paths(trees.make_placeholder_tree(config.structure))
    paths = [all_paths[index] for index in config.active_indices]
    leaf_rules = [rules[i] for i in config.rule_indices]
    with jax.numpy_dtype_promotion("standard"):
        _validate_leaves(leaves, leaf_rules, paths)
        dense_leaves, leaf_rows = [], []
        for leaf, (rule, _, decay), path in zip(leaves, leaf_rules, paths):
            by_row = config.lazy or (root_rule.rule.rests and rule.rests and decay is None)
            dense_leaf, active_rows = _densify_leaf(leaf, rule, by_row, path)
            dense_leaves.append(dense_leaf)
            leaf_rows.append(active_rows)

        def compute_directions(inputs: chex.ArrayTree) -> chex.ArrayTree:
            root_rule, rules, dense_leaves, scalars, t = inputs
            leaf_rules = [rules[i] for i in config.rule_indices]
            subrules = get_subrules(root_rule.rule)
            keywords = set().union(*(get_keyword_only_names(x.update) for x in subrules))
            views = [LeafView(*x, t, keywords) for x in zip(leaf_rules, dense_leaves, paths)]
            return _call_update_all(root_rule, views, scalars, t)

        inputs = root_rule, rules, dense_leaves, scalars, t
        if root_rule.rule.elementwise:
            directions, scalars = compute_directions(inputs)
        else:
            template = [(x.gradient, x.slots) for x in dense_leaves], scalars
            directions, scalars = sharding.call_with_auto_axes(compute_directions, inputs, template)

        needs_noise = config.counted and any(map(is_16_bit, jax.tree.leaves(leaves)))
        slot_count = max(len(leaf.slots) for leaf in leaves)
        noise = rounding.RoundingNoise.from_step(t if needs_noise else None, slot_count)
        results = []
        for index, (leaf, rows) in enumerate(zip(leaves, leaf_rows)):
            rule, rate, decay = leaf_rules[index]
            result = _finalize_update(
                dense_leaves[index],
                *directions[index],
                rate,
                None if "weight_decay" in get_keyword_only_names(rule.update) else decay,
                noise,
                None if rows is None else rows.indices,
                dtype=leaf.update_dtype,
                rounds_weight=config.rounds_weights and rate is not None,
                checks_finite=not (rule.propagates and root_rule.rule.propagates),
            )
            if rows is not None:
                result = _scatter_rows(leaf, result, rows)
            if not root_rule.rule.elementwise:
                result = sharding.propagate_sharding(result, leaf)
            results.append(result)
    return results, scalars


def _validate_leaves(leaves: list[Leaf], rules: list[ResolvedRule], paths: list[str]) -> None:
    """Validate one leaf for each distinct combination of rule, shapes and dtypes."""
    seen = set()
    for leaf, resolved, path in zip(leaves, rules, paths):
        arrays, structure = jax.tree.flatten(leaf)
        signature = id(resolved), structure, *((x.shape, x.dtype) for x in arrays)
        if signature not in seen:
            seen.add(signature)
            validate_leaf(leaf, resolved.rule, resolved.decay is not None, path)


def _densify_leaf(
    leaf: Leaf, rule: Rule, by_row: bool, path: str
) -> tuple[Leaf, SparseRows | None]:
    """Return a leaf with a dense gradient. If `by_row`, gather the active rows and return them."""
    gradient = leaf.gradient
    if not isinstance(gradient, SparseRows):
        return leaf, None
    row_count = get_row_count(leaf, rule)
    if by_row:
        rows = gradient.merged(row_count)
        dense_leaf = jax.tree.map(
            lambda x: x.at[rows.indices].get(mode="clip", wrap_negative_indices=False),
            leaf._replace(gradient=None),
        )
        return dense_leaf._replace(gradient=rows.values), rows
    if row_count is None:
        raise make_row_count_error(path)
    values = gradient.values.astype(get_compute_dtype(gradient.dtype))
    return leaf._replace(gradient=gradient.replace_values(values).to_dense(row_count)), None


def _scatter_rows(leaf: Leaf, dense_leaf: Leaf, rows: SparseRows) -> Leaf:
    slots, master = jax.tree.map(
        lambda table, new: table.at[rows.indices].set(new, mode="drop"),
        (leaf.slots, leaf.master),
        (dense_leaf.slots, dense_leaf.master),
    )
    return Leaf(rows.replace_values(dense_leaf.gradient), slots, None, master)


@dataclasses.dataclass(frozen=True)
class LeafView:
    """A leaf as passed to `Rule.update_all`. Its arrays are upcast on access."""

    _resolved: ResolvedRule
    _leaf: Leaf
    _path: str
    _t: jax.Array
    _accepted_keywords: set[str]
    """The keywords that any leaf's rule takes."""

    @property
    def rule(self) -> Rule:
        return self._resolved.rule

    @property
    def g(self) -> jax.Array:
        return self._leaf.gradient.astype(self._leaf.compute_dtype)

    @property
    def param(self) -> jax.Array:
        if self._leaf.param is None:
            raise make_missing_params_error(type(self.rule).__name__)
        return self._leaf.upcast_param

    @property
    def state(self) -> tuple[Slot, ...]:
        return cast_tree(self._leaf.slots, self._leaf.compute_dtype)

    def update(self, **shared: object) -> LeafResult:
        if unknown := set(shared) - self._accepted_keywords:
            raise TypeError(
                f"{type(self.rule).__name__}.update has no keyword-only argument {min(unknown)!r}."
            )
        with trees.add_leaf_error_context(self._path, self._leaf.gradient.shape):
            return _call_update(self._resolved, self._leaf, self._t, shared)


def _call_update_all(
    root_rule: ResolvedRule, views: list[LeafView], scalars: tuple[jax.Array, ...], t: jax.Array
) -> chex.ArrayTree:
    compute_dtype = get_compute_dtype(*{view._leaf.compute_dtype for view in views})
    rule, rate, upcast_scalars = cast_tree((root_rule.rule, root_rule.rate, scalars), compute_dtype)
    result = call_with_supported_kwargs(rule.update_all, views, t, *upcast_scalars, rate=rate)
    try:
        results, new_scalars = result
        results = [(direction, tuple(state)) for direction, state in results]
        expected = [(view._leaf.gradient, view._leaf.slots) for view in views], scalars
        is_valid = _get_shapes((results, tuple(new_scalars))) == _get_shapes(expected)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{type(rule).__name__}.update_all must return a (direction, state) for each leaf, and "
            f"a tuple of its scalars {tuple(rule.scalars)}, but returned shapes "
            f"{_get_shapes(result)}."
        )
    return results, tuple(jnp.real(x).astype(old.dtype) for x, old in zip(new_scalars, scalars))


def _get_shapes(tree: chex.ArrayTree) -> chex.ArrayTree:
    return jax.tree.map(np.shape, tree)


# These are jitted so that JAX traces them once for each shape and not for each leaf.
@jax.jit
def _call_update(
    resolved: ResolvedRule, leaf: Leaf, t: jax.Array, shared: dict[str, chex.ArrayTree]
) -> LeafResult:
    compute_dtype = leaf.compute_dtype
    (rule, rate, decay), state, shared = cast_tree((resolved, leaf.slots, shared), compute_dtype)
    kwargs = {"rate": rate, "weight_decay": 0.0 if decay is None else decay}
    if "param" in get_keyword_only_names(rule.update):
        kwargs["param"] = leaf.upcast_param
    gradient = leaf.gradient.astype(compute_dtype)
    result = call_with_supported_kwargs(rule.update, gradient, t, *state, **kwargs | shared)
    if _get_shapes(result) not in _get_shapes([(gradient, tuple(state)), (gradient, list(state))]):
        raise ValueError(
            f"{type(rule).__name__}.update must return (direction, state) with the shapes of the "
            f"gradient and of its slots {rule.slots}, but returned shapes {_get_shapes(result)}."
        )
    return result[0], tuple(result[1])


@functools.partial(jax.jit, static_argnames=("dtype", "rounds_weight", "checks_finite"))
def _finalize_update(
    leaf: Leaf,
    direction: jax.Array,
    state: tuple[Slot, ...],
    rate: Scalar,
    decay: Scalar,
    noise: rounding.RoundingNoise,
    rows: jax.Array | None,
    dtype: np.dtype,
    rounds_weight: bool,
    checks_finite: bool,
) -> Leaf:
    """Apply the weight decay and the rate, and cast the update and the state to their dtypes."""
    compute_dtype = leaf.compute_dtype
    rate, decay = cast_tree((rate, decay), compute_dtype)
    update = direction
    if checks_finite:  # a sign, a clip or a maximum would hide an infinite gradient
        update = update + 0 * leaf.gradient.astype(direction.dtype)  # NaN unless it is finite
    if decay is not None:
        update = update + decay * leaf.upcast_param
    if rate is not None:
        update = -rate * update

    param, master = leaf.param, leaf.master
    if master is not None:
        master = (leaf.upcast_param + update).astype(master.dtype)
        target = rounding.round_straight_through(master, param.dtype)
        update = rounding.compute_update_to_target(target, param, noise.dither)
    elif rounds_weight and param is not None and is_low_precision(param.dtype):
        unrounded = leaf.upcast_param + update
        target = rounding.round_stochastically(unrounded, param.dtype, noise.weight, rows)
        update = rounding.compute_update_to_target(target, param, noise.dither)

    def cast_slot(random_bits: jax.Array | None, new: jax.Array, old: jax.Array) -> jax.Array:
        # A real slot may hold |g|², which complex arithmetic leaves with no imaginary part.
        new = new if old.dtype.kind == "c" else new.real
        if is_low_precision(old.dtype) and random_bits is not None:
            new = rounding.round_stochastically(new, old.dtype, random_bits, rows)
        return new.astype(old.dtype)

    slots = tuple(
        jax.tree.map(functools.partial(cast_slot, random_bits), new, old)
        for random_bits, new, old in zip(noise.slots, state, leaf.slots)
    )
    return Leaf(update.astype(dtype), slots, None, master)
