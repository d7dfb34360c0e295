"""A gradient or update that stores only the indexed rows of a table."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from gradtransforms.core.precision import get_compute_dtype, is_inexact, is_low_precision

_MAX_INDEX = np.iinfo(np.int32).max


def _raise_not_a_key(*_: object) -> NoReturn:
    raise TypeError("The indices of SparseRows are not a random key.")


# Indices must be a pytree leaf to cross `jit`, and optax does arithmetic on every leaf. JAX's one
# public dtype that rejects arithmetic is the random key, and its errors print the tag.
_INDEX_DTYPE_IMPL = define_prng_impl(
    key_shape=(1,),
    seed=_raise_not_a_key,
    split=_raise_not_a_key,
    random_bits=_raise_not_a_key,
    fold_in=_raise_not_a_key,
    name="sparse_rows",
    tag="SparseRows indices: put gradtransforms.densify() before this step",
)


@jax.tree_util.register_pytree_node_class
class SparseRows:
    """A table that is zero except that `values[i]` is added to row `indices[i]`.

    Repeated indices add up. An index that is negative or past the last row is padding: it and its
    values are ignored.

    Args:
        indices: integers of any shape.
        values: an array of shape `indices.shape + table.shape[1:]`.

    >>> rows = gt.SparseRows([2, 0, 2, -1], [1.0, 5.0, 1.0, 9.0])
    >>> rows.to_dense(3).tolist()
    [5.0, 0.0, 2.0]
    """

    __array_ufunc__ = None  # makes `numpy_table + rows` call `__radd__`

    def __init__(self, indices: Any, values: Any) -> None:
        if not isinstance(indices, jax.Array):
            indices = np.asarray(indices, None if np.size(indices) else np.int32)
        if not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError(f"SparseRows needs integer indices, but they are {indices.dtype}.")
        self.values = jnp.asarray(values)
        if self.values.shape[: indices.ndim] != indices.shape:
            raise ValueError(
                f"SparseRows needs one row of values for each index, but the indices have shape "
                f"{indices.shape} and the values {self.values.shape}."
            )
        if not indices.ndim:  # optax's links treat axis 0 of a leaf as the row axis
            indices, self.values = indices[None], self.values[None]
        if indices.dtype.itemsize > 4:  # a plain cast would wrap a huge index onto a valid row
            indices = indices.clip(-1 if indices.dtype.kind == "i" else 0, _MAX_INDEX)
        # Stored inverted, so that `zeros_like` of this tree is all padding and not all row 0.
        bits = jnp.asarray(~indices.astype(np.int32).astype(np.uint32))
        self._indices = jax.random.wrap_key_data(bits[..., None], impl=_INDEX_DTYPE_IMPL)

    @property
    def indices(self) -> jax.Array:
        return ~jax.random.key_data(self._indices)[..., 0].astype(jnp.int32)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.values.shape[self._indices.ndim :]

    def replace_values(self, values: jax.Array) -> "SparseRows":
        return self.tree_unflatten(None, (values, self._indices))

    def merged(self, rows: int | None = None) -> "SparseRows":
        """The same table with flat, distinct indices, and padding in place of repeats."""
        indices, rows = self.indices.ravel(), _MAX_INDEX if rows is None else rows
        is_valid = (indices >= 0) & (indices < rows)
        indices = jnp.where(is_valid, indices, _MAX_INDEX)
        # `jnp.unique` sorts pairs, which on a CPU takes longer than the rest of the step.
        sorted_indices = jax.lax.sort(indices, is_stable=False)
        segment_ids = jnp.searchsorted(sorted_indices, indices)
        is_repeat = (sorted_indices == jnp.roll(sorted_indices, 1)) & (jnp.arange(indices.size) > 0)
        distinct = jnp.where(is_repeat, _MAX_INDEX, sorted_indices)
        values = self.values.reshape(indices.size, *self.row_shape)
        values = values.astype(get_compute_dtype(self.dtype))
        sums = jax.ops.segment_sum(values, jnp.where(is_valid, segment_ids, -1), indices.size)
        return SparseRows(distinct, sums)

    def to_dense(self, rows: int) -> jax.Array:
        """The table itself, with `rows` rows."""
        zeros = jnp.zeros((rows, *self.row_shape), get_compute_dtype(self.dtype))
        return (zeros + self).astype(self.dtype)

    def __radd__(self, table: ArrayLike) -> jax.Array:
        """Add the rows to a table. `optax.apply_updates` relies on this."""
        table = jnp.asarray(table)
        if not table.ndim or table.shape[1:] != self.row_shape:
            raise ValueError(f"Rows of shape {self.row_shape} do not fit a {table.shape} table.")
        if not is_inexact(table.dtype) or (self.dtype.kind == "c" != table.dtype.kind):
            raise TypeError(f"Rows of {self.dtype} cannot be added to a table of {table.dtype}.")
        if not is_low_precision(table.dtype):
            values = self.values.astype(table.dtype)
            return table.at[self.indices].add(values, mode="drop", wrap_negative_indices=False)
        # Round once, as a dense sum does. A 16-bit scatter would round at each repeat of a row.
        rows = self.merged(len(table))
        indexed_rows = table.at[rows.indices]
        sums = indexed_rows.get(mode="clip").astype(rows.dtype) + rows.values
        return indexed_rows.set(sums.astype(table.dtype), mode="drop")

    def tree_flatten(self) -> tuple[tuple[jax.Array, jax.Array], None]:
        # `optax.inject_hyperparams` casts its hyperparameters to the dtype of the first leaf.
        return (self.values, self._indices), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[jax.Array, jax.Array]) -> "SparseRows":
        rows = object.__new__(cls)
        rows.values, rows._indices = children
        return rows

    def __reduce__(self) -> tuple[type, tuple[jax.Array, jax.Array]]:
        return SparseRows, (self.indices, self.values)

    def __repr__(self) -> str:
        indices = self.indices if isinstance(self._indices, jax.Array) else self._indices
        return f"SparseRows(indices={indices!r}, values={self.values!r})"
