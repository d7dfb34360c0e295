"""Batches that the host reads from a list, a generator or a loader."""

import contextlib
import itertools
import pickle
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gradtransforms.data.arrays import (
    ColumnNames,
    as_arrays,
    compute_checksum,
    count_bytes,
    describe_non_finite_cell,
    get_array_types,
)
from gradtransforms.data.sources import (
    SAMPLE_BATCHES,
    Batches,
    DataSource,
    Segment,
    compute_window_size,
    is_sharded,
    sample_steps,
    shard_batch,
)

MAX_SHAPES = 32
MAX_MEMORY_BYTES = 2**26
_TREE_OVERHEAD_BYTES = 500


class Spool(Sequence[Any]):
    """Batches that will be reread: in memory up to `MAX_MEMORY_BYTES`, and then in a file."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup, self._lock = cleanup, threading.Lock()
        self._file: Any = None
        self._in_memory: list[Any] = []
        self._offsets: list[tuple[int, Any]] = []
        self._byte_count = 0

    def __len__(self) -> int:
        return len(self._in_memory) + len(self._offsets)

    def append(self, batch: Any) -> None:
        self._byte_count += count_bytes(batch) + _TREE_OVERHEAD_BYTES
        if self._byte_count <= MAX_MEMORY_BYTES:
            self._in_memory.append(batch)
            return
        self._file = self._file or self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        leaves, structure = jax.tree.flatten(batch)
        with self._lock:
            self._offsets.append((self._file.seek(0, 2), structure))
            pickle.dump(leaves, self._file, protocol=5)

    def __getitem__(self, index: Any) -> Any:
        if index < len(self._in_memory):
            return self._in_memory[index]
        offset, structure = self._offsets[index - len(self._in_memory)]
        with self._lock:
            self._file.seek(offset)
            return structure.unflatten(pickle.load(self._file))


class BatchConverter:
    """Copies batches to the host. It limits distinct shapes, since each needs a compilation."""

    def __init__(self, name: str, column_names: ColumnNames) -> None:
        self._name, self.column_names = name, dict(column_names)
        self._shapes: set[Any] = set()
        self._shardings: dict[Any, Any] = {}

    def _copy_to_host(self, path: Any, x: Any) -> np.ndarray:
        if is_sharded(x):
            self._shardings[path] = x.sharding
        # A copy, since a loader may write its next batch into the same buffer.
        return np.array(x, jax.dtypes.canonicalize_dtype(x.dtype))

    def restore_sharding(self, batch: Any) -> Any:
        """Shard a traced batch as the loader's batches were sharded."""
        shardings = self._shardings
        return jax.tree.map_with_path(
            lambda k, x: shard_batch(x, shardings[k]) if k in shardings else x, batch
        )

    def __call__(self, batch: Any) -> Any:
        batch = jax.tree.map_with_path(self._copy_to_host, as_arrays(batch, self.column_names))
        self._shapes.add(get_shape_signature(batch))
        if len(self._shapes) > MAX_SHAPES:
            raise ValueError(
                f"The batches of {self._name} have more than {MAX_SHAPES} shapes, and each "
                "needs its own compilation. Pad them to fewer lengths."
            )
        return batch


def get_shape_signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((x.shape, x.dtype) for x in leaves)


def wrap_single_batch(index: int, batch: Any) -> Batches:
    return Batches(np.full(1, index, np.int32), jax.tree.map(lambda x: x[None], batch))


class IterableSource(DataSource):
    """Training batches, read once and in order. Every trial and seed sees the same ones."""

    def __init__(
        self, batches: Iterable[Any], step_count: int, cleanup: contextlib.ExitStack
    ) -> None:
        self.step_count: int = step_count
        self.checksums: list[int] = []
        """The checksum of each batch read so far. A restarted run must get the same batches."""
        self._cleanup, self._convert = cleanup, BatchConverter("data", {})
        self.initial_epochs = [(x, int(getattr(x, "epoch", 0))) for x in _find_shufflers(batches)]
        cleanup.callback(self._set_epoch, 0)
        self._source = batches
        self._batches = self._cycle_batches()
        self._reads_ahead = False
        self.is_reiterable = not isinstance(batches, Iterator)
        """Whether iteration can restart, which a generator's cannot."""
        first = self._read_next_batch(0)
        self._recent, self._read_count = {0: first}, 1
        self.checksums = [compute_checksum(first)]
        self._spool: Spool | None = None
        self._sample = {0: first}
        sample_size = np.clip(MAX_MEMORY_BYTES // max(count_bytes(first), 1), 1, SAMPLE_BATCHES)
        self._sample_size, self._sample_steps = int(sample_size), set[int]()
        self.example = get_array_types(first)
        self._window_size = compute_window_size(count_bytes(first), 64)

    @property
    def is_small(self) -> bool:
        """Whether all the batches would fit in `MAX_MEMORY_BYTES`."""
        return (
            self.step_count * (count_bytes(self.example) + _TREE_OVERHEAD_BYTES) <= MAX_MEMORY_BYTES
        )

    @property
    def column_names(self) -> ColumnNames:
        return self._convert.column_names

    def describe_non_finite_cell(self, seed: int, step: int) -> str | None:
        if step not in self._recent and (self._spool is None or step >= len(self._spool)):
            return None
        cell = describe_non_finite_cell(self._get_batch(step), self.column_names)
        return cell and f"{cell} of batch {step}"

    def _set_epoch(self, offset: int) -> None:
        for shuffler, initial_epoch in self.initial_epochs:
            shuffler.set_epoch(initial_epoch + offset)

    def _cycle_batches(self) -> Iterator[Any]:
        """Iterate over the source repeatedly, until an epoch yields nothing."""
        for epoch in itertools.count():
            self._set_epoch(epoch)
            is_empty = True
            for batch in self._source:
                is_empty = False
                yield batch
            if is_empty:
                return

    def set_expected_checksums(self, checksums: Sequence[int]) -> None:
        """Require the batches to match those that an earlier call trained on."""
        computed, self.checksums = self.checksums, list(checksums)
        for step, actual in enumerate(computed):
            self._verify_checksum(step, actual)

    def retain_sample(self, step_count: int, read_ahead: bool) -> None:
        """Retain the batches that `sample_batches` yields for runs of `step_count` steps.

        With `read_ahead`, an intermediate evaluation also gets those of later steps.
        """
        self._sample_steps.update(sample_steps(step_count, self._sample_size).tolist())
        self._reads_ahead |= read_ahead
        if isinstance(source := self._source, list):
            for step in self._sample_steps - self._sample.keys():
                self._sample[step] = self._convert(source[step % len(source)])
        elif read_ahead:
            self.enable_spooling()

    def enable_spooling(self) -> None:
        """Spool the batches, for a study that will read them more than once."""
        if self._spool is None and len(self._recent) == self._read_count:
            self._spool = Spool(self._cleanup)
            for step in range(self._read_count):
                self._spool.append(self._recent.pop(step))

    def release_batches(self, min_step: int) -> None:
        """Free the batches of the windows that end at or before `min_step`."""
        window_start = min_step - min_step % self._window_size
        for step in [step for step in self._recent if step < window_start]:
            del self._recent[step]

    def skip_batches(self, step: int) -> None:
        """Read, verify and discard the batches before `step`."""
        while self._read_count < step:
            self._advance_stream()
            self.release_batches(min(step, self._read_count))

    def _read_next_batch(self, step: int) -> Any:
        for batch in self._batches:
            return self._convert(batch)
        is_repeated = step < len(self.checksums) or not step
        hint = " A generator yields its batches only once." * is_repeated
        raise ValueError(f"data ran out after {step} batches, but steps={self.step_count}.{hint}")

    def _verify_checksum(self, step: int, actual: int) -> None:
        if step == len(self.checksums):
            self.checksums.append(actual)
        elif self.checksums[step] != actual:
            raise ValueError(
                f"Batch {step} of data differs from the one that this sweep trained on, so the "
                "data cannot be replayed. Pass a re-iterable object that yields the same "
                "batches: a list, gt.minibatches, or a loader whose shuffling is seeded each time."
            )

    def _advance_stream(self) -> None:
        step, batch = self._read_count, self._read_next_batch(self._read_count)
        self._verify_checksum(step, compute_checksum(batch))
        self._read_count += 1
        if self._spool is not None:
            self._spool.append(batch)
            return
        self._recent[step] = batch
        if step in self._sample_steps:
            self._sample[step] = batch

    def _get_batch(self, step: int) -> Any:
        is_released = self._spool is None and step < min(self._recent, default=self._read_count)
        if is_released and self.is_reiterable:
            self._batches, self._recent, self._read_count = self._cycle_batches(), {}, 0
        while self._read_count <= step:
            self._advance_stream()
        if self._spool is None and step not in self._recent:
            raise ValueError(
                f"Cannot restart a run at step {step}: `data` is a one-shot iterator and that "
                "batch was not cached. Pass a list or gt.minibatches."
            )
        return self._recent[step] if self._spool is None else self._spool[step]

    def get_window_size(self, seed_count: int) -> int:
        return self._window_size

    def read_window(self, seeds: Sequence[int], start: int, stop: int) -> list[Segment]:
        batches = {step: self._get_batch(step) for step in range(start, min(stop, self.step_count))}
        stacks: dict[Any, Any] = {}
        segments = []
        for shape, group in itertools.groupby(batches, lambda i: get_shape_signature(batches[i])):
            steps = list(group)
            if shape not in stacks:
                stacks[shape] = [np.zeros((stop - start, *x), dtype) for x, dtype in shape[1:]]
            for step in steps:
                for stack, x in zip(stacks[shape], jax.tree.leaves(batches[step])):
                    stack[step - start] = x
            segments.append(Segment(steps[0], steps[-1] + 1, shape[0].unflatten(stacks[shape])))
        return segments

    def make_batch(self, entry: Any, seed: Any, step: Any, hyperparams: dict[str, Any]) -> Any:
        return self._convert.restore_sharding(entry)

    def sample_batches(self, step_count: int, step: int, has_key: bool) -> Iterable[Batches]:
        for index in sample_steps(step_count, self._sample_size).tolist():
            if index < max(step, 1) or (step and self._reads_ahead):
                batch = self._sample[index] if index in self._sample else self._get_batch(index)
                yield wrap_single_batch(index, batch)

    def compute_checksum(self) -> int:
        return compute_checksum(self._sample[0])


def _find_shufflers(loader: Any) -> list[Any]:
    """Return the parts of a loader that reshuffle only when `set_epoch` is called."""
    attributes = "dataset", "sampler", "batch_sampler"
    parts = [loader, *(getattr(loader, name, None) for name in attributes)]
    return [part for part in parts if hasattr(part, "set_epoch")]


def assert_replayable(batches: Iterable[Any]) -> None:
    """Raise if the first batches differ between iterations, since no checkpoint could resume."""
    if isinstance(batches, Iterator):
        return
    converter = BatchConverter("data", {})
    first, second = (
        [compute_checksum(converter(x)) for x in itertools.islice(batches, 4)] for _ in range(2)
    )
    if first != second:
        raise ValueError(
            "`data` yields different batches each time it is iterated, so `checkpoint` could not "
            "resume. Pass gt.minibatches, or an iterable whose __iter__ seeds its shuffling."
        )
