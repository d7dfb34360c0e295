"""Shuffled epochs over arrays that stay on the device."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gradtransforms.core.validation import validate_int
from gradtransforms.data.arrays import ColumnNames, NonNumericField, align_columns, as_arrays

_ROWS_PER_SHUFFLE = 2**16
"""Short epochs are shuffled many at a time. Stored sweeps depend on this value."""


@dataclasses.dataclass(frozen=True, eq=False)
class Minibatches:
    arrays: Any = dataclasses.field(repr=False)
    rows: int
    batch_size: int
    column_names: ColumnNames = dataclasses.field(default_factory=dict, repr=False)

    def align_columns(self, reference: ColumnNames) -> "Minibatches":
        """Return a copy in which frames have the column order of those in `reference`."""
        column_names = dict(reference)

        def align_leaf(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
            names = self.column_names.get(name := jax.tree_util.keystr(path))
            return x if names is None else align_columns(x, names, name, column_names)

        arrays = jax.tree.map_with_path(align_leaf, self.arrays)
        return dataclasses.replace(self, arrays=arrays, column_names=column_names)

    def indices(self, seed: int, start: int, stop: int) -> np.ndarray:
        """The rows that a seed's steps from `start` up to `stop` train on, one step per line."""
        epoch_count = max(1, _ROWS_PER_SHUFFLE // self.rows)
        size, begin, end = epoch_count * self.rows, start * self.batch_size, stop * self.batch_size
        ordered = np.broadcast_to(np.arange(self.rows, dtype=np.int32), (epoch_count, self.rows))
        shuffles = [
            np.random.default_rng([seed, shuffle_index]).permuted(ordered, axis=1).ravel()
            for shuffle_index in range(begin // size, -(-end // size))
        ]
        requested = np.concatenate(shuffles)[begin % size :][: end - begin]
        return requested.reshape(-1, self.batch_size).copy()  # a view would retain entire epochs


def minibatches(arrays: Any, batch_size: int) -> Minibatches:
    """Data for a `Task`: batches of rows, reshuffled for each epoch and each seed.

    `arrays` is an array, or a tuple or dict of them, with one example per row. Each batch has the
    same structure. A batch may span two epochs, so no row is dropped. A `batch_size` above the
    number of rows gives all of them, and a sweep's column `batch_size` replaces it.
    `.indices(seed, start, stop)` lists the rows of each step.

    >>> data = gt.minibatches((np.zeros((6, 2)), np.ones(6)), 3)
    >>> sorted(data.indices(0, 0, 2).ravel().tolist())
    [0, 1, 2, 3, 4, 5]
    """
    batch_size = validate_int("batch_size", batch_size)
    column_names: ColumnNames = {}
    arrays = as_arrays(arrays, column_names)
    leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(arrays)}
    for path, x in leaves.items():
        if not x.ndim:
            raise TypeError(f"The data at {path} is a single number, not rows of numbers.")
    if not leaves:
        for x in jax.tree.leaves(arrays, is_leaf=lambda x: isinstance(x, NonNumericField)):
            x.raise_type_error()
    lengths = {path: len(x) for path, x in leaves.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The data arrays differ in length: {lengths}.")
    if not (row_count := max(lengths.values(), default=0)):
        raise ValueError("The data is empty.")
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), arrays)
    return Minibatches(arrays, row_count, min(batch_size, row_count), column_names)
