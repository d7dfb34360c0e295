"""Sources of each step's batch.

The host sends the device one *entry* for each step, such as row indices, and compiled code converts
it to the batch. Entries are transferred one *window* of steps at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import cachetools
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gradtransforms.core.validation import validate_int
from gradtransforms.data import keys
from gradtransforms.data.arrays import ColumnNames, compute_checksum, describe_non_finite_cell
from gradtransforms.data.minibatches import Minibatches

SAMPLE_BATCHES = 256
"""The maximum number of batches on which the training loss of a model is measured."""
_WINDOW_BYTES = 2**22
_SHUFFLE_CACHE_BYTES = 2**26


class Segment(NamedTuple):
    """Steps of a window whose batches have one shape. Entry i is for the window's step i."""

    start: int
    stop: int
    entries: Any


class Batches(NamedTuple):
    """Batches of one shape to evaluate on, with one item for each along every leading axis."""

    indices: np.ndarray
    entries: Any


def compute_window_size(step_bytes: int, max_count: int) -> int:
    """Return a power of two, so that windows of different lengths nest."""
    return min(max_count, 2 ** max(0, (_WINDOW_BYTES // max(step_bytes, 1)).bit_length() - 1))


def sample_steps(step_count: int, max_count: int = SAMPLE_BATCHES) -> np.ndarray:
    """Return step 0 and random others. Even spacing could alias with the epoch length."""
    size = min(step_count, max_count) - 1
    later_steps = np.random.default_rng(0).choice(step_count - 1, size, replace=False)
    return np.append(0, 1 + np.sort(later_steps)).astype(np.int32)


class DataSource:
    """The base class, for a task with no data: every batch is None."""

    hyperparam_names: tuple[str, ...] = ()
    """The hyperparameters that this source consumes."""
    is_seeded = False
    """Whether entries differ by seed. A window's second axis then indexes seeds."""
    step_count: float = math.inf
    """The maximum number of batches to read."""
    example: Any = None
    """The shapes of the first entry."""

    @property
    def column_names(self) -> ColumnNames:
        return {}

    def describe_non_finite_cell(self, seed: int, step: int) -> str | None:
        """Return the value and location of a NaN or infinity in this step's batch."""
        return None

    def with_hyperparams(self, hyperparams: dict[str, Any]) -> "DataSource":
        return self

    def get_window_size(self, seed_count: int) -> int:
        """Return the number of steps in a window for `seed_count` seeds."""
        return 2048

    def read_window(self, seeds: Sequence[int], start: int, stop: int) -> list[Segment]:
        return [Segment(start, stop, None)]

    def make_batch(self, entry: Any, seed: Any, step: Any, hyperparams: dict[str, Any]) -> Any:
        return None

    def sample_batches(self, step_count: int, step: int, has_key: bool) -> Iterable[Batches]:
        """Return the batches on which to measure the training loss, which may take a key."""
        count = int(np.clip(step_count // 4, 16, SAMPLE_BATCHES)) if has_key else 1
        return [Batches(sample_steps(step_count, count), None)]

    def compute_checksum(self) -> int | None:
        return None


class FunctionSource(DataSource):
    """Batches that a function generates inside the compiled loop."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def make_batch(self, entry: Any, seed: Any, step: Any, hyperparams: dict[str, Any]) -> Any:
        key = keys.make_step_key(seed, keys.DATA, step)
        return self._function(key, step, hyperparams=hyperparams, seed=seed)

    def sample_batches(self, step_count: int, step: int, has_key: bool) -> Iterable[Batches]:
        return super().sample_batches(step_count, step, has_key=True)


class ArraySource(DataSource):
    """Rows of device arrays. They are shuffled on the host, since a shuffle compiles slowly."""

    hyperparam_names = ("batch_size",)
    is_seeded = True

    def __init__(self, data: Minibatches, seed_count: int) -> None:
        self._data, self._seed_count = data, seed_count
        self.example = jax.ShapeDtypeStruct((data.batch_size,), np.int32)
        self._resized: dict[int, ArraySource] = {}
        self._sample: Batches | None = None
        self._shuffle_cache = cachetools.LRUCache[tuple[int, int], np.ndarray](seed_count)
        # One shuffle of a long epoch serves many windows, within each seed's share of the cache.
        step_count = min(data.rows, _SHUFFLE_CACHE_BYTES // (4 * seed_count)) // data.batch_size
        self._cached_step_count = 2 ** max(0, step_count.bit_length() - 1)

    def with_hyperparams(self, hyperparams: dict[str, Any]) -> DataSource:
        if "batch_size" not in hyperparams:
            return self
        size = min(validate_int("batch_size", hyperparams["batch_size"]), self._data.rows)
        if size not in self._resized:
            resized = dataclasses.replace(self._data, batch_size=size)
            self._resized[size] = ArraySource(resized, self._seed_count)
        return self._resized[size]

    def get_window_size(self, seed_count: int) -> int:
        return compute_window_size(4 * seed_count * self._data.batch_size, 1024)

    def read_window(self, seeds: Sequence[int], start: int, stop: int) -> list[Segment]:
        rows = [self._get_indices(seed, start, stop) for seed in seeds]
        return [Segment(start, stop, np.stack(rows, axis=1))]

    def _get_indices(self, seed: int, start: int, stop: int) -> np.ndarray:
        if stop - start >= self._cached_step_count:
            return self._data.indices(seed, start, stop)
        offset = start % self._cached_step_count
        if (key := (seed, start - offset)) not in self._shuffle_cache:
            self._shuffle_cache[key] = self._data.indices(*key, key[1] + self._cached_step_count)
        return self._shuffle_cache[key][offset : offset + stop - start]

    def make_batch(self, entry: Any, seed: Any, step: Any, hyperparams: dict[str, Any]) -> Any:
        if len(entry) == self._data.rows:
            return self._data.arrays
        return jax.tree.map(lambda x: _take_rows(x, entry), self._data.arrays)

    def sample_batches(self, step_count: int, step: int, has_key: bool) -> Iterable[Batches]:
        if self._sample is None:
            count = int(np.clip(-(-self._data.rows // self._data.batch_size), 1, SAMPLE_BATCHES))
            count = max(count, 16 * has_key)
            rows = self._data.indices(0, 0, count)
            self._sample = Batches(np.arange(count, dtype=np.int32), rows)
        return [self._sample]

    @property
    def column_names(self) -> ColumnNames:
        return self._data.column_names

    @functools.cached_property
    def _is_finite(self) -> bool:
        return describe_non_finite_cell(self._data.arrays, {}) is None

    def describe_non_finite_cell(self, seed: int, step: int) -> str | None:
        if self._is_finite:
            return None
        rows = self._data.indices(seed, step, step + 1)[0]
        return describe_non_finite_cell(self._data.arrays, self.column_names, rows)

    def compute_checksum(self) -> int:
        return compute_checksum((self._data.arrays, self._data.batch_size))


def _take_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    if not is_sharded(x):
        return x.at[rows].get(**options)
    sharding = cast(NamedSharding, x.sharding)
    if sharding.mesh.explicit_axes:
        options["out_sharding"] = _get_batch_spec(len(rows), sharding)
    return shard_batch(x.at[rows].get(**options), sharding)


def is_sharded(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.sharding.is_fully_replicated


def _get_batch_spec(row_count: int, sharding: NamedSharding) -> PartitionSpec:
    """Return the data's spec, with axis 0 replicated if `row_count` is not divisible."""
    axes = jax.tree.leaves(sharding.spec[0])
    shard_count = math.prod(sharding.mesh.shape[axis] for axis in axes)
    return PartitionSpec(None, *sharding.spec[1:]) if row_count % shard_count else sharding.spec


def shard_batch(batch: jax.Array, sharding: NamedSharding) -> jax.Array:
    if jax.sharding.get_abstract_mesh().empty:
        return batch
    return apply_sharding_constraint(batch, _get_batch_spec(len(batch), sharding))


def apply_sharding_constraint(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Shard a traced array on the current mesh, whether that is automatic or explicit."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.sharding.reshard(x, spec)
    return jax.lax.with_sharding_constraint(x, spec)
