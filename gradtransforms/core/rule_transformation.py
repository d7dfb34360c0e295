"""Applies a rule to every leaf of a tree. Every optimizer and link is built on this."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import PyTreeDef

from gradtransforms.core import slots, trees
from gradtransforms.core.flat_leaves import FlatLeaves
from gradtransforms.core.leaf import CONVERT_STATE_HINT, make_missing_params_error
from gradtransforms.core.precision import get_compute_dtype, get_dtype, is_16_bit, is_inexact
from gradtransforms.core.pytree_dataclass import PyTreeDataclass
from gradtransforms.core.rule import Rule, RuleOverride, Slot, get_all_slots, overrides_for_leaves
from gradtransforms.core.slots import SlotTrees
from gradtransforms.core.sparse import SparseRows
from gradtransforms.core.state import State, make_state
from gradtransforms.core.state_dtypes import StateDtypes
from gradtransforms.core.step import ResolvedRule, StepConfig, step_leaves
from gradtransforms.core.trees import LeafSelector
from gradtransforms.core.validation import Scalar, ScalarOrSchedule, drop_if_zero, evaluate_schedule

type LeafRule = Rule | RuleOverride

_increment_count = jax.jit(optax.safe_increment)


class InitCall(NamedTuple):
    """The arguments and the result of one call of `init`."""

    transformation: "RuleTransformation"
    params: optax.Params
    state: State


_init_calls: contextvars.ContextVar[dict[int, InitCall] | None] = contextvars.ContextVar(
    "init_calls", default=None
)


@contextlib.contextmanager
def record_init_calls() -> Iterator[dict[int, InitCall]]:
    """Record each call of `init`, including those inside a chain, by the id of its state."""
    init_calls: dict[int, InitCall] = {}
    token = _init_calls.set(init_calls)
    try:
        yield init_calls
    finally:
        _init_calls.reset(token)


class RuleTransformation(PyTreeDataclass):
    """Applies `rule` to trees. If `learning_rate` is None, it is a chain link."""

    rule: Rule
    learning_rate: ScalarOrSchedule | None
    weight_decay: ScalarOrSchedule | None
    mask: LeafSelector | None
    storage: StateDtypes
    lazy: bool
    counted: bool = True

    @property
    def _has_masters(self) -> bool:
        return self.learning_rate is not None and not self.storage.rounds_weights

    @property
    def _fields(self) -> tuple[str, ...]:
        rule_fields = (*get_all_slots(self.rule), *self.rule.scalars)
        return ("count",) * self.counted + rule_fields + ("master",) * self._has_masters

    def init(self, params: optax.Params) -> State:
        leaves, structure = trees.flatten_tree(params)
        rules, slot_trees = self._select_rules(params, structure), SlotTrees(structure)
        self._assert_rules_ignore_variables(params, rules)
        initial_slots = list(map(self._init_slots, leaves, rules, trees.get_paths(params)))
        # `optax.tree_map_params` calls `init` on a leafless tree, and treats every field with that
        # structure as parameter-shaped. Every other field therefore gets a placeholder leaf.
        fields = {name: jnp.zeros((), jnp.int8) for name in self._fields}
        for name in get_all_slots(self.rule) if leaves else slots.get_param_shaped_slots(self.rule):
            fields[name] = slot_trees.build_tree([x.get(name) for x in initial_slots], leaves)
        if self.counted:
            fields["count"] = jnp.zeros((), jnp.int32)
        compute_dtype = get_compute_dtype(*{get_dtype(x) for x in leaves if x is not None})
        for name, value in self.rule.scalars.items():
            fields[name] = jnp.array(value, jnp.finfo(compute_dtype).dtype)
        if self._has_masters and any(map(is_16_bit, leaves)):
            masters = [slots.copy_to_compute_dtype(x) if is_16_bit(x) else None for x in leaves]
            fields["master"] = slot_trees.build_tree(masters, leaves)
        state = make_state(fields)
        if (init_calls := _init_calls.get()) is not None:
            init_calls[id(state)] = InitCall(self, params, state)
        return state

    def _init_slots(self, param: Array, rule: LeafRule, path: str) -> dict[str, Slot]:
        if param is None:
            return {}
        if not is_inexact(get_dtype(param)):
            return slots.init_integer_slots(get_all_slots(self.rule), param)
        with trees.add_leaf_error_context(path, jnp.shape(param)):
            return slots.init_slots(self._apply_defaults(rule).rule, param, self.storage)

    def update(
        self, updates: optax.Updates, state: State, params: optax.Params = None, **extra: object
    ) -> tuple[optax.Updates, State]:
        if getattr(state, "_fields", None) != self._fields:
            raise TypeError(
                f"This optimizer's state has the fields {self._fields}, but `state` has "
                f"{getattr(state, '_fields', type(state))}. Use the state from its own init(). "
                + CONVERT_STATE_HINT
            )
        count: Scalar = state.count if self.counted else 0
        t = _increment_count(count)
        fields = {"count": t} if self.counted else {}
        gradients, structure = trees.flatten_tree(updates)
        if not gradients:
            return updates, state._replace(**fields)

        flat = FlatLeaves(gradients, structure, params, state, get_all_slots(self.rule))
        if self._has_masters:
            flat.read_masters()
        if flat.active_indices:
            scalars = tuple(getattr(state, name) for name in self.rule.scalars)
            fields.update(zip(self.rule.scalars, self._step_leaves(flat, scalars, count, t)))
        self._zero_missing_updates(flat)
        return flat.unflatten_updates(), state._replace(**fields, **flat.unflatten_state_fields())

    def _step_leaves(
        self, flat: FlatLeaves, scalars: tuple[Array, ...], count: Scalar, t: Scalar
    ) -> tuple[Array, ...]:
        """Step the leaves of `flat` that have a gradient, in place. Return the new scalars."""
        params = self._get_shape_proxies(flat) if flat.params is None else flat.params
        rules, rule_indices = self._resolve_rules(flat, params, count)
        if flat.params is None and any(x.decay is not None for x in rules):
            raise make_missing_params_error("weight_decay")
        active_slots = {i: rules[j].rule.slots for i, j in zip(flat.active_indices, rule_indices)}
        for index, names in active_slots.items():
            flat.assert_no_unused_state(index, names)
        leaves = [flat.get_leaf(index, names) for index, names in active_slots.items()]
        rate = evaluate_schedule("learning_rate", self.learning_rate, count)
        root_rule = ResolvedRule(self.rule, rate, None)
        config = StepConfig(
            flat.structure,
            flat.active_indices,
            tuple(rule_indices),
            self.lazy,
            self.storage.rounds_weights,
            self.counted,
        )
        leaves, scalars = step_leaves(root_rule, rules, leaves, scalars, t, config)
        for (index, names), leaf in zip(active_slots.items(), leaves):
            flat.set_leaf(index, names, leaf)
        return scalars

    def _select_rules(self, tree: chex.ArrayTree, structure: PyTreeDef) -> list[LeafRule]:
        if not overrides_for_leaves(self.rule) or not jax.tree.leaves(tree):
            return [self.rule] * structure.num_leaves
        rule_tree = self.rule.for_leaves(tree)
        return trees.align_tree(structure, rule_tree, "rules from for_leaves", "parameters")

    def _assert_rules_ignore_variables(self, params: object, rules: list[LeafRule]) -> None:
        """`nnx.Optimizer` passes Variables to `init` and bare arrays to `update`."""
        unwrapped = slots.unwrap_variables(params) if overrides_for_leaves(self.rule) else params
        if unwrapped is params:
            return
        try:
            unwrapped_rules = self._select_rules(unwrapped, trees.flatten_tree(unwrapped)[1])
        except Exception:  # `update` raises the same error if it ever gets bare arrays
            return

        def get_static_parts(rule: object) -> object:
            leaves, structure = jax.tree.flatten(rule)
            return structure, [x for x in leaves if isinstance(x, int | float)]

        for rule, unwrapped_rule, path in zip(rules, unwrapped_rules, trees.get_paths(params)):
            if get_static_parts(rule) != get_static_parts(unwrapped_rule):
                raise ValueError(
                    f"The rule chosen for {path} depends on whether its path ends in `.value`, "
                    "which nnx.Optimizer passes to init but not to update. Test for a name "
                    'anywhere in the path, as in `"bias" in jax.tree_util.keystr(path)`.'
                )

    def _apply_defaults(self, rule: LeafRule) -> RuleOverride:
        """Validate a result of `for_leaves`, and fill in the default rate and weight decay."""
        override = rule if isinstance(rule, RuleOverride) else RuleOverride(rule, None, None)
        leaf_rule = override.rule
        if leaf_rule is not self.rule and not (
            isinstance(leaf_rule, Rule) and set(leaf_rule.slots) <= set(get_all_slots(self.rule))
        ):
            raise TypeError(
                f"{type(self.rule).__name__}.for_leaves must give each leaf a rule whose slots are "
                f"among {get_all_slots(self.rule)}, but gave {rule!r}. Store that rule in a field."
            )
        rate, decay = override.learning_rate, override.weight_decay
        return RuleOverride(
            override.rule,
            self.learning_rate if rate is None else rate,
            self.weight_decay if decay is None else drop_if_zero(decay),
        )

    def _resolve_rules(
        self, flat: FlatLeaves, params: optax.Params, count: Scalar
    ) -> tuple[list[ResolvedRule], list[int]]:
        """Return the distinct resolved rules, and for each active leaf the index of its rule."""
        rules = self._select_rules(params, flat.structure)
        rules_by_id = {id(rules[i]): rules[i] for i in flat.active_indices}
        overrides = {key: self._apply_defaults(rule) for key, rule in rules_by_id.items()}
        decay_mask = [True] * len(rules)
        if self.mask is not None and any(x.weight_decay is not None for x in overrides.values()):
            decay_mask = self.mask.resolve_choices(params, flat.structure)

        keys = [(id(rules[i]), bool(decay_mask[i])) for i in flat.active_indices]
        distinct: dict[tuple[RuleOverride, bool], int] = {}
        index_by_key = {
            key: distinct.setdefault((overrides[key[0]], key[1]), len(distinct))
            for key in dict.fromkeys(keys)
        }
        resolved_rules = [
            ResolvedRule(
                x.rule,
                evaluate_schedule("learning_rate", x.learning_rate, count),
                evaluate_schedule("weight_decay", x.weight_decay, count) if has_decay else None,
            )
            for x, has_decay in distinct
        ]
        return resolved_rules, [index_by_key[key] for key in keys]

    def _get_param_templates(self, flat: FlatLeaves) -> list[Array | None]:
        """Return for each leaf its parameter, or else a slot of the same shape, or else None."""
        if flat.params is not None:
            return flat.weights
        names = slots.get_param_shaped_slots(self.rule)
        return flat.slots[names[0]] if names else flat.weights

    def _get_shape_proxies(self, flat: FlatLeaves) -> optax.Params:
        """Return a tree with the parameters' shapes, for `mask` and `for_leaves`."""
        arrays = flat.gradients
        needs_proxy = [g is None or isinstance(g, SparseRows) for g in arrays]
        if any(needs_proxy) and (overrides_for_leaves(self.rule) or self.mask is not None):
            templates = self._get_param_templates(flat)
            arrays = [x if needed else g for g, x, needed in zip(arrays, templates, needs_proxy)]
        return flat.structure.unflatten(arrays)

    def _zero_missing_updates(self, flat: FlatLeaves) -> None:
        """Give each leaf with no gradient a zero update, which `optax.apply_updates` can add."""

        def make_zeros(x: Any) -> Any:
            if not hasattr(x, "dtype"):  # a module's static value must not become an array
                return type(x)() if type(x) in (int, float, complex) else None
            is_addable = is_inexact(get_dtype(x)) or (
                self.learning_rate is not None and jnp.issubdtype(x.dtype, jnp.integer)
            )
            return jnp.zeros_like(x) if is_addable else jnp.zeros(x.shape, bool)

        if inactive_indices := set(range(len(flat.gradients))) - set(flat.active_indices):
            templates = self._get_param_templates(flat)
            for i in inactive_indices:
                template = flat.gradients[i] if templates[i] is None else templates[i]
                flat.gradients[i] = jax.tree.map(make_zeros, template)
                if self.learning_rate is None and isinstance(flat.gradients[i], jax.Array):
                    trees.mark_absent(flat.gradients[i])
