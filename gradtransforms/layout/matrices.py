"""Views an array of any layout as a stack of matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.core.pytree_dataclass import PyTreeDataclass, static


class MatrixAxes(PyTreeDataclass):
    """Which axes of a leaf form a matrix's rows and columns. Any others index separate matrices.

    By default the last axis is the columns and all others are the rows. With `rows=()` each matrix
    is a single row.

    >>> stacked_layers = gt.MatrixAxes(rows=1, columns=2)
    >>> equinox_convolution = gt.MatrixAxes(rows=0, columns=(1, 2, 3))
    """

    rows: int | Sequence[int] | None = static(default=None)
    columns: int | Sequence[int] = static(default=-1)

    def __post_init__(self) -> None:
        for name, axes in list(vars(self).items()):
            if axes is None and name == "rows":
                continue
            axis_array = np.atleast_1d(axes)
            has_no_rows = name == "rows" and not axis_array.size
            if axis_array.ndim > 1 or (axis_array.dtype.kind not in "iu" and not has_no_rows):
                raise TypeError(f"{name} must be an axis or a sequence of axes, but is {axes!r}.")
            vars(self)[name] = tuple(axis_array.tolist())

    def groups(self, ndim: int) -> tuple[list[int], list[int], list[int]]:
        """The axes of the stack, of the rows and of the columns, in an array with `ndim` axes."""
        named_axes = [list(np.atleast_1d(axes)) for axes in (self.rows or (), self.columns)]
        has_too_few_axes = ndim < 2 and self.rows != ()
        is_out_of_range = any(not -ndim <= axis < ndim for axes in named_axes for axis in axes)
        if has_too_few_axes or is_out_of_range:
            raise ValueError(f"an array with {ndim} axes is not a matrix under {self}.")
        rows, columns = ([int(axis) % ndim for axis in axes] for axes in named_axes)
        others = [axis for axis in range(ndim) if axis not in rows + columns]
        if len(set(rows + columns)) < len(rows + columns):
            raise ValueError(f"{self} names an axis twice.")
        return ([], others, columns) if self.rows is None else (others, rows, columns)

    def stack_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """(matrices, rows, columns) for an array of this shape."""
        return tuple(math.prod(shape[axis] for axis in axes) for axes in self.groups(len(shape)))

    def map(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Apply a function on stacks of matrices to `x`, and restore its layout."""
        stack = reshape_to_matrices(self, x).reshape(self.stack_shape(x.shape))
        return reshape_from_matrices(self, function(stack), x.shape)


def reshape_to_matrices(axes: MatrixAxes, x: jax.Array) -> jax.Array:
    """Reshape `x` to (*stack, rows, columns). Stack axes are not merged, so stay sharded."""
    stack, rows, columns = axes.groups(x.ndim)
    transposed = jnp.transpose(x, stack + rows + columns)
    return transposed.reshape(*transposed.shape[: len(stack)], *axes.stack_shape(x.shape)[1:])


def reshape_from_matrices(
    axes: MatrixAxes, matrices: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """Invert `reshape_to_matrices` for an array of `shape`."""
    order = [axis for group in axes.groups(len(shape)) for axis in group]
    transposed = matrices.reshape([shape[axis] for axis in order])
    return jnp.transpose(transposed, np.argsort(order).tolist())


def vmap_over_stack(
    function: Callable[..., Any], matrices: jax.Array, *others: chex.ArrayTree
) -> chex.ArrayTree:
    """Map `function` over the stack axes of `matrices`, which `others` share."""
    for _ in matrices.shape[:-2]:
        function = jax.vmap(function)
    return function(matrices, *others)
