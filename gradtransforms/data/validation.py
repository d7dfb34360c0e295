"""A validation set, as it was batched, as one batch, or in chunks of rows."""

import abc
import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gradtransforms.data.arrays import ColumnNames, count_bytes, describe_non_finite_cell
from gradtransforms.data.minibatches import Minibatches
from gradtransforms.data.sources import ArraySource, Batches, compute_window_size
from gradtransforms.data.streams import (
    BatchConverter,
    Spool,
    get_shape_signature,
    wrap_single_batch,
)

MAX_VALIDATION_BATCHES = 100_000
_MAX_STACK_SIZE = 1024
_MIN_CHUNK_ROWS = 4
"""JAX traces some operations differently on an axis of length 1."""


class ValidationSet(abc.ABC):
    """The host holds *entries*, which `make_batch` turns into batches in compiled code.

    A row axis of 1 denotes time-major batches: axis 1 of each array, or axis 0 of a vector.
    """

    has_declared_rows: bool
    """Whether the user has declared that rows are examples, as `minibatches` does."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._stacks: dict[tuple[int, ...] | None, Spool] = {}

    @abc.abstractmethod
    def iter_entries(self) -> Iterator[Any]:
        """Yield the entry of each batch, in the user's order."""

    @abc.abstractmethod
    def make_batch(self, entry: Any) -> Any: ...

    @abc.abstractmethod
    def compute_checksum(self) -> int: ...

    @abc.abstractmethod
    def describe_non_finite_cell(self) -> str | None: ...

    @functools.cached_property
    def first_entry(self) -> Any:
        return next(self.iter_entries())

    @functools.cached_property
    def batch_shapes(self) -> list[Any]:
        return list(map(get_shape_signature, self.iter_entries()))

    @property
    def batch_count(self) -> int:
        return len(self.batch_shapes)

    def count_rows(self, axis: int) -> list[int] | None:
        """Return each batch's length along `axis`, or None if they cannot be joined along it."""
        lengths, other_shapes = {}, set()
        for structure, *types in set(self.batch_shapes):
            arrays = [(shape, min(axis, len(shape) - 1)) for shape, _ in types if shape]
            if len(candidates := {shape[index] for shape, index in arrays}) != 1:
                return None
            lengths[structure, *types] = candidates.pop()
            other_shapes.add((structure, *((*x[:index], *x[index + 1 :]) for x, index in arrays)))
        if len(other_shapes) > 1:
            return None
        return [lengths[shape] for shape in self.batch_shapes]

    def get_entry_type(self, axis: int, row_count: int) -> Any:
        """Return the shapes of an entry that has `row_count` rows along `axis`."""

        def resize_leaf(x: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = [row_count if i == min(axis, x.ndim - 1) else n for i, n in enumerate(x.shape)]
            return jax.ShapeDtypeStruct(tuple(shape), x.dtype)

        return jax.tree.map(resize_leaf, self.first_entry)

    def sample_rows(self, axis: int, sample_size: int) -> Any:
        """Return an entry whose rows are spread evenly over the set."""
        lengths = self.count_rows(axis) or []
        indices = np.linspace(0, sum(lengths) - 1, sample_size).round().astype(int)
        parts = []
        for entry, length in zip(self.iter_entries(), lengths):
            if (is_inside := (indices >= 0) & (indices < length)).any():
                parts.append(take_rows(entry, axis, indices[is_inside]))
            indices -= length
        return _join_rows(parts, axis)

    def get_chunk_rows(self, axis: int) -> int:
        """Return the rows of the largest batch, which is known to fit in memory."""
        return max([_MIN_CHUNK_ROWS, *(self.count_rows(axis) or [])])

    def get_batches(self) -> Sequence[Batches]:
        return self._get_stacks(None, self.iter_entries())

    def get_chunks(self, axis: int, chunk_rows: int) -> Sequence[Batches]:
        """Return the rows in order, `chunk_rows` at a time. No chunk has a single row."""
        return self._get_stacks((axis, chunk_rows), self._iter_chunks(axis, chunk_rows))

    def _iter_chunks(self, axis: int, chunk_rows: int) -> Iterator[Any]:
        lengths = self.count_rows(axis) or []
        remaining, buffered, buffer = sum(lengths), 0, []
        for entry, length in zip(self.iter_entries(), lengths):
            buffer.append(entry)
            buffered += length
            while 0 < (size := remaining if remaining < chunk_rows + 2 else chunk_rows) <= buffered:
                joined = _join_rows(buffer, axis)
                yield take_rows(joined, axis, slice(size))
                buffer = [take_rows(joined, axis, slice(size, None))]
                remaining, buffered = remaining - size, buffered - size

    def _get_stacks(self, key: tuple[int, ...] | None, entries: Iterable[Any]) -> Sequence[Batches]:
        """Stack small entries of one shape, since a call for each would cost more than its work."""
        if key not in self._stacks:
            spool = self._stacks[key] = Spool(self._cleanup)
            pending: dict[Any, list[Batches]] = collections.defaultdict(list)
            for index, entry in enumerate(entries):
                stack = pending[shape := get_shape_signature(entry)]
                stack.append(wrap_single_batch(index, entry))
                if len(stack) == compute_window_size(count_bytes(entry), _MAX_STACK_SIZE):
                    spool.append(_join_rows(pending.pop(shape), 0))
            for stack in pending.values():
                spool.append(_join_rows(stack, 0))
        return self._stacks[key]


class ArrayValidationSet(ValidationSet):
    """Rows of arrays on the device. An entry holds row indices."""

    has_declared_rows = True

    def __init__(self, data: Minibatches, cleanup: contextlib.ExitStack) -> None:
        super().__init__(cleanup)
        self._data, self._source = data, ArraySource(data, 1)

    def iter_entries(self) -> Iterator[np.ndarray]:
        indices, size = np.arange(self._data.rows, dtype=np.int32), self._data.batch_size
        return (indices[start : start + size] for start in range(0, len(indices), size))

    # These four need no loop over batches, of which there may be millions.
    @property
    def batch_count(self) -> int:
        return -(-self._data.rows // self._data.batch_size)

    def count_rows(self, axis: int) -> list[int]:
        count, remainder = divmod(self._data.rows, self._data.batch_size)
        return [self._data.batch_size] * count + [remainder] * bool(remainder)

    def sample_rows(self, axis: int, sample_size: int) -> np.ndarray:
        return np.linspace(0, self._data.rows - 1, sample_size).round().astype(np.int32)

    def get_chunks(self, axis: int, chunk_rows: int) -> Sequence[Batches]:
        count, remainder = divmod(self._data.rows, chunk_rows)
        count -= remainder == 1
        full, last = np.split(np.arange(self._data.rows, dtype=np.int32), [count * chunk_rows])
        indices = np.arange(count + 1, dtype=np.int32)
        chunks = [
            Batches(indices[:-1], full.reshape(count, chunk_rows)),
            Batches(indices[-1:], last[None]),
        ]
        return [batches for batches in chunks if batches.entries.size]

    def make_batch(self, entry: Any) -> Any:
        return self._source.make_batch(entry, None, None, {})

    def compute_checksum(self) -> int:
        return self._source.compute_checksum()

    def describe_non_finite_cell(self) -> str | None:
        return describe_non_finite_cell(self._data.arrays, self._data.column_names)


class IterableValidationSet(ValidationSet):
    """Batches of a list, generator or loader, read once so that every evaluation sees the same."""

    has_declared_rows = False

    def __init__(
        self, batches: Iterable[Any], column_names: ColumnNames, cleanup: contextlib.ExitStack
    ) -> None:
        super().__init__(cleanup)
        self._spool, self._converter = Spool(cleanup), BatchConverter("validation", column_names)
        self._checksum = 0
        for index, batch in enumerate(map(self._converter, batches)):
            if index == MAX_VALIDATION_BATCHES:
                raise ValueError(f"validation must end within {index:,} batches.")
            # A sum, because a loader that shuffles still holds the same data.
            self._checksum += sum(
                int(x.ravel().view(np.uint8).sum()) for x in jax.tree.leaves(batch)
            )
            self._spool.append(batch)
        if not self._spool:
            raise ValueError("validation has no batches. A generator yields them only once.")

    def iter_entries(self) -> Iterator[Any]:
        return iter(self._spool)

    def make_batch(self, entry: Any) -> Any:
        return self._converter.restore_sharding(entry)

    def compute_checksum(self) -> int:
        return self._checksum

    def describe_non_finite_cell(self) -> str | None:
        for index, batch in enumerate(self._spool):
            if description := describe_non_finite_cell(batch, self._converter.column_names):
                return f"{description} of batch {index}"
        return None


def take_rows(entry: Any, axis: int, rows: np.ndarray | slice) -> Any:
    def take_leaf_rows(x: np.ndarray) -> np.ndarray:
        return x[*[slice(None)] * min(axis, x.ndim - 1), rows] if x.ndim else x

    return jax.tree.map(take_leaf_rows, entry)


def _join_rows(entries: list[Any], axis: int) -> Any:
    def join_leaves(*parts: np.ndarray) -> np.ndarray:
        if not parts[0].ndim:
            return parts[0]
        joined = np.concatenate(parts, min(axis, parts[0].ndim - 1))
        return joined.astype(jax.dtypes.canonicalize_dtype(joined.dtype), copy=False)

    return jax.tree.map(join_leaves, *entries)
