"""Opens the data, traces trials into groups, and turns rows of the run table into jobs."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from gradtransforms.data.sources import SAMPLE_BATCHES, DataSource
from gradtransforms.data.streams import IterableSource
from gradtransforms.data.validation import ValidationSet
from gradtransforms.execution.grouping import Group, TraceSnapshot, TrialGrouper
from gradtransforms.execution.jobs import BatchConfig, Stage, TrainingJob, Workload
from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.study import config, preflight
from gradtransforms.study.formatting import get_stable_name
from gradtransforms.study.options import SweepOptions
from gradtransforms.study.run_table import RunTable
from gradtransforms.study.state import StudyMismatchError
from gradtransforms.study.trials import Trials
from gradtransforms.training.binding import takes_step_count
from gradtransforms.training.context import (
    AlgorithmContext,
    open_training_source,
    open_validation_set,
)
from gradtransforms.training.definitions import GradientAlgorithm
from gradtransforms.training.hyperparams import Columns
from gradtransforms.training.interface import TRAINING_LOSS


@dataclasses.dataclass(frozen=True)
class TrialGroup:
    """Trials that share a traced algorithm, and their traced hyperparameters."""

    trials: np.ndarray
    algorithm: TracedAlgorithm
    hyperparams: Columns

    def select_rows(self, rows: np.ndarray) -> "TrialGroup":
        hyperparams = {name: column[rows] for name, column in self.hyperparams.items()}
        return TrialGroup(self.trials[rows], self.algorithm, hyperparams)


class JobPlanner:
    def __init__(
        self,
        options: SweepOptions,
        seed_count: int,
        cleanup: contextlib.ExitStack,
        must_replay: bool,
    ) -> None:
        self._options, self._unverified = options, dict(options.first_traces)
        self.groups: list[TrialGroup] = []
        self.groupers: dict[str, TrialGrouper] = {}
        # By the `id` of the user's object, since an iterator can be opened only once.
        self.sources: dict[int, DataSource] = {}
        self.validation_sets: dict[int, ValidationSet | None] = {}
        steps, is_adaptive, frozen_leaf_cache = options.config.steps, options.config.is_adaptive, {}  # type: ignore[var-annotated]
        for name, definition in options.algorithms.items():
            data, validation = definition.data, definition.validation
            if id(data) not in self.sources:
                source = open_training_source(data, seed_count, steps or 1, cleanup, must_replay)
                self.sources[id(data)] = source
            if id(validation) not in self.validation_sets:
                columns = self.sources[id(data)].column_names
                self.validation_sets[id(validation)] = open_validation_set(
                    validation, columns, cleanup
                )
            # Runs of every length are scored on the same batches.
            sample_step_count = len(data) if isinstance(data, list) else SAMPLE_BATCHES
            context = AlgorithmContext(
                definition,
                self.sources[id(data)],
                self.validation_sets[id(validation)],
                tracks_average=options.config.prune or options.config.keep == "average",
                measures_training_loss=options.metric == TRAINING_LOSS,
                sample_step_count=None if steps else sample_step_count,
                select_metric=functools.partial(config.select_metric, options.metric)
                if is_adaptive
                else None,
                frozen_leaf_cache=frozen_leaf_cache,
            )
            self.groupers[name] = TrialGrouper(context, options.backend, options.static)
        streams = [x for x in self.sources.values() if isinstance(x, IterableSource)]
        if len(streams) > 1:
            raise ValueError(
                "A sweep reads one iterable of batches, but these algorithms have several as data. "
                "Give them the same object, or use gt.minibatches."
            )
        self.stream = next(iter(streams), None)

    def trace_trials(self, trials: Trials, step_counts: np.ndarray) -> list[TrialGroup]:
        """Trace trials, which finds their errors before any training. Indices are into `trials`."""
        groups, options = [], self._options
        for name, indices in trials.group_by_algorithm().items():
            grouper, columns = self.groupers[name], trials[indices].get_used_columns()
            if takes_step_count(definition := options.algorithms[name]):
                columns["steps"] = step_counts[indices]
            candidates = grouper.split_trials(columns, len(indices), options.config.is_adaptive)
            preflight.check_hyperparams(name, grouper.context, candidates)
            for candidate in candidates:
                try:
                    parts = grouper.trace_trials(columns, candidate)
                except Exception as error:
                    error.add_note(
                        f"While preparing {name} with {candidate.select_trial(0, ()).static}."
                    )
                    if isinstance(definition, GradientAlgorithm) and definition.sparse is not None:
                        error.add_note(
                            "With `sparse`, most optax links need gt.densify() before them."
                        )
                    raise
                for part, algorithm in parts:
                    self._verify_unchanged(name, part, algorithm)
                    groups.append(TrialGroup(indices[part.rows], algorithm, part.traced))
            groups[-1].algorithm.functions.validate_step_count(name, options.config.steps)
        if (stream := self.stream) is not None:
            stream.step_count = max(stream.step_count, int(step_counts.max()))
            if (algorithm := groups[0].algorithm).functions.measures_training_loss:
                steps = algorithm.context.sample_step_count or stream.step_count
                evaluates_early = (
                    options.config.prune or (options.config.eval_every or steps) < steps
                )
                stream.retain_sample(steps, evaluates_early)
        return groups

    def _verify_unchanged(self, name: str, group: Group, algorithm: TracedAlgorithm) -> None:
        """Raise if the functions have changed since an earlier call of this study traced them."""
        for key, earlier in list(self._unverified.items()):
            if key[0] == name and earlier.overlaps_group(group):
                del self._unverified[key]
                if not earlier.matches_algorithm(self.groupers[name].trace_group(earlier.group)):
                    raise StudyMismatchError(
                        f"the init, evaluate, {algorithm.functions.step_description} has changed, "
                        "as it does when a function reads a variable that was assigned again"
                    )
        if (key := (name, group.trace_key)) not in self._options.first_traces:
            self._options.first_traces[key] = TraceSnapshot.from_algorithm(group, algorithm)

    def resolve_config(self, groups: list[TrialGroup]) -> config.StudyConfig:
        """Return the config, with what the traces show."""
        if len(names := {tuple(x.algorithm.metric_names) for x in self.groups[:1] + groups}) > 1:
            raise ValueError(f"Every trial must give the same metrics, but they give {names}.")
        options, first = self._options, groups[0].algorithm
        definition = first.context.definition
        has_optimizer = isinstance(definition, GradientAlgorithm)
        name_lists = [group.algorithm.step_metric_names for group in self.groups + groups]
        step_metrics = sorted(set().union(*name_lists))
        shared = [x for x in step_metrics if all(x in names for names in name_lists)]
        metrics = first.metric_names or step_metrics
        metric = config.resolve_metric(
            first.metric_names or shared, options.metric, options.maximize, has_optimizer
        )
        function_name = get_stable_name(definition.aggregate or definition.evaluate)
        return dataclasses.replace(
            options.config,
            metric=metric,
            maximize=config.resolve_direction(
                metric, options.maximize, function_name, has_optimizer
            ),
            metrics=metrics,
            step_metrics=step_metrics,
            process_count=options.backend.process_count,
            has_optimizer=has_optimizer,
            averages_step_metrics=not first.metric_names,
        )

    def register_groups(self, groups: list[TrialGroup], indices: np.ndarray) -> list[TrialGroup]:
        """Renumber trials by their `indices` in the table, and return the groups of new ones."""
        known = np.concatenate([np.zeros(0, int), *(group.trials for group in self.groups)])
        groups = [dataclasses.replace(x, trials=indices[x.trials]) for x in groups]
        groups = [x.select_rows(~np.isin(x.trials, known)) for x in groups]
        self.groups += (groups := [group for group in groups if group.trials.size])
        return groups

    def create_jobs(
        self,
        table: RunTable,
        runs: np.ndarray,
        planned_runs: np.ndarray,
        rung_divisor: int,
        future_stages: Sequence[tuple[float, float]],
    ) -> list[TrainingJob]:
        """Return jobs that train `runs` for 1 / `rung_divisor` of their steps.

        Batch widths are chosen for `planned_runs`, so that resuming does not change them.
        """
        jobs, all_runs = [], np.arange(len(table.runs.status))
        requested, planned = (
            table.group_by_trial(np.isin(all_runs, x)) for x in (runs, planned_runs)
        )
        for group in self.groups:
            schedules = np.column_stack([table.step_counts, table.eval_intervals])[group.trials]
            for step_count, interval in sorted(set(map(tuple, schedules.tolist()))):
                part = group.select_rows((schedules == (step_count, interval)).all(1))
                if not (mask := planned[part.trials]).any():
                    continue
                count, stop = int(mask.any(1).sum()), step_count // rung_divisor
                stages = [Stage(count, stop // (1 + table.config.prune))]
                stages += [
                    Stage(max(1, round(count * x)), int(step_count * y)) for x, y in future_stages
                ]
                rows, seeds = np.nonzero(requested[part.trials])
                workload = Workload(int(mask.any(0).sum()), stages, _count_runs(table, group))
                schedule = step_count, stop, interval
                jobs.append(_create_job(table, part.select_rows(rows), seeds, schedule, workload))
        return jobs

    def create_replay_job(self, table: RunTable, run: int) -> TrainingJob:
        """Return a job for one run, batched as it was, so that it is rounded as it was."""
        trial, seed = divmod(int(run), table.seed_count)
        group = next(group for group in self.groups if trial in group.trials)
        step_count = int(table.step_counts[trial])
        (width, mixes_seeds) = table.runs.batch_config[run]
        job = _create_job(
            table,
            group.select_rows(group.trials == trial),
            np.array([seed]),
            (step_count, step_count, int(table.eval_intervals[trial])),
            Workload(table.seed_count, [Stage(len(group.trials), 1)], _count_runs(table, group)),
        )
        return dataclasses.replace(job, batch_config=BatchConfig(int(width), bool(mixes_seeds)))


def create_warmup_job(group: TrialGroup, step_count: int) -> TrainingJob:
    """Return a job that needs the programs which many runs of this group will need."""
    trial_count = group.algorithm.backend.warmup_trial_count
    workload, first = Workload(1, [Stage(trial_count, step_count)]), np.zeros(1, int)
    return TrainingJob(
        group.algorithm, first, first, group.hyperparams, 1000, 1000, 1, False, workload
    )


def _count_runs(table: RunTable, group: TrialGroup) -> int:
    """Count by the table, since a reopened study traces only some of a group's trials."""
    names = table.trials.algorithms
    return table.seed_count * int((names == names[group.trials[0]]).sum())


def _create_job(
    table: RunTable,
    group: TrialGroup,
    seeds: np.ndarray,
    schedule: tuple[int, int, int],
    workload: Workload,
) -> TrainingJob:
    """`group` has a row for each run. `schedule` is their length, their stop and their interval."""
    runs, averaged = group.trials * table.seed_count + seeds, table.config.keep == "average"
    return TrainingJob(
        group.algorithm, runs, seeds, group.hyperparams, *schedule, averaged, workload
    )
