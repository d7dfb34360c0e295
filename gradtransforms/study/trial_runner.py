"""Has the executor train rows of the run table, and records and saves the results."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from gradtransforms.execution import distributed
from gradtransforms.execution.executor import Executor
from gradtransforms.execution.jobs import ChunkResult
from gradtransforms.execution.state_store import RunStateStore, StackedRunState
from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.study import recording, resume_validation
from gradtransforms.study.callbacks import create_progress_bar, invoke_callback
from gradtransforms.study.checkpoint_protocol import CheckpointProtocol
from gradtransforms.study.decision_log import DecisionLog
from gradtransforms.study.job_planner import JobPlanner
from gradtransforms.study.metric_direction import DirectionCheck
from gradtransforms.study.options import SweepOptions
from gradtransforms.study.run_table import (
    ENDED,
    RUNG_DIVISORS,
    RunTable,
    Status,
    average_last_tenth,
)
from gradtransforms.study.state import StudyState
from gradtransforms.training.interface import UNNAMED


class TrialRunner:
    state: StudyState
    """Set when the first trials are added, and replaced whenever the table grows."""

    def __init__(
        self,
        options: SweepOptions,
        seed_count: int,
        checkpoint: CheckpointProtocol | None,
        decisions: DecisionLog,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._options, self._seed_count, self._checkpoint = options, seed_count, checkpoint
        self.planner = JobPlanner(options, seed_count, cleanup, must_replay=checkpoint is not None)
        self._executor, self.decisions = Executor(options.backend, cleanup), decisions
        self.backend, self._direction_check = options.backend, DirectionCheck()
        self._min_step_seconds: dict[TracedAlgorithm, float] = {}

    @property
    def table(self) -> RunTable:
        return self.state.table

    def _select_local_runs(self, runs: np.ndarray | None = None) -> np.ndarray:
        """Process p of P trains every Pth trial, unless the processes share a mesh."""
        runs = np.arange(len(self.table.runs.status)) if runs is None else runs
        count = self.table.config.process_count
        return runs[runs // self._seed_count % count == jax.process_index() % count]

    def train_trials(
        self,
        trials: np.ndarray,
        rung: int | None = None,
        future_stages: Sequence[tuple[float, float]] = (),
    ) -> None:
        state, table, runs = self.state, self.table, self.table.runs
        divisor = 1 if rung is None else RUNG_DIVISORS[rung]
        local = self._select_local_runs(table.get_runs(np.sort(trials)))
        pending = local[~np.isin(runs.status[local], ENDED)]
        if rung is not None:
            stops = table.step_counts[pending // self._seed_count] // divisor
            pending = pending[~runs.has_rung_score[pending, rung] & (runs.step[pending] <= stops)]
        for store in state.paused_states, state.retained_states:
            store.remove_runs(store.runs[runs.status[store.runs] == Status.PRUNED].tolist())
        self._configure_stream_cache(pending)
        is_extension = state.metadata.is_extended and not table.config.is_adaptive
        planned = pending if is_extension else local
        jobs = self.planner.create_jobs(table, pending, planned, divisor, future_stages)
        total = sum(job.stop * len(job.runs) for job in jobs)
        total -= sum(map(state.paused_states.get_step, pending))
        self._executor.submit_jobs(jobs, state.paused_states, self.decisions.chunk_seconds)
        with create_progress_bar(self._options.progress, total) as bar:
            self._record_results(rung, bar.update)
        # A group's runs do the same work, and the minimum excludes contention with the compiler.
        for algorithm, seconds in self._min_step_seconds.items():
            members = [x.trials for x in self.planner.groups if x.algorithm is algorithm]
            ids = table.get_runs(np.concatenate(members))
            runs.min_step_seconds[ids] = np.nanmin(runs.min_step_seconds[ids], initial=seconds)
        self._synchronize_results(local, with_curves=rung is None)

    def _configure_stream_cache(self, pending: np.ndarray) -> None:
        """Spool a stream's batches only if some run may start after others have moved on."""
        if (stream := self.planner.stream) is None:
            return
        table, state, is_extended = self.table, self.state, self.state.metadata.is_extended
        byte_count = sum(len(x.trials) * x.algorithm.run_bytes for x in self.planner.groups)
        byte_count = 2 * byte_count * self._seed_count // table.config.process_count
        running = self._select_local_runs(np.flatnonzero(table.runs.status == Status.RUNNING))
        started = np.union1d(running, pending[table.runs.step[pending] > 0]).tolist()
        may_restart = (
            is_extended or stream.is_small or any(x not in state.paused_states for x in started)
        )
        if (
            byte_count > self._executor.context.resources.memory_budget
            or (table.config.prune and may_restart)
            or (is_extended and not stream.is_reiterable)  # the new winner may need retraining
        ):
            stream.enable_spooling()

    def _record_results(self, rung: int | None, count_steps: Callable[[int], object]) -> None:
        executor, checkpoint, callback = self._executor, self._checkpoint, self._options.callback
        table, local, is_recording = self.table, self._select_local_runs(), False
        verifies_direction = table.config.metric == UNNAMED and self._options.maximize is None

        def record_next_result(dispatch: bool) -> bool:
            nonlocal is_recording
            if (result := executor.wait_for_result(self.decisions.deadline, dispatch)) is None:
                return False
            is_recording = True
            if step_count := result.stop - result.start:
                count_steps(len(result.runs) * step_count)
                earlier = self._min_step_seconds.get(result.job.algorithm, math.inf)
                self._min_step_seconds[result.job.algorithm] = min(
                    earlier, result.seconds / step_count
                )
            recording.record_chunk_result(self.state, executor, result, rung)
            if rung is not None:
                recording.evict_paused_runs(
                    self.state, executor.context.resources.memory_budget, rung
                )
            is_recording = False
            if dispatch and verifies_direction and table.config.has_optimizer:
                self._direction_check.check_result(table, executor, result)
            if dispatch and result.metrics is not None:
                invoke_callback(table, result.runs, callback)
            return True

        def drain_and_save() -> None:
            while record_next_result(dispatch=False):
                pass
            self._save_state(executor.extract_active_states())

        try:
            invoke_callback(table, local, callback)
            while record_next_result(dispatch=True):
                if checkpoint is not None and checkpoint.is_due():
                    drain_and_save()
                    invoke_callback(table, local, callback)
        except BaseException:
            if checkpoint is not None and not is_recording and not checkpoint.is_shared:
                with contextlib.suppress(Exception):  # the previous save remains valid
                    drain_and_save()
            raise

    def _synchronize_results(self, local: np.ndarray, with_curves: bool) -> None:
        if self.table.config.process_count > 1:
            checksums = self.planner.stream.checksums if self.planner.stream else []
            message = local, self.table.runs.get_rows(local, with_curves), checksums
            for runs, rows, remote_checksums in distributed.all_gather_object(message):
                if any(a != b for a, b in zip(remote_checksums, checksums)):
                    raise ValueError(
                        "The processes read different batches. Seed their loaders alike."
                    )
                self.table.runs.set_rows(runs, rows)

    def _save_state(self, active: Sequence[StackedRunState] = ()) -> None:
        if self.planner.stream is not None:
            self.state.batch_checksums = list(self.planner.stream.checksums)
        self.state.metadata.decisions = self.decisions.entries
        self.state.metadata.elapsed_seconds = self.decisions.elapsed_seconds
        if self._checkpoint is not None:
            self._checkpoint.save_state(self.state, active)

    def retrain_run(self, run: int) -> tuple[StackedRunState, float]:
        """Return a run as it was when it was scored, or else when it stopped, and its score."""
        table, runs, executor = self.table, self.table.runs, self._executor
        score = float(table.get_reported_scores().ravel()[run])
        has_score = runs.status[run] not in (Status.PRUNED, Status.DIVERGED)
        stop = int(runs.scored_step[run] if has_score else runs.step[run])
        job = dataclasses.replace(
            self.planner.create_replay_job(table, run), stop=stop, is_evaluated=False
        )
        executor.submit_jobs([job], RunStateStore())
        results: list[ChunkResult] = []
        while not results or results[-1].stop < stop:
            result = executor.wait_for_result()
            assert result is not None
            results.append(result)
        if np.isfinite(score):
            if table.config.averages_step_metrics:
                index = 1 + job.algorithm.step_metric_names.index(table.config.metric)
                actual = average_last_tenth(np.hstack([x.scalars[0, :, index] for x in results]))
            else:
                (metrics,) = executor.evaluate_runs(job.runs, job.averaged)
                actual = metrics[table.config.reported_index]
            score = resume_validation.verify_retrained_score(table, job, float(actual))
        return executor.extract_states(job.runs), score

    def finish_study(self) -> StudyState:
        """Make sure that the winner's model is retained, and save for the last time."""
        state, table, stream = self.state, self.table, self.planner.stream
        self._synchronize_results(self._select_local_runs(), with_curves=True)
        state.paused_states = RunStateStore()
        recording.retain_top_models(state)
        if np.isfinite((scores := table.get_scores()).min()):
            self._ensure_best_state(int(scores.argmin()) * self._seed_count)
        else:
            sets = filter(None, self.planner.validation_sets.values())
            cells = (validation.describe_non_finite_cell() for validation in sets)
            state.metadata.non_finite_validation_cell = next(filter(None, cells), None)
        if stream is not None:
            stream.skip_batches(len(stream.checksums))
        if not state.is_finished:
            state.is_finished = True
            self._save_state()
        return state

    def _ensure_best_state(self, run: int) -> None:
        store, is_local = self.state.retained_states, self._select_local_runs(np.array([run])).size
        if is_local and not (
            run in store and store.get_step(run) == self.table.runs.scored_step[run]
        ):
            store.add_states(self.retrain_run(run)[0])
        if self.table.config.process_count > 1:
            local = dataclasses.replace(store.get_states([run]), specs={}) if is_local else None
            states = next(filter(None, distributed.all_gather_object(local)))
            specs = self.planner.create_replay_job(self.table, run).algorithm.functions.specs
            store.add_states(dataclasses.replace(states, specs=specs))
