"""A rule's state: its initial value for one leaf, and the tree that holds a slot for all leaves."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from gradtransforms.core import sharding, trees
from gradtransforms.core.precision import get_compute_dtype, get_dtype, is_inexact
from gradtransforms.core.rule import (
    Rule,
    Slot,
    call_with_supported_kwargs,
    get_all_slots,
    get_keyword_only_names,
    get_subrules,
    overrides_for_leaves,
)
from gradtransforms.core.state_dtypes import StateDtypes


def init_slots(rule: Rule, param: jax.Array, state_dtypes: StateDtypes) -> dict[str, Slot]:
    """Return the initial state of a floating-point leaf, by slot name."""
    zeros = sharding.make_sharded_zeros(param, get_compute_dtype(get_dtype(param)))
    needs_param = "param" in get_keyword_only_names(rule.init)
    param_copy = copy_to_compute_dtype(param) if needs_param else None
    with jax.numpy_dtype_promotion("standard"):
        values = call_with_supported_kwargs(rule.init, zeros, param=param_copy)
    if not isinstance(values, tuple | list) or len(values) != len(rule.slots):
        raise ValueError(
            f"{type(rule).__name__}.init must return a tuple with one value for each of its slots "
            f"{rule.slots}."
        )
    if rule.elementwise and any(getattr(x, "shape", None) != zeros.shape for x in values):
        raise ValueError(
            f"{type(rule).__name__} is elementwise, so its slots must have the parameter's shape."
        )
    if jnp.iscomplexobj(zeros):
        state_dtypes = StateDtypes(None, ())

    def cast_slot(name: str, x: jax.Array) -> jax.Array:
        # A copy of the weights is not rounded, since the rule would read the error as a step.
        is_moment = jnp.shape(x) == zeros.shape and x is not param_copy
        return state_dtypes.cast_slot(name, x, is_moment)

    return {
        name: jax.tree.map(functools.partial(cast_slot, name), value)
        for name, value in zip(rule.slots, values)
    }


def init_integer_slots(names: tuple[str, ...], param: jax.Array) -> dict[str, Slot]:
    """Return integer state, so that `update` rejects an integer's gradient without `params`."""
    dtype = get_dtype(param)
    dtype = dtype if jnp.issubdtype(dtype, jnp.integer) else jnp.int8
    return {name: jnp.zeros(jnp.shape(param), dtype) for name in names}


def copy_to_compute_dtype(param: ArrayLike | jax.ShapeDtypeStruct) -> jax.Array:
    dtype = get_compute_dtype(get_dtype(param))
    if isinstance(param, jax.ShapeDtypeStruct):
        return sharding.make_sharded_zeros(param, dtype)
    return jnp.asarray(param, dtype)


def get_slot_shapes(rule: Rule, shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Slot]:
    """Return the abstract state of a parameter of `shape`, by slot name."""
    param = jax.ShapeDtypeStruct(shape, dtype if is_inexact(dtype) else jnp.float32)
    return jax.eval_shape(lambda x: init_slots(rule, x, StateDtypes(None, ())), param)


def get_param_shaped_slots(rule: Rule) -> list[str]:
    """Return the slots that have the parameter's shape for both a test vector and a test matrix."""
    names = list(get_all_slots(rule))
    if rule.elementwise and not overrides_for_leaves(rule):
        return names
    for subrule in get_subrules(rule):
        for shape in (3,), (384, 512):
            try:
                shapes = get_slot_shapes(subrule, shape, np.dtype(np.float32))
            except (ValueError, IndexError):  # the rule does not support this shape
                continue
            names = [name for name in names if getattr(shapes.get(name), "shape", None) == shape]
    return names


class SlotTrees:
    """Builds and splits trees of state that have the structure of the parameters.

    Flax wraps a parameter in a box that holds the names of its axes. State of the same shape is
    boxed too, and so is sharded alike. Other state replaces the box.
    """

    def __init__(self, structure: PyTreeDef) -> None:
        self._structure = structure
        self._outer, self._boxes = _find_boxes(structure)

    def build_tree(self, values: list[Slot], params: list[jax.Array]) -> chex.ArrayTree:
        has_param_shape = [getattr(x, "shape", None) == np.shape(p) for x, p in zip(values, params)]
        return self._join_leaves(values, has_param_shape)

    def split_tree(self, tree: chex.ArrayTree) -> list[Slot]:
        parts = trees.align_tree(self._outer, tree, "state")
        if self._boxes is None:
            return parts
        return [
            box.flatten_up_to(part)[0] if box is not None and _is_box(part) else part
            for box, part in zip(self._boxes, parts)
        ]

    def replace_leaves(self, tree: chex.ArrayTree, values: list[Slot]) -> chex.ArrayTree:
        """Return a tree with the structure of `tree` and the leaves `values`."""
        if self._boxes is None:
            return self._structure.unflatten(values)
        return self._join_leaves(values, list(map(_is_box, self._outer.flatten_up_to(tree))))

    def _join_leaves(self, values: list[Slot], boxed: list[bool]) -> chex.ArrayTree:
        boxes = self._boxes or [None] * len(values)
        return self._outer.unflatten(
            box.unflatten([x]) if box is not None and is_boxed else x
            for box, x, is_boxed in zip(boxes, values, boxed)
        )


def _is_variable(node: object) -> bool:
    return hasattr(type(node), "get_metadata")


def unwrap_variables(tree: object) -> object:
    """Replace each NNX `Variable` by its value. Return `tree` itself if it has none."""
    if not any(map(_is_variable, jax.tree.leaves(tree, _is_variable))):
        return tree

    def get_value(variable: object) -> object:
        return jax.tree.leaves(variable, is_leaf=lambda x: x is not variable)[0]

    return jax.tree.map(
        lambda x: get_value(x) if _is_variable(x) else x, tree, is_leaf=_is_variable
    )


def _is_box(node: object) -> bool:
    """Whether this is one of linen's `AxisMetadata` or an NNX `Variable`."""
    return hasattr(type(node), "unbox") or _is_variable(node)


@functools.lru_cache(maxsize=32)
def _find_boxes(structure: PyTreeDef) -> tuple[PyTreeDef, list[PyTreeDef | None] | None]:
    """Return the structure with boxes as leaves, and each box's structure if there is any box."""
    nodes, outer = jax.tree.flatten(trees.make_placeholder_tree(structure), _is_box)
    if len(nodes) != structure.num_leaves or not any(map(_is_box, nodes)):
        return structure, None
    return outer, [jax.tree.structure(node) if _is_box(node) else None for node in nodes]
