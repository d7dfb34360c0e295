"""The runs that wait for memory, already split into batches."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from gradtransforms.data.streams import IterableSource
from gradtransforms.execution.context import ExecutionContext
from gradtransforms.execution.jobs import TrainingJob
from gradtransforms.execution.run_batch import RunBatch
from gradtransforms.execution.state_store import RunStateStore

_SMALL_BATCHES_BYTES = 2**25
_MAX_SMALL_BATCHES = 32
_BATCHES_PER_WORKER = 2

type _Item = tuple[TrainingJob, np.ndarray]


class JobQueue:
    def __init__(self, context: ExecutionContext, paused: RunStateStore) -> None:
        self._context, self._paused = context, paused
        self._items: collections.deque[_Item] = collections.deque()
        self._is_sorted = True
        self.stream: IterableSource | None = None

    def add_runs(self, job: TrainingJob, members: np.ndarray, first: bool = False) -> None:
        """Queue batches of these runs, each at one step and perhaps of one seed, in trial order."""
        if isinstance(job.algorithm.source, IterableSource):
            self.stream = job.algorithm.source
        steps = np.array([self._paused.get_step(run) for run in job.runs[members].tolist()])
        seeds = job.seeds[members] * (not job.batch_config.mixes_seeds)
        width = job.batch_config.width
        _, keys = np.unique(steps * (seeds.max() + 1) + seeds, return_inverse=True)
        groups = np.split(members[np.argsort(keys, kind="stable")], np.bincount(keys).cumsum()[:-1])
        parts = [group[i : i + width] for group in groups for i in range(0, len(group), width)]
        items = [(job, part) for part in sorted(parts, key=lambda part: part[0])]
        if first:
            self._items.extendleft(reversed(items))
        else:
            self._items.extend(items)
        self._is_sorted = self.stream is None

    def get_first_step(self) -> float:
        return self._get_step(self._items[0]) if self._items else math.inf

    def _get_step(self, item: _Item) -> int:
        job, members = item
        return self._paused.get_step(job.runs[members[0]])

    def load_batches(self, active: Sequence[RunBatch]) -> list[RunBatch]:
        """Return as many further batches as should be in memory beside the `active` ones."""
        if not self._is_sorted:  # a stream releases the data before the lowest step
            self._items = collections.deque(sorted(self._items, key=self._get_step))
            self._is_sorted = True
        batches, byte_count = list(active), sum(_count_batch_bytes(x.job) for x in active)
        while self._items and self._has_capacity(
            len(batches), byte_count := byte_count + _count_batch_bytes(self._items[0][0])
        ):
            job, members = self._items.popleft()
            load = collections.Counter(batch.placement for batch in batches)
            placement = min(self._context.placements, key=load.__getitem__)
            runs = job.runs[members].tolist()
            state = self._paused.get_states(runs) if runs[0] in self._paused else None
            batches.append(self._context.create_batch(job, members, state, placement))
            self._paused.remove_runs(runs)
        return batches[len(active) :]

    def _has_capacity(self, batch_count: int, byte_count: int) -> bool:
        worker_count, memory_budget = self._context.resources
        is_useful = (
            batch_count < _BATCHES_PER_WORKER * worker_count
            or (byte_count <= _SMALL_BATCHES_BYTES and batch_count < _MAX_SMALL_BATCHES)
            or self.stream is not None  # each of its windows should serve as many as fit
        )
        return batch_count < worker_count or (is_useful and byte_count <= memory_budget)


def _count_batch_bytes(job: TrainingJob) -> int:
    return job.batch_config.width * job.algorithm.run_bytes
