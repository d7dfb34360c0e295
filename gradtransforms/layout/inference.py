"""Infers the kind of each leaf of a model, and its axes as matrices."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef

from gradtransforms.core import trees
from gradtransforms.layout import kernels, name_tokens
from gradtransforms.layout.leaf_info import VECTOR_ROLES, LeafInfo, collect_leaf_infos
from gradtransforms.layout.matrices import MatrixAxes
from gradtransforms.layout.stacks import find_stacks


class LeafLayout(NamedTuple):
    """A leaf's kind, and its axes as matrices. A vector is a matrix with no row axes."""

    kind: str
    axes: MatrixAxes | None = None
    """None for a scalar, an empty array, and a leaf whose layout is ambiguous."""
    ambiguity_message: str = ""
    """For an ambiguous leaf, the error message that lists the possible layouts."""
    stack_axes: tuple[int, ...] = ()
    """The axes along which layers are stacked."""

    @property
    def is_matrix(self) -> bool:
        return self.kind not in ("scalar", "vector", "depthwise", *VECTOR_ROLES)

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether it maps features to features, so that the spectral norm applies."""
        return self.is_matrix and self.kind not in ("embedding", "head")

    def get_matrix_axes(self) -> MatrixAxes:
        """Return `axes`, or raise a `ValueError` that lists the possible layouts."""
        if self.axes is None:
            raise ValueError(self.ambiguity_message)
        return self.axes


def infer_layouts(model: optax.Params) -> Sequence[LeafLayout]:
    """Return the layout of each leaf of `trees.flatten_tree(model)`."""
    leaves, structure = trees.flatten_tree(model)
    shapes = tuple(tuple(getattr(leaf, "shape", ())) for leaf in leaves)
    return _infer_from_shapes(structure, shapes)


@functools.lru_cache(maxsize=32)  # `update` calls this at every step outside `jit`
def _infer_from_shapes(
    structure: PyTreeDef, shapes: tuple[tuple[int, ...], ...]
) -> tuple[LeafLayout, ...]:
    model = structure.unflatten(jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes)
    leaf_infos = collect_leaf_infos(model)
    arrays = [leaf for leaf in leaf_infos if leaf.axes]
    if arrays:
        find_stacks(arrays)
    # A kernel's neighbors are in its own module or in the modules beside it.
    branches = collections.defaultdict(list)
    for leaf in arrays:
        for depth in range(len(leaf.path) + 1):
            branches[leaf.path[:depth]].append(leaf)
    head = _find_untied_head(arrays)
    layouts = []
    for leaf in leaf_infos:
        in_module = name_tokens.WEIGHT.issuperset(leaf.name) and len(leaf.path) > 1
        neighbors = branches[leaf.path[: -2 if in_module else -1]]
        layouts.append(_infer_leaf_layout(leaf, neighbors, head))
    pairs = zip(leaf_infos, _mark_depthwise(leaf_infos, layouts))
    return tuple(layout._replace(stack_axes=tuple(leaf.stack)) for leaf, layout in pairs)


def _mark_depthwise(
    leaf_infos: list[LeafInfo], layouts: list[LeafLayout]
) -> tuple[LeafLayout, ...]:
    """Treat each channel of a depthwise filter as a vector, since channels are not mixed."""
    pairs = list(zip(leaf_infos, layouts))
    # A kernel with one input channel is depthwise or reads a single-channel input. Only one layer
    # can be a model's first, so several such layers are depthwise.
    projections = name_tokens.PROJECTION | name_tokens.HEAD
    candidates = [
        leaf
        for leaf, layout in pairs
        if leaf.role == "weight"
        and layout.axes is not None
        and (
            layout.kind == "convolution"
            or (layout.kind == "dense" and not leaf.name_matches(projections))
        )
        and kernels.has_one_input_channel(leaf, len(layout.axes.groups(len(leaf.full_shape))[1]))
    ]
    layer_count = sum(math.prod(x.full_shape[axis] for axis in x.stack) for x in candidates)

    def is_depthwise(leaf: LeafInfo) -> bool:
        if leaf.role != "weight":
            return leaf.role == "depthwise"
        is_named = leaf.name_matches(name_tokens.DEPTHWISE)
        is_named &= not leaf.name_matches(name_tokens.PROJECTION)
        is_named &= len(leaf.shape) > 2 or "dw" not in leaf.label  # or a weight's increment
        is_repeated = layer_count > 1 and leaf in candidates
        return is_named or is_repeated or (leaf.rank is None and kernels.is_two_axis_filter(leaf))

    return tuple(
        _make_depthwise_layout(leaf, layout) if layout.is_matrix and is_depthwise(leaf) else layout
        for leaf, layout in pairs
    )


def _make_depthwise_layout(leaf: LeafInfo, layout: LeafLayout) -> LeafLayout:
    if layout.axes is None:
        return layout._replace(kind="depthwise")
    _, rows, columns = layout.axes.groups(len(leaf.full_shape))
    if sum(size > 1 for size in leaf.shape) == 2 and leaf.rank is None:
        channel_axis = max(leaf.axes, key=leaf.full_shape.__getitem__)
    else:
        channel_axis = rows[0] if len(rows) == 1 else columns[-1]
    window_axes = [axis for axis in leaf.axes if axis != channel_axis]
    return LeafLayout("depthwise", MatrixAxes((), window_axes))


def _infer_leaf_layout(
    leaf: LeafInfo, neighbors: list[LeafInfo], head: LeafInfo | None
) -> LeafLayout:
    shape = leaf.shape

    def split_axes(kind: str, row_axis_count: int) -> LeafLayout:
        return LeafLayout(kind, MatrixAxes(leaf.axes[:row_axis_count], leaf.axes[row_axis_count:]))

    if not shape or 0 in leaf.full_shape:
        return LeafLayout("scalar")
    if leaf.role in VECTOR_ROLES:
        return split_axes(leaf.role, 0)
    non_unit_axes = [i for i, size in enumerate(shape) if size > 1]
    if len(shape) != 2 and len(non_unit_axes) < 2:
        return split_axes("vector", 0)
    if leaf.role == "embedding":
        return split_axes("embedding", len(shape) - 1)
    if leaf.role in ("convolution", "depthwise"):
        return split_axes("convolution", 1)
    if len(shape) == 2:
        return split_axes("head" if leaf is head or _has_head_name(leaf) else "dense", 1)

    if (index := kernels.find_transposed_outputs(leaf)) is not None:
        outputs = leaf.axes[index]
        inputs = [x for x in leaf.axes if x != outputs]
        return LeafLayout("convolution", MatrixAxes(inputs, outputs))
    if row_axis_count := kernels.count_rows_by_heads(leaf, neighbors):
        return split_axes("attention", row_axis_count)
    if leaf.bias is not None:
        row_axis_count = kernels.count_rows_by_bias_and_window(leaf, leaf.bias.shape)
        if row_axis_count and kernels.can_be_stacked(shape, leaf.bias.shape) and shape[0] > 1:
            return _make_ambiguous_layout(leaf)
        if row_axis_count:
            return split_axes(_classify_kernel(leaf), row_axis_count)
    if len(non_unit_axes) == 2:
        return split_axes(_classify_kernel(leaf), non_unit_axes[1])
    row_axis_count = kernels.count_rows_by_window(leaf, any(len(x.axes) == 1 for x in neighbors))
    if row_axis_count and not kernels.has_name_shape_conflict(leaf, row_axis_count):
        return split_axes("convolution", row_axis_count)
    return _make_ambiguous_layout(leaf)


def _classify_kernel(leaf: LeafInfo) -> str:
    if leaf.name_matches(name_tokens.CONVOLUTION) or kernels.count_rows_by_window(leaf):
        return "convolution"
    is_attention = leaf.name_matches(name_tokens.INTO_HEADS | name_tokens.OUT_OF_HEADS)
    return "attention" if is_attention else "dense"


def _has_head_name(leaf: LeafInfo) -> bool:
    return bool(name_tokens.HEAD.intersection(leaf.label[-1:])) and "pre" not in leaf.label


def _find_untied_head(leaf_infos: list[LeafInfo]) -> LeafInfo | None:
    """Return the matrix with the token embedding's dimensions, if there is exactly one."""
    tables = {
        (len(leaf.stack), frozenset(leaf.shape))
        for leaf in leaf_infos
        if leaf.role == "embedding" and not leaf.name_matches(name_tokens.POSITION)
    }
    candidates = [
        leaf
        for leaf in leaf_infos
        if leaf.role == "weight"
        and len(leaf.shape) == len(set(leaf.shape)) == 2
        and (len(leaf.stack), frozenset(leaf.shape)) in tables
    ]
    return candidates[0] if len(candidates) == 1 else None


def _make_ambiguous_layout(leaf: LeafInfo) -> LeafLayout:
    def format_axes(rows: list[int], columns: list[int]) -> str:
        first, second = (x[0] if len(x) == 1 else tuple(x) for x in (rows, columns))
        return f"gt.MatrixAxes({first}, {second})"

    axes = leaf.axes
    ambiguity_message = (
        "its layout cannot be inferred from its name or from adjacent leaves. Choose "
        f"{format_axes(axes[-2:-1], axes[-1:])} for a stack of matrices, "
        f"{format_axes(axes[:-1], axes[-1:])} if its last axis is the outputs, as in a Flax "
        f"convolution, or {format_axes(axes[:1], axes[1:])} if its first axis is the inputs or the "
        "outputs, as in an attention query or a PyTorch convolution. Pass that in `matrices=`, "
        "where False selects Adam, or to `Spectral`."
    )
    return LeafLayout("unknown", ambiguity_message=ambiguity_message)
