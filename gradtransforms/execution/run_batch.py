"""The runs of one job that one `vmap` trains together."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.data.sources import Segment
from gradtransforms.data.streams import IterableSource, get_shape_signature
from gradtransforms.execution.compilation_cache import PendingExecutable
from gradtransforms.execution.evaluation.measures import BatchOutputs, Pass
from gradtransforms.execution.executables import BatchExecutables, PerRunArguments
from gradtransforms.execution.jobs import ChunkResult, TrainingJob
from gradtransforms.execution.state_store import StackedRunState, take_run_rows
from gradtransforms.tracing.jaxpr_analysis import INDEX
from gradtransforms.training.hyperparams import select_names
from gradtransforms.training.interface import Arrays


class LoopCall(NamedTuple):
    executable: PendingExecutable
    entries: Any
    stop: int
    repeat_count: int


class Evaluator(NamedTuple):
    executables: list[PendingExecutable]
    compute_metrics: Callable[[Arrays, int, np.ndarray], np.ndarray]
    """From a batch's arrays, its step and the mask of the needed runs, to metrics by run."""


class RunBatch:
    def __init__(
        self,
        job: TrainingJob,
        members: np.ndarray,
        executables: BatchExecutables,
        resume_state: StackedRunState | None = None,
    ) -> None:
        """`members` are indices into the job's runs. They are repeated to fill the width."""
        self.job, self.members, self.executables = job, members, executables
        self.config, self.placement = config, placement = job.batch_config, executables.placement
        self.runs, self.active_mask = job.runs[members], np.ones(len(members), bool)
        self.resume_state = resume_state
        """Kept until the batch has trained, and so is known to fit in memory."""
        self.step = self.chunk_start = 0 if resume_state is None else int(resume_state.steps[0])
        rows = np.resize(np.arange(len(members)), config.width)
        distinct_seeds, seed_indices = np.unique(job.seeds[members], return_inverse=True)
        # A fixed number of seeds, so that all batches of a job share a program.
        seed_count = min(config.width, job.seeds.max() + 1) if config.mixes_seeds else 1
        self.seeds = tuple(np.resize(distinct_seeds, seed_count).tolist())

        def put_argument(values: np.ndarray, template: jax.ShapeDtypeStruct) -> jax.Array:
            values = np.asarray(values[rows if template.shape else 0], template.dtype)
            return placement.put_array(values, template.sharding)

        hyperparams = {name: x[members] for name, x in job.hyperparams.items()}
        arguments = PerRunArguments(hyperparams, job.seeds[members], seed_indices)
        self._arguments = jax.tree.map(put_argument, arguments, executables.argument_types)
        buffer_type = executables.buffer_type
        self._buffer = placement.put_array(np.zeros(buffer_type.shape, buffer_type.dtype))
        self._evaluators: dict[bool, Evaluator] = {}
        self.arrays: Any = None
        if resume_state is not None:
            arrays = jax.tree.map(lambda x: take_run_rows(x, rows), resume_state.arrays)
            arrays = arrays if config.axis else jax.tree.map(lambda x: x[0], arrays)
            types = select_names(executables.array_types, arrays)
            self.arrays = jax.tree.map(
                lambda x, y: placement.put_array(x, y.sharding), arrays, types
            )

    def create_initial_state(self) -> Arrays:
        (create, start), hyperparams = self.executables.get_initializers(), self._arguments[0]
        for_init = select_names(hyperparams, self.job.algorithm.create.examples[0])
        return start(create(for_init, self._arguments.seed), hyperparams)

    def plan_calls(self, segments: Iterable[Segment], stop: int) -> list[LoopCall]:
        calls = []
        for segment in segments:
            end = min(segment.stop, stop)
            remaining = end - max(segment.start, self.step)
            for length in self.executables.loop_lengths:
                if remaining >= (length or 1):
                    repeat_count, remaining = divmod(remaining, length or remaining)
                    executable = self.executables.get_training_loop(segment.entries, length)
                    calls.append(LoopCall(executable, segment.entries, end, repeat_count))
        return calls

    def run_calls(self, calls: list[LoopCall]) -> np.ndarray:
        """Train, and return each step's scalars by run, step and name."""
        start = self.step
        carry = np.int32(start), self.arrays, self._buffer
        for executable, entries, self.step, repeat_count in calls:
            for _ in range(repeat_count):
                carry = executable(carry, self._arguments, entries, np.int32(self.step))
        _, self.arrays, self._buffer = carry
        buffer = np.asarray(self._buffer)
        scalars = buffer[np.arange(start, self.step) % len(buffer)]
        scalars = scalars.reshape(len(scalars), self.config.width, buffer.shape[-1])
        self.resume_state = None
        return scalars[:, : len(self.runs)].swapaxes(0, 1)

    def run_chunk(
        self, calls: list[LoopCall], evaluators: list[Evaluator | None], needs_backup: bool
    ) -> ChunkResult:
        """Train and evaluate in a worker thread. A failure restores the step, and any backup."""
        start, resume_state, backup = self.step, self.resume_state, None
        try:
            with self.placement.activate_context():
                if self.arrays is None:
                    self.arrays = jax.block_until_ready(self.create_initial_state())
                elif needs_backup and resume_state is None:
                    backup = self.arrays  # training donates its input, so it gets the copy
                    shardings = jax.tree.map(lambda x: x.sharding, backup)
                    self.arrays = jax.device_put(backup, shardings, may_alias=False)
                return self._train_and_evaluate(calls, evaluators)
        except BaseException:
            self.step, self.resume_state, self.arrays = start, resume_state, backup
            raise

    def _train_and_evaluate(
        self, calls: list[LoopCall], evaluators: list[Evaluator | None]
    ) -> ChunkResult:
        start, mask, start_time = self.step, self.active_mask, time.perf_counter()
        scalars = self.run_calls(calls)[mask]
        seconds = (time.perf_counter() - start_time) / self.config.width
        non_finite_leaves = np.full(len(scalars), "")
        # An optimizer may skip a batch whose loss is not finite, so the arrays decide.
        is_fatal = self.job.algorithm.functions.is_non_finite_state_fatal
        if calls and (any(evaluators) or (is_fatal and not np.isfinite(scalars[:, -1, 0]).all())):
            non_finite_leaves = self._find_non_finite_leaves()[mask]
        start_time = time.perf_counter()
        metrics, rung_metrics = (
            x and x.compute_metrics(self.arrays, self.step, mask)[mask] for x in evaluators
        )
        evaluation_count = self.config.width * max(1, sum(map(bool, evaluators)))
        timing = seconds, (time.perf_counter() - start_time) / evaluation_count
        outputs = scalars, non_finite_leaves, metrics, rung_metrics
        return ChunkResult(self.job, self.runs[mask], start, self.step, *outputs, *timing)

    def get_evaluator(self, averaged: bool, step: int) -> Evaluator:
        # A stream's sample of training batches may gain shapes as it is read.
        is_streamed = isinstance(self.job.algorithm.source, IterableSource)
        if averaged not in self._evaluators or is_streamed:
            self._evaluators[averaged] = self._build_evaluator(averaged, step)
        return self._evaluators[averaged]

    def _build_evaluator(self, averaged: bool, step: int) -> Evaluator:
        job, algorithm, axis = self.job, self.job.algorithm, self.config.axis
        call_count = -(-job.step_count // job.eval_interval)
        executables = {}
        for measure in algorithm.measures:
            types = measure.empty_totals
            for current in measure.passes:
                for shape, batches in current.get_distinct_batches(job.step_count, step).items():
                    executables[current, shape], outputs = self.executables.get_evaluation_pass(
                        current, averaged, batches, types, call_count
                    )
                if current is not measure.passes[-1]:
                    types = tuple(earlier | new for earlier, new in zip(types, outputs))

        # Not `self`, whose reference cycle would keep its arrays until the next collection.
        placement, functions, run_count = self.placement, algorithm.functions, len(self.runs)
        padding = np.zeros(self.config.width - run_count, bool)
        hyperparams = select_names(self._arguments.hyperparams, functions.function_names)
        arguments = self._arguments._replace(hyperparams=hyperparams)
        sharding = placement.make_abstract_array(INDEX, axis=axis).sharding

        def copy_to_host(x: jax.Array) -> np.ndarray:
            return np.array(x, ndmin=x.ndim + (not axis))

        def compute_metrics(arrays: Arrays, step: int, is_needed: np.ndarray) -> np.ndarray:
            model = functions.select_model(arrays, averaged)
            count = np.int32(functions.get_evaluation_step(step, job.step_count))

            def run_pass(current: Pass, totals: Any) -> BatchOutputs:
                totals = jax.tree.map(
                    lambda x: placement.put_array(x if axis else x[0], sharding), totals
                )
                for batches in current.get_batches(job.step_count, step):
                    executable = executables[current, get_shape_signature(batches)]
                    outputs = executable((model, totals), arguments, count, batches)
                    yield batches.indices, jax.tree.map(copy_to_host, outputs)

            is_needed = np.concatenate([is_needed, padding])
            columns = [x.compute_metrics(run_pass, is_needed) for x in algorithm.measures]
            return np.concatenate([np.zeros((len(is_needed), 0)), *columns], 1)[:run_count]

        return Evaluator(list(executables.values()), compute_metrics)

    def _to_run_rows(self, x: Any) -> np.ndarray:
        return np.asarray(x)[: len(self.runs)] if self.config.axis else np.asarray(x)[None]

    def _find_non_finite_leaves(self) -> np.ndarray:
        """Return for each run a leaf with more non-finite values than at the start, or else ""."""
        select = self.job.algorithm.functions.select_monitored
        leaves = {k: x for k, x in select(self.arrays).items() if x.dtype.kind in "fcV"}
        if not (counts := self._count_non_finite(list(leaves.values())))[self.active_mask].any():
            return np.full(len(self.runs), "")
        initial = select(self.create_initial_state())
        has_more = counts > self._count_non_finite([initial[path] for path in leaves])
        return np.where(has_more.any(1), np.array(list(leaves))[has_more.argmax(1)], "")

    def _count_non_finite(self, leaves: list[Any]) -> np.ndarray:
        rank, backend = len(self.config.axis), self.job.algorithm.backend
        if leaves and not backend.is_cheap_to_fetch(sum(x.nbytes for x in leaves)):
            return self._to_run_rows(self.placement.put_array(_count_on_device(jnp, leaves, rank)))
        leaves = list(map(np.asarray, leaves))
        if all(np.isfinite(x).all() for x in leaves):  # the usual case, and much faster
            return np.zeros((len(self.runs), len(leaves)), int)
        return self._to_run_rows(_count_values(np, leaves, rank))

    def extract_states(self, mask: np.ndarray) -> StackedRunState:
        """Return a copy of the arrays of the runs in `mask`."""
        rows, algorithm = np.flatnonzero(mask), self.job.algorithm
        arrays = algorithm.backend.extract_rows(
            self.arrays, rows, self.config.axis, algorithm.run_bytes
        )
        steps = np.full(len(rows), self.step)
        return StackedRunState(self.runs[rows], steps, arrays, algorithm.functions.specs)


def _count_values(numpy: Any, leaves: list[Any], batch_rank: int) -> Any:
    """Return the number of non-finite values, by run and leaf."""
    counts = [numpy.sum(~numpy.isfinite(x), tuple(range(batch_rank, x.ndim))) for x in leaves]
    return numpy.stack(counts, -1)


_count_on_device = jax.jit(_count_values, static_argnums=(0, 2))
