"""Takes jobs, yields the result of each chunk of steps, and stops runs by ID.

A worker thread trains one `RunBatch` for one chunk. The batch with the lowest step goes next, so
batches share data windows and finish together.
"""

import contextlib
import dataclasses
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtransforms.data.streams import IterableSource
from gradtransforms.execution.backends import Backend
from gradtransforms.execution.compilation_pool import resolve_future
from gradtransforms.execution.context import ExecutionContext
from gradtransforms.execution.executables import BatchExecutables
from gradtransforms.execution.job_queue import JobQueue
from gradtransforms.execution.jobs import ChunkResult, Stage, TrainingJob, Workload
from gradtransforms.execution.run_batch import Evaluator, RunBatch
from gradtransforms.execution.state_store import RunStateStore, StackedRunState
from gradtransforms.training.interface import Arrays

_FIRST_CHUNK_STEPS = 4
_MAX_INLINE_SECONDS = 1e-3
"""A shorter chunk runs in the caller's thread, since a handoff would cost about as much."""


class _Chunk(NamedTuple):
    compilations: list[Future[Any]]
    run: Callable[[], ChunkResult]
    is_inline: bool


class Executor:
    """The methods that take run IDs apply to the runs of the latest result."""

    def __init__(self, backend: Backend, cleanup: contextlib.ExitStack) -> None:
        self.context = ExecutionContext(backend, cleanup)
        self._step_seconds: dict[BatchExecutables, float] = {}
        self._evaluation_seconds: dict[BatchExecutables, float] = {}
        self.submit_jobs([], RunStateStore())

    def submit_jobs(
        self, jobs: Iterable[TrainingJob], paused: RunStateStore, chunk_seconds: float = 0.5
    ) -> None:
        """Replace all earlier jobs. Runs in `paused` resume from there, and others from step 0."""
        self._paused, self._chunk_seconds = paused, chunk_seconds
        self._queue = JobQueue(self.context, paused)
        self._idle: list[RunBatch] = []
        self._busy: dict[Future[ChunkResult], RunBatch] = {}
        self._chunks: dict[RunBatch, _Chunk] = {}
        self._latest: RunBatch | None = None
        # An empty job still settles the width, so that a resumed study chooses as the first did.
        for job in list(map(self.context.assign_batch_config, jobs)):
            if len(job.runs):
                self._queue.add_runs(self._fit_job_to_memory(job), np.arange(len(job.runs)))

    def start_compiling(self, jobs: Iterable[TrainingJob]) -> None:
        """Compile in the background what these jobs would need, without training."""
        self.submit_jobs(jobs, RunStateStore())
        for batch in self._queue.load_batches([]):
            self._prepare_chunk(batch)

    def wait_for_result(
        self, deadline: float = math.inf, dispatch: bool = True
    ) -> ChunkResult | None:
        """Return None once nothing is training. No chunk starts after `deadline`."""
        self._return_latest_batch()
        if self.context.backend.runs_in_lockstep:
            deadline = math.inf  # a clock must not stop one process alone
        while True:
            dispatch = dispatch and time.monotonic() < deadline
            compilations = self._dispatch_chunks() if dispatch else []
            if not (self._busy or compilations):
                return None
            timeout = deadline - time.monotonic() if dispatch and deadline < math.inf else None
            done, _ = wait([*self._busy, *compilations], timeout, FIRST_COMPLETED)
            for future in [x for x in self._busy if x in done]:
                if not self._recover_from_out_of_memory(future):
                    result = future.result()  # a failed batch stays busy, so it is never saved
                    self._latest = batch = self._busy.pop(future)
                    self._record_timing(batch, result)
                    return result

    def _record_timing(self, batch: RunBatch, result: ChunkResult) -> None:
        width, key = batch.config.width, batch.executables
        if step_count := result.stop - result.start:
            self._step_seconds[key] = result.seconds * width / step_count
        if result.metrics is not None:
            self._evaluation_seconds[key] = result.evaluation_seconds * width

    def stop_runs(self, runs: np.ndarray) -> None:
        batch, mask = self._find_runs(runs)
        batch.active_mask = batch.active_mask & ~mask

    def extract_states(self, runs: np.ndarray) -> StackedRunState:
        batch, mask = self._find_runs(runs)
        return batch.extract_states(mask)

    def evaluate_runs(
        self,
        runs: np.ndarray,
        averaged: bool,
        combine: Callable[[Arrays, Arrays], Arrays] | None = None,
    ) -> np.ndarray:
        """Return the metrics of the runs' arrays, or of `combine(initial arrays, their arrays)`."""
        batch, mask = self._find_runs(runs)
        arrays = combine(batch.create_initial_state(), batch.arrays) if combine else batch.arrays
        return batch.get_evaluator(averaged, batch.step).compute_metrics(arrays, batch.step, mask)[
            mask
        ]

    def extract_active_states(self) -> list[StackedRunState]:
        """Return the runs in mid-training, after `wait_for_result` has returned None."""
        return [x.extract_states(x.active_mask) for x in self._idle if x.arrays is not None]

    def _find_runs(self, runs: np.ndarray) -> tuple[RunBatch, np.ndarray]:
        assert self._latest is not None
        return self._latest, np.isin(self._latest.runs, runs)

    def _fit_job_to_memory(self, job: TrainingJob) -> TrainingJob:
        """Reduce the batch width until the compiled step fits, if the backend requires that."""
        context, budget = self.context, 2 * self.context.worker_bytes
        backend, step = context.backend, job.algorithm.step
        while backend.needs_memory_check(step, job.batch_config.width, context.worker_bytes):
            batch = context.create_batch(job)
            batch.step = self._paused.get_step(job.runs[0])
            try:
                self._prepare_chunk(batch)  # so that the other programs compile meanwhile
                entries = context.get_data_window(batch, batch.step)[0].entries
                loop = batch.executables.get_training_loop(
                    entries, batch.executables.loop_lengths[0]
                )
                required_bytes = loop.get_required_bytes()
            except jax.errors.JaxRuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                required_bytes = 2 * budget
            width = job.batch_config.width * budget // max(required_bytes, 1) or 1
            if required_bytes <= budget or not (narrower := context.reduce_batch_width(job, width)):
                break
            job = narrower
        return job

    def _dispatch_chunks(self) -> list[Future[Any]]:
        """Give each idle worker a batch, and return the compilations that batches wait for."""
        context, stream, compilations = self.context, self._queue.stream, []
        self._idle += self._queue.load_batches([*self._idle, *self._busy.values()])
        # A worker may be changing the step of a busy batch.
        steps = [x.step for x in self._idle] + [x.chunk_start for x in self._busy.values()]
        max_step = math.inf
        if stream is not None and steps:
            stream.skip_batches(lowest := int(min(*steps, self._queue.get_first_step())))
            stream.release_batches(lowest)
            max_step = min(steps) + 2 * stream.get_window_size(1)
        for batch in sorted(self._idle, key=lambda batch: batch.step):
            if len(self._busy) >= context.resources.worker_count or batch.step >= max_step:
                break
            busy_placements = [x.placement for x in self._busy.values()]
            if not context.backend.can_start_chunk(batch.placement, busy_placements):
                continue
            if batch not in self._chunks:
                self._chunks[batch] = self._prepare_chunk(batch)
            pending = [future for future in self._chunks[batch].compilations if not future.done()]
            if pending and not context.backend.runs_in_lockstep:  # all must pick the same batch
                compilations += pending
                continue
            self._idle.remove(batch)
            _, run, is_inline = self._chunks.pop(batch)
            future = resolve_future(Future(), run) if is_inline else context.pool.submit(run)
            self._busy[future] = batch
            if isinstance(source := batch.job.algorithm.source, IterableSource):  # prefetch
                size = source.get_window_size(1)
                if (next_start := (batch.chunk_start // size + 1) * size) < batch.job.stop:
                    context.get_data_window(batch, next_start)
        return compilations

    def _compute_chunk_end(self, batch: RunBatch, window_end: int) -> int:
        """Chunk lengths are powers of two, so that batches stop at the same steps."""
        job, backend = batch.job, self.context.backend
        seconds = self._step_seconds.get(
            batch.executables, self._chunk_seconds / _FIRST_CHUNK_STEPS
        )
        seconds = backend.select_step_seconds(job.algorithm.step, batch.config.width, seconds)
        length = min(max(self._chunk_seconds / max(seconds, 1e-9), 1), batch.config.max_chunk_steps)
        strides = 2 ** int(math.log2(length)), job.eval_interval if job.is_evaluated else job.stop
        return min(job.stop, window_end, *((batch.step // n + 1) * n for n in strides))

    def _prepare_chunk(self, batch: RunBatch) -> _Chunk:
        job, context = batch.job, self.context
        segments = context.get_data_window(batch, batch.step) if batch.step < job.stop else []
        stop = self._compute_chunk_end(batch, segments[-1].stop) if segments else batch.step
        if len(batch.executables.loop_lengths) > 1:
            batch.plan_calls(segments[:1], job.stop)  # compiles what longer chunks will call
        batch.chunk_start, calls = batch.step, batch.plan_calls(segments, stop)
        executables = [call.executable for call in calls]
        if batch.arrays is None:
            executables += batch.executables.get_initializers()
        evaluators: list[Evaluator | None] = [None, None]
        if stop > batch.step and job.evaluates_at(stop):
            evaluators[0] = batch.get_evaluator(job.averaged, stop)
        elif job.is_evaluated and batch.arrays is None:
            batch.get_evaluator(job.averaged, 0)  # compiles while the batch trains
        if job.is_evaluated and stop == job.stop < job.step_count:
            evaluators[1] = batch.get_evaluator(True, stop)
        executables += [x for evaluator in filter(None, evaluators) for x in evaluator.executables]
        context.assert_pure(job.algorithm)
        can_halve = batch.config.width // 2 >= batch.placement.trial_axis_size
        needs_backup = can_halve and context.backend.needs_backup(self._queue.stream is not None)
        run = functools.partial(batch.run_chunk, calls, evaluators, needs_backup)
        seconds = self._evaluation_seconds.get(batch.executables, math.inf)
        seconds += self._step_seconds.get(batch.executables, math.inf) * (stop - batch.step)
        return _Chunk([x.future for x in executables], run, seconds < _MAX_INLINE_SECONDS)

    def _return_latest_batch(self) -> None:
        batch, self._latest = self._latest, None
        if batch is not None and batch.active_mask.any():
            self._idle.append(batch)
            if not batch.active_mask.all() and batch.active_mask.sum() <= batch.config.width / 2:
                self._compact_batches(batch.job, batch.step)

    def _compact_batches(self, job: TrainingJob, step: int) -> None:
        """Regroup the runs of partly stopped batches, if that leaves less padding."""
        context, width = self.context, job.batch_config.width
        peers = [x for x in self._idle if x.job is job and x.step == step]
        peers = [x for x in peers if x.active_mask.sum() < width]
        members = np.sort(np.concatenate([x.members[x.active_mask] for x in peers]))
        counts = np.unique(job.seeds[members], return_counts=True)[1]
        # Other batches keep the other workers busy, so plan as if there were more of these runs.
        other_count = len(self._idle) + len(self._busy) - len(peers)
        trial_count = int(counts.max()) * min(other_count + 1, context.resources.worker_count)
        workload = Workload(len(counts), [Stage(trial_count, job.stop - step)])
        config = context.select_batch_config(job.algorithm, workload, will_compile=False)
        sizes = [len(members)] if config.mixes_seeds else counts.tolist()
        if sum(math.ceil(x / config.width) for x in sizes) * config.width < len(peers) * width:
            for peer in peers:
                self._paused.add_states(peer.extract_states(peer.active_mask))
                self._idle.remove(peer)
                self._chunks.pop(peer, None)
            if context.select_batch_config(job.algorithm, workload) != job.batch_config:
                job = dataclasses.replace(job, batch_config=config)
            self._queue.add_runs(job, members, first=True)

    def _recover_from_out_of_memory(self, future: Future[ChunkResult]) -> bool:
        """If that is the failure, requeue the runs at half the width, from the chunk's start."""
        batch, error = self._busy[future], future.exception()
        if error is None or not _is_out_of_memory(error):
            return False
        if not (narrower := self.context.reduce_batch_width(batch.job, batch.config.width // 2)):
            return False
        del self._busy[future]
        traceback.clear_frames(error.__traceback__)  # their locals hold device memory
        self._requeue_batch(batch, narrower)
        return True

    def _requeue_batch(self, batch: RunBatch, job: TrainingJob) -> None:
        if batch.resume_state is not None:
            self._paused.add_states(batch.resume_state)
        elif batch.arrays is not None:
            self._paused.add_states(batch.extract_states(batch.active_mask))
        batch.arrays = None
        self._queue.add_runs(job, batch.members[batch.active_mask], first=True)


def _is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)
