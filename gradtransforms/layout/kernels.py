"""Infers which axes of one layer's kernel are its outputs.

Each `count_rows_by_` function returns the number of leading axes that form the matrix's rows, or
None if its heuristic does not apply. The other axes form the columns.
"""

import math
from collections.abc import Sequence
from typing import Literal

from gradtransforms.layout import name_tokens
from gradtransforms.layout.leaf_info import LeafInfo

Shape = tuple[int, ...]
_MAX_WINDOW_SIZE = 11


def count_rows_by_bias(weight: Shape, bias: Shape, prefer_first: bool = False) -> int | None:
    """A bias has the shape of the outputs, which Flax puts last and PyTorch first."""
    outputs = bias
    while len(outputs) > 1 and outputs[0] == 1:
        outputs = outputs[1:]
    ends_with_bias = len(outputs) < len(weight) and weight[-len(outputs) :] == outputs
    starts_with_bias = len(weight) > 1 and weight[0] == bias[0] == math.prod(bias)
    if starts_with_bias and (prefer_first or not ends_with_bias):
        return 1
    return len(weight) - len(outputs) if ends_with_bias else None


def can_be_stacked(weight: Shape, bias: Shape) -> bool:
    """Whether a weight and its bias could be stacks along their first axes."""
    if len(weight) < 3 or len(bias) < 2 or weight[0] != bias[0]:
        return False
    if len(weight) > 3 and len(bias) == 2 and 1 < bias[1] in (weight[2], weight[-2]):
        return True  # transposed convolutions, whose outputs are the inner channel axis
    weight, bias = weight[1:], bias[1:]
    return count_rows_by_bias(weight, bias) is not None or can_be_stacked(weight, bias)


def count_rows_by_heads(leaf: LeafInfo, neighbors: Sequence[LeafInfo]) -> int | None:
    """Flax projects into heads by (in, heads, size), and out of them by (heads, size, out)."""
    shape = leaf.shape
    kernels = (x for x in neighbors if x.role == "weight" and len(x.axes) == 3)
    if len(shape) == 3 and leaf.name_matches(name_tokens.OUT_OF_HEADS):
        input_shapes = (x.shape for x in kernels if x.name_matches(name_tokens.INTO_HEADS))
        if shape[0] * shape[1] == shape[2] or any(x[1:] == shape[:2] for x in input_shapes):
            return 2
    if len(shape) in (3, 4) and leaf.name_matches(name_tokens.INTO_HEADS):
        if shape[0] == shape[-2] * shape[-1]:
            return 1
        # Keys and values may have fewer heads than the output, or another input.
        output_shapes = (x.shape for x in kernels if x.name_matches(name_tokens.OUT_OF_HEADS))
        for head_count, head_size, output_size in output_shapes:
            if head_size == shape[-1] and (head_count == shape[-2] or output_size == shape[0]):
                return 1
    return None


def count_rows_by_window(leaf: LeafInfo, is_unstacked: bool = False) -> int | None:
    """A convolution's window comes first in Flax, and last in PyTorch.

    A non-square window may be a stack of square ones, unless `is_unstacked`.
    """
    shape, is_flax = leaf.shape, "kernel" in leaf.name
    first, last = shape[:-2], shape[2:]
    if leaf.name_matches(name_tokens.CONVOLUTION):
        fits_first, fits_last = (is_unstacked or len(set(x) - {1}) < 2 for x in (first, last))
        position = _locate_window(leaf)
        if position == "first" and fits_first:
            return len(shape) - 1
        return 1 if position == "last" and fits_last else None

    def is_window(sizes: Shape) -> bool:
        is_small_square = len(sizes) > 1 and len(set(sizes)) == 1 and sizes[0] <= _MAX_WINDOW_SIZE
        return is_small_square and (is_flax or sizes[0] % 2 == 1)

    if is_window(last) and not is_flax and ("weight" in leaf.name or not is_window(first)):
        return 1
    return len(shape) - 1 if is_window(first) else None


def _locate_window(leaf: LeafInfo) -> Literal["first", "last"] | None:
    """Return the end of a convolution's shape that holds its window, or None if the votes tie."""
    first, last = leaf.shape[:-2], leaf.shape[2:]

    def is_square(sizes: Shape) -> bool:
        return len(sizes) > 1 and len(set(sizes) - {1}) < 2

    # Each vote is 1 for "first", -1 for "last" and 0 if it does not apply.
    first_size, last_size = max(first, default=1), max(last, default=1)
    size_vote = (first_size < last_size) - (first_size > last_size)
    square_vote = is_square(first) - is_square(last)
    if "kernel" in leaf.name:
        is_contradicted = size_vote == square_vote == -1 and first_size > _MAX_WINDOW_SIZE
        return None if is_contradicted else "first"
    name_vote = ("w" in leaf.name) - ("weight" in leaf.name)  # Haiku's and PyTorch's
    total = size_vote + square_vote + name_vote
    return None if total == 0 else "first" if total > 0 else "last"


def has_name_shape_conflict(leaf: LeafInfo, row_axis_count: int) -> bool:
    """Whether a kernel's name contradicts the window position inferred from its shape."""
    is_named = not name_tokens.WEIGHT.isdisjoint(leaf.name)
    return is_named and _locate_window(leaf) != ("last" if row_axis_count == 1 else "first")


def find_transposed_outputs(leaf: LeafInfo) -> int | None:
    """Return the index in `leaf.shape` of a transposed convolution's outputs, if it is one.

    Its channel axes are swapped, so the outputs are next to the window.
    """
    shape = leaf.shape
    if len(shape) < 3:
        return None
    if getattr(leaf.module, "transpose_kernel", False):
        return len(shape) - 2
    if leaf.bias is None or len(leaf.bias.shape) != 1:
        return None
    (output_count,) = leaf.bias.shape
    position = _locate_window(leaf)
    if position == "first" and shape[-2] == output_count != shape[-1]:
        return len(shape) - 2 if "kernel" in leaf.name or shape[0] != output_count else None
    is_swapped = shape[1] == output_count != shape[0]
    if position == "last" and is_swapped and ("weight" in leaf.name or shape[-1] != output_count):
        return 1
    return None


def count_rows_by_bias_and_window(leaf: LeafInfo, bias: Shape) -> int | None:
    """Apply `count_rows_by_bias`. If the bias fits both ends of the kernel, the window decides."""
    shape = leaf.shape
    if bias == shape[:1] == shape[-1:] and (position := _locate_window(leaf)):
        return len(shape) - 1 if position == "first" else 1
    return count_rows_by_bias(shape, bias, prefer_first="weight" in leaf.name)


def is_two_axis_filter(leaf: LeafInfo) -> bool:
    """Whether this is a convolution of shape (window, channels), or its transpose."""
    if len(leaf.shape) != 2 or leaf.name_matches(name_tokens.PROJECTION | name_tokens.GRAPH):
        return False
    window, channel_count = sorted(leaf.shape)
    is_window = window <= _MAX_WINDOW_SIZE and window < channel_count
    return is_window and leaf.name_matches(name_tokens.FILTER)


def has_one_input_channel(leaf: LeafInfo, row_axis_count: int) -> bool:
    """Whether this kernel, with `row_axis_count` row axes, has a window and one input channel."""
    shape = leaf.shape
    if len(shape) < 3 or (leaf.bias is not None and len(leaf.bias.shape) > 1):
        return False
    if row_axis_count == len(shape) - 1:
        return shape[-2] == 1 and math.prod(shape[:-2]) > 1 and shape[-1] > 1
    return shape[1] == 1 and math.prod(shape[2:]) > 1 and shape[0] > 1
