"""What a study's runs share: threads, executables, batch widths and data windows."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cachetools
import jax
import numpy as np

from gradtransforms.data.arrays import count_bytes
from gradtransforms.data.sources import Segment
from gradtransforms.execution import batch_width, resource_limits
from gradtransforms.execution.backends import Backend
from gradtransforms.execution.compilation_cache import Compiler
from gradtransforms.execution.compilation_pool import CompilationPool
from gradtransforms.execution.executables import BatchExecutables
from gradtransforms.execution.jobs import BatchConfig, Stage, TrainingJob, Workload
from gradtransforms.execution.placement import Placement
from gradtransforms.execution.run_batch import RunBatch
from gradtransforms.execution.state_store import StackedRunState
from gradtransforms.execution.traced_algorithm import TracedAlgorithm

_WINDOW_CACHE_BYTES = 2**26


class ExecutionContext:
    def __init__(self, backend: Backend, cleanup: contextlib.ExitStack) -> None:
        self.backend, cpu_count = backend, resource_limits.get_cpu_count()
        compilation_pool = CompilationPool(cpu_count)
        self.pool = ThreadPoolExecutor(max(cpu_count, len(backend.placements)))
        # A compilation cannot be interrupted, and nothing needs its result any more.
        cleanup.callback(compilation_pool.shutdown, wait=False, cancel_futures=True)
        cleanup.callback(self.pool.shutdown, cancel_futures=True)
        self._compiler = Compiler(compilation_pool)
        self._executables: dict[
            tuple[TracedAlgorithm, BatchConfig, Placement], BatchExecutables
        ] = {}
        self._used_configs: dict[TracedAlgorithm, list[BatchConfig]] = {}
        self._max_widths: dict[TracedAlgorithm, float] = collections.defaultdict(lambda: math.inf)
        self._pure_algorithms: set[TracedAlgorithm] = set()
        self._windows: Any = cachetools.LRUCache(_WINDOW_CACHE_BYTES, _get_window_cost)

    def register_algorithms(self, algorithms: Collection[TracedAlgorithm]) -> None:
        """Plan resources for these too, or raise `MemoryError` if one of them cannot fit."""
        known = [*self._used_configs, *algorithms]
        run_bytes = max(x.run_bytes for x in known)
        temporary_bytes = min(max(x.step.intermediate_bytes for x in known), 8 * run_bytes)
        self.resources = self.backend.plan_resources(run_bytes, temporary_bytes)
        self.placements = self.backend.placements[: self.resources.worker_count]
        self.worker_bytes = self.resources.memory_budget // self.resources.worker_count
        for algorithm in algorithms:
            self._used_configs.setdefault(algorithm, [])
            for traced in algorithm.traces:
                traced.constants = [
                    self._compiler.deduplicate_constant(x)[0] for x in traced.constants
                ]

    def select_batch_config(
        self, algorithm: TracedAlgorithm, workload: Workload, will_compile: bool = True
    ) -> BatchConfig:
        used, max_width = self._used_configs[algorithm], self._max_widths[algorithm]
        config = batch_width.select_batch_config(
            algorithm, workload, self.resources, used, max_width
        )
        if will_compile and config not in used:
            used.append(config)
        return config

    def assign_batch_config(self, job: TrainingJob, will_compile: bool = True) -> TrainingJob:
        """Keep the job's config if this placement allows it, and otherwise choose one."""
        (width, mixes_seeds), placement = job.batch_config, self.placements[0]
        if width and width % placement.trial_axis_size == 0:
            config = BatchConfig(width, mixes_seeds and placement.can_mix_seeds)
        else:
            config = self.select_batch_config(job.algorithm, job.workload, will_compile)
        return dataclasses.replace(job, batch_config=config)

    def reduce_batch_width(self, job: TrainingJob, width: int) -> TrainingJob | None:
        """Limit the algorithm to this width, and return the job, or None if that is too narrow."""
        if width < self.placements[0].trial_axis_size:
            return None
        self._max_widths[job.algorithm] = min(width, self._max_widths[job.algorithm])
        seed_count = len(np.unique(job.seeds))
        workload = Workload(seed_count, [Stage(math.ceil(len(job.runs) / seed_count), job.stop)])
        return dataclasses.replace(
            job, batch_config=self.select_batch_config(job.algorithm, workload)
        )

    def create_batch(
        self,
        job: TrainingJob,
        members: np.ndarray | None = None,
        resume_state: StackedRunState | None = None,
        placement: Placement | None = None,
    ) -> RunBatch:
        """By default the batch has the job's first run alone, on the first placement."""
        key = job.algorithm, job.batch_config, placement or self.placements[0]
        if key not in self._executables:
            self._executables[key] = BatchExecutables(
                job, key[2], self._compiler, self.worker_bytes
            )
        members = np.zeros(1, int) if members is None else members
        return RunBatch(job, members, self._executables[key], resume_state)

    def assert_pure(self, algorithm: TracedAlgorithm) -> None:
        """Call this once the algorithm is compiling, so that the two overlap."""
        if algorithm not in self._pure_algorithms:
            algorithm.assert_pure()
            self._pure_algorithms.add(algorithm)

    def get_data_window(self, batch: RunBatch, step: int) -> list[Segment]:
        """Return the window that holds this step, on the batch's device."""
        source, placement = batch.job.algorithm.source, batch.placement
        seeds = batch.seeds if source.is_seeded else ()
        size = source.get_window_size(len(seeds))
        start = step - step % size
        key = source, seeds, start, placement, min(start + size, source.step_count)
        if (segments := self._windows.get(key)) is None:
            segments = source.read_window(seeds, start, start + size)
            on_device = {k: placement.put_array(x) for k, x in _get_arrays_by_id(segments).items()}
            self._windows[key] = segments = [
                x._replace(entries=jax.tree.map(lambda array: on_device[id(array)], x.entries))
                for x in segments
            ]
        return segments


def _get_arrays_by_id(segments: list[Segment]) -> dict[int, Any]:
    """Segments of one shape share their arrays."""
    return {id(x): x for x in jax.tree.leaves([segment.entries for segment in segments])}


def _get_window_cost(segments: list[Segment]) -> int:
    """Return a window's bytes, clipped so that the cache holds from 4 to 256 windows."""
    byte_count = count_bytes(_get_arrays_by_id(segments))
    return min(max(byte_count, _WINDOW_CACHE_BYTES // 256), _WINDOW_CACHE_BYTES // 4)
