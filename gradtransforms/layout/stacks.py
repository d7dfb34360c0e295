"""Detects the axes along which layers, experts or entire models are stacked."""

import collections

from gradtransforms.layout import kernels, name_tokens
from gradtransforms.layout.leaf_info import VECTOR_ROLES, LeafInfo
from gradtransforms.layout.name_tokens import tokenize_name


def find_stacks(leaves: list[LeafInfo], depth: int = 0) -> None:
    """Mark the stacks in the branch that holds `leaves`, whose paths agree in `depth` names.

    All leaves of a stack share an axis. As sizes also agree by chance, a leaf of the branch
    must have more axes than one layer would.
    """
    while (axis_index := _find_stack_axis(leaves, depth)) is not None:
        for leaf in leaves:
            leaf.stack.append(leaf.axes.pop(axis_index))
    branches = collections.defaultdict(list)
    weight_by_bias = {leaf.bias: leaf for leaf in leaves if leaf.bias}
    for leaf in leaves:
        if len(leaf.path) > depth and leaf.axes:
            branches[weight_by_bias.get(leaf, leaf).path[depth]].append(leaf)
    for branch in branches.values():
        find_stacks(branch, depth + 1)


def _find_stack_axis(leaves: list[LeafInfo], depth: int) -> int | None:
    if any(map(_is_single_layer, leaves)):
        return None
    has_known_rank = any(leaf.rank is not None for leaf in leaves)
    if not has_known_rank and all(len(leaf.shape) < 3 for leaf in leaves):
        return None
    if _have_common_axis(leaves, 0) and (
        has_known_rank or _shapes_indicate_stack(leaves) or _names_indicate_stack(leaves, depth)
    ):
        return 0
    # `nn.scan` can stack along the second axis, which gives scales of (width, layers).
    scales = [leaf.shape for leaf in leaves if leaf.role == "scale" and len(leaf.shape) == 2]
    is_transposed = any(width > layer_count for width, layer_count in scales)
    return 1 if is_transposed and _have_common_axis(leaves, 1) else None


def _have_common_axis(leaves: list[LeafInfo], axis_index: int) -> bool:
    sizes = {leaf.shape[axis_index : axis_index + 1] for leaf in leaves}
    return len(sizes) == 1 and sizes != {()}


def _is_single_layer(leaf: LeafInfo) -> bool:
    if leaf.rank is not None:
        return len(leaf.shape) <= leaf.rank
    if leaf.bias is not None and len(leaf.bias.shape) == 1:
        return True
    return len(leaf.shape) <= 2 and (leaf.role == "embedding" or "kernel" in leaf.name)


def _shapes_indicate_stack(leaves: list[LeafInfo]) -> bool:
    """Whether a vector has more than one axis, and not because its layer's outputs do."""
    pairs = [(leaf.shape, leaf.bias.shape) for leaf in leaves if leaf.bias]
    if any(
        kernels.can_be_stacked(*pair) and kernels.count_rows_by_bias(*pair) is None
        for pair in pairs
    ):
        return True
    paired = {leaf.bias for leaf in leaves}
    vectors = [leaf.shape for leaf in leaves if leaf.role in VECTOR_ROLES and leaf not in paired]
    return any(len(shape) > 1 and shape[-1] > 1 for shape in vectors)


def _names_indicate_stack(leaves: list[LeafInfo], depth: int) -> bool:
    """Whether the names suggest a stack, and no kernel is valid as a single layer."""
    weights = [leaf for leaf in leaves if leaf.role == "weight"]
    if any(_is_unstacked_kernel(leaf, weights) for leaf in weights):
        return False
    name = tokenize_name(leaves[0].path[depth - 1]) if depth else ()
    is_list = any(len(leaf.path) > depth and leaf.path[depth].isdigit() for leaf in leaves)
    if not is_list and (
        name_tokens.MAPPED.intersection(name) or name_tokens.LAYERS.intersection(name[-1:])
    ):
        return True
    if any(len(leaf.shape) < 3 for leaf in leaves):
        return False

    def count_matches(tokens: frozenset[str]) -> int:
        return sum(leaf.name_matches(tokens) for leaf in weights)

    input_count = count_matches(name_tokens.INTO_HEADS)
    is_attention = input_count > 0 and count_matches(name_tokens.OUT_OF_HEADS) > 0
    is_dense = count_matches(name_tokens.DENSE) > count_matches(frozenset({"general"}))
    in_experts = all(
        name_tokens.EXPERTS.intersection(tokenize_name(" ".join(x.path))) for x in leaves
    )
    has_outputs = count_matches(name_tokens.PROJECTION) > 1 and not input_count
    return is_attention or is_dense or in_experts or has_outputs


def _is_unstacked_kernel(leaf: LeafInfo, neighbors: list[LeafInfo]) -> bool:
    if leaf.bias is not None:
        return not kernels.can_be_stacked(leaf.shape, leaf.bias.shape)
    if len(leaf.shape) == 3 and kernels.count_rows_by_heads(leaf, neighbors):
        return True
    return len(leaf.shape) in (3, 4) and kernels.count_rows_by_window(leaf) is not None
