"""Joins algorithms, a sampler and an executor, and keeps the table of their runs."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradtransforms.execution import distributed
from gradtransforms.execution.state_store import RunStateStore
from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.study import earlier_releases, resume_validation
from gradtransforms.study.checkpoint_protocol import CheckpointProtocol
from gradtransforms.study.decision_log import DecisionLog
from gradtransforms.study.job_planner import TrialGroup, create_warmup_job
from gradtransforms.study.options import SweepOptions
from gradtransforms.study.run_table import (
    ENDED,
    RunTable,
    Status,
)
from gradtransforms.study.sampler import Sampler, TimingEstimate
from gradtransforms.study.state import Metadata, StudyMismatchError, StudyState, extend_study_state
from gradtransforms.study.trial_runner import TrialRunner
from gradtransforms.study.trials import Trials


def run_study(
    options: SweepOptions,
    sampler: Sampler,
    seed_count: int = 1,
    state: StudyState | None = None,
    checkpoint: CheckpointProtocol | None = None,
) -> StudyState:
    """Train what `sampler` asks for, going on from an earlier `state` or a `checkpoint`."""
    with open_study(options, seed_count, state, checkpoint) as study:
        sampler(study)
        study.prune_trials(np.arange(len(study.table.trials)))  # any that it left unfinished
        return study.finish_study()


@contextlib.contextmanager
def open_study(
    options: SweepOptions,
    seed_count: int,
    state: StudyState | None = None,
    checkpoint: CheckpointProtocol | None = None,
) -> Iterator["Study"]:
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(options.backend.placements[0].activate_context())
        if checkpoint is not None:
            cleanup.enter_context(checkpoint)
            state = checkpoint.state
        try:
            yield Study(options, seed_count, state, checkpoint, cleanup)
        except StudyMismatchError as error:
            message = f"Since this result was made, {error}. Undo that, or make a new sweep."
            if checkpoint is not None:
                message = (
                    f"{checkpoint.path} holds a different sweep: {error}. Make the same call "
                    "again, or name a new directory."
                )
            raise ValueError(message) from None


class Study(TrialRunner):
    """Adds trials to the table, and verifies stored runs. It implements `StudyProtocol`."""

    def __init__(
        self,
        options: SweepOptions,
        seed_count: int,
        state: StudyState | None,
        checkpoint: CheckpointProtocol | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        metadata = Metadata() if state is None else state.metadata
        decisions = DecisionLog(metadata.decisions, metadata.elapsed_seconds)
        super().__init__(options, seed_count, checkpoint, decisions, cleanup)
        self.state = state  # type: ignore[assignment]  # if it is None, `add_trials` creates it
        self._branch_points = RunStateStore()

    @property
    def can_restart_runs(self) -> bool:
        return self.planner.stream is None or self.planner.stream.is_small

    def is_finished(self) -> bool:
        if self.table.config.process_count > 1:  # one may have been killed before its last save
            return all(distributed.all_gather_object(self.state.is_finished))
        return self.state.is_finished

    def _trace_trials(self, trials: Trials, step_counts: np.ndarray) -> list[TrialGroup]:
        groups = self.planner.trace_trials(trials, step_counts)
        self._executor.context.register_algorithms([group.algorithm for group in groups])
        return groups

    def add_trials(
        self,
        trials: Trials,
        step_counts: ArrayLike,
        eval_intervals: ArrayLike,
        replace_table: bool = False,
    ) -> np.ndarray:
        lengths, intervals = (np.full(len(trials), x, int) for x in (step_counts, eval_intervals))
        groups = self._trace_trials(trials, lengths)
        stored = self.state
        checkpoint = self._checkpoint
        config = self.planner.resolve_config(groups)
        arguments = (self._seed_count, lengths, intervals)

        def add_groups(state: StudyState | None) -> np.ndarray:
            if state is None:
                dtype = jax.dtypes.canonicalize_dtype(float)
                self.state = StudyState(RunTable.create_empty(config, trials, *arguments, dtype))
                indices = np.arange(len(trials))
            elif differences := state.table.config.list_differences(config):
                raise StudyMismatchError("; ".join(differences))
            else:
                self.state, indices = extend_study_state(state, trials, *arguments, replace_table)
                earlier_releases.discard_last_batch_scores(self.state)
            self._register_groups(groups, indices)
            self.state.metadata.scoring_version = earlier_releases.SCORING_VERSION
            return indices

        if not (stored and checkpoint) or earlier_releases.is_current(stored):
            return add_groups(stored)
        if not earlier_releases.trains_differently(
            groups[0].algorithm, stored.table.config, config
        ):
            try:
                return add_groups(stored)
            except resume_validation.ResultMismatchError:
                if not earlier_releases.may_score_differently(groups[0].algorithm):
                    raise
        checkpoint.archive_state(stored)
        self.planner.groups.clear()
        self.decisions.discard_earlier_calls()
        return add_groups(None)

    def prepare_retraining(self, trials: np.ndarray) -> None:
        """Trace some of the table's trials, leaving the caller's state as it is."""
        table = self.table
        self.state = self.state.with_table(table, np.arange(len(table.runs.status)))
        self._register_groups(
            self._trace_trials(table.trials[trials], table.step_counts[trials]), trials
        )

    def start_compiling(self, trials: Trials, step_count: int) -> None:
        """Trace trials like these and compile them in the background, without adding any."""
        groups = self._trace_trials(trials, np.full(len(trials), step_count))
        self._executor.start_compiling([create_warmup_job(group, step_count) for group in groups])

    def _register_groups(self, groups: list[TrialGroup], indices: np.ndarray) -> None:
        """Refuse another algorithm's runs, and attach this one's trees to the stored arrays."""
        state, planner, metadata = self.state, self.planner, self.state.metadata
        if planner.stream is not None and not planner.groups:
            planner.stream.set_expected_checksums(state.batch_checksums)
            if self.table.config.is_adaptive:
                planner.stream.enable_spooling()
        groups = planner.register_groups(groups, indices)
        metadata.is_direction_assumed = self._options.maximize is None
        if self._checkpoint is not None:
            verified = self.verify_fingerprints(self._checkpoint.fingerprints, groups)
        else:  # the planner has compared their traces with those of the first call
            verified = set(
                filter(resume_validation.relies_on_traces, (x.algorithm for x in groups))
            )
        for group in groups:
            name = self.table.trials.algorithms[group.trials[0]]
            metadata.describe_algorithm(name, group.algorithm.functions, group.trials.tolist())
            for store in state.paused_states, state.retained_states:
                resume_validation.attach_tree_specs(store, self.table, group)
            if group.algorithm not in verified:
                resume_validation.verify_recorded_runs(
                    planner, self._executor.context, state, group
                )

    def verify_fingerprints(
        self, fingerprints: resume_validation.Fingerprints, groups: list[TrialGroup]
    ) -> set[TracedAlgorithm]:
        context = self._executor.context
        return resume_validation.verify_fingerprints(
            self.planner, context, self.state, groups, fingerprints
        )

    def prune_trials(self, trials: np.ndarray, discard_scores: bool = False) -> None:
        runs, status = self.table.get_runs(trials), self.table.runs.status
        status[runs[discard_scores | ~np.isin(status[runs], ENDED)]] = Status.PRUNED

    def save_branch_points(self, trials: np.ndarray) -> None:
        store, paused = self._branch_points, self.state.paused_states
        best_runs = self.table.get_runs([self.table.get_scores().argmin()])
        store.remove_runs(np.setdiff1d(store.runs, best_runs).tolist())
        runs = np.intersect1d(self.table.get_runs(trials), paused.runs).tolist()
        if (
            sum(map(paused.get_run_bytes, runs))
            <= self._executor.context.resources.memory_budget / 4
        ):
            for states in paused.get_segments(runs):
                store.add_states(states)

    def has_branch_point(self, trial: int) -> bool:
        is_saved = all(run in self._branch_points for run in self.table.get_runs([trial]).tolist())
        return is_saved and self.table.config.process_count == 1

    def continue_trial(self, parent: int, child: int) -> None:
        runs, local = self.table.runs, self._select_local_runs()
        for source, target in zip(*(self.table.get_runs([x]).tolist() for x in (parent, child))):
            if source in self._branch_points and target in local and not runs.step[target]:
                states = self._branch_points.get_states([source])
                self.state.paused_states.add_states(
                    dataclasses.replace(states, runs=np.array([target]))
                )
                runs.status[target], runs.step[target] = Status.RUNNING, (step := states.steps[0])
                runs.last_callback_step[target] = step
                for column in runs.step_seconds, runs.min_step_seconds, runs.batch_config:
                    column[target] = column[source]
                for column in runs.loss, runs.step_metrics:
                    column[target, ..., :step] = column[source, ..., :step]

    def stop_all_runs(self) -> None:
        runs = self.table.runs
        runs.status[(runs.status == Status.RUNNING) & np.isfinite(runs.score)] = (
            Status.STOPPED_EARLY
        )
        self.prune_trials(np.arange(len(self.table.trials)))

    def estimate_timing(self, trials: Sequence[int]) -> TimingEstimate:
        worker_count = (
            self._executor.context.resources.worker_count * self._options.backend.process_count
        )
        if not trials:
            return TimingEstimate(math.inf, math.inf, worker_count / self._seed_count)
        return TimingEstimate(*self.table.estimate_timing(trials, worker_count))
