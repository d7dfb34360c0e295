"""Verifies that stored runs came from the algorithms that are provided now.

A checksum of each traced function detects any edit, but means nothing after an upgrade. So a few
numbers are also recomputed: the first losses, a retained model's metrics, and late steps.
"""

import dataclasses
import hashlib
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradtransforms.data.arrays import compute_checksum
from gradtransforms.execution import probes
from gradtransforms.execution.context import ExecutionContext
from gradtransforms.execution.jobs import TrainingJob
from gradtransforms.execution.state_store import RunStateStore
from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.study import earlier_releases
from gradtransforms.study.job_planner import JobPlanner, TrialGroup
from gradtransforms.study.run_table import RunTable
from gradtransforms.study.state import UNRECORDED, StudyMismatchError, StudyState, list_trial_keys
from gradtransforms.training.definitions import Algorithm

_MOVEMENT_TOLERANCE = 0.05
_ALGORITHM_TOLERANCE, _ALGORITHM_SLACK = 2e-2, 1e-4
"""Relative and absolute. An `Algorithm`'s step may be many updates, which amplify rounding."""

type Fingerprints = dict[str, dict[str, int]]
"""Checksums of traced functions, by a hash of the trial and by function."""


class ResultMismatchError(StudyMismatchError):
    """A stored number is not reproduced."""


def attach_tree_specs(store: RunStateStore, table: RunTable, group: TrialGroup) -> None:
    """Give a group's stored arrays the trees that they belong in, if they fit."""
    if not (runs := [run for run in table.get_runs(group.trials).tolist() if run in store]):
        return
    algorithm = group.algorithm
    for states in store.get_segments(runs):
        states = earlier_releases.migrate_states(states, algorithm, table)
        for name, arrays in states.arrays.items():
            stored = [f"{x.dtype}{list(x.shape[1:])}" for x in arrays]
            expected = [f"{x.dtype}{list(x.shape)}" for x in algorithm.types.get(name, [])]
            if stored != expected:
                parts = {"opt_state": "optimizer state", "train_state": "train_state"}
                part = parts.get(name, "parameter shapes")
                raise ResultMismatchError(f"the {part} changed from {stored} to {expected}")
        store.add_states(dataclasses.replace(states, specs=algorithm.functions.specs))


def relies_on_traces(algorithm: TracedAlgorithm) -> bool:
    """Whether equal traces suffice as evidence, since a rollout may amplify rounding."""
    definition = algorithm.context.definition
    has_callback = any("callback" in name for x in algorithm.traces for name in x.primitives)
    reads_host = has_callback or definition.validation is not None or definition.aggregate
    return isinstance(definition, Algorithm) and not reads_host


def verify_recorded_runs(
    planner: JobPlanner, context: ExecutionContext, state: StudyState, group: TrialGroup
) -> None:
    table, algorithm = state.table, group.algorithm
    runs = table.get_runs(group.trials)
    if (trained := runs[table.runs.step[runs] > 0]).size:
        job = planner.create_replay_job(table, run := trained[len(trained) // 2])
        step_count = (
            1 if earlier_releases.has_other_updates(state, algorithm) else table.runs.step[run]
        )
        actual = probes.probe_first_steps(context, job)[:step_count]
        rows = [table.config.step_metrics.index(x) for x in algorithm.step_metric_names]
        stored = np.vstack([table.runs.loss[run], table.runs.step_metrics[run, rows]]).T
        stored, actual = (_select_compared(table, x) for x in (stored[: len(actual)], actual))
        _compare_steps(table, job, stored, actual, _get_tolerance(job))
    if planner.stream is not None and algorithm.functions.measures_training_loss:
        return  # a retained model was measured on batches that have not been read yet
    retained = [run for run in runs.tolist() if run in state.retained_states]
    for run in retained[:1] if algorithm.measures else ():
        job, states = planner.create_replay_job(table, run), state.retained_states.get_states([run])
        stored = table.runs.metrics[run, :, (states.steps[0] - 1) // job.eval_interval]
        actual = np.where(
            np.isnan(stored), np.nan, probes.evaluate_stored_run(context, job, states)
        )
        _compare_metrics(job, stored, actual, _get_tolerance(job))


def verify_retrained_score(table: RunTable, job: TrainingJob, actual: float) -> float:
    """Return the stored score of a retrained run, or warn and return `actual` if that differs."""
    trial, seed = divmod(int(job.runs[0]), table.seed_count)
    stored = float(table.get_reported_scores()[trial, seed])
    tolerance = job.algorithm.backend.get_tolerance(job.algorithm.traces)
    if np.isfinite(actual) and _are_close(stored, actual, tolerance):
        return stored
    warnings.warn(
        f"Trial {trial}, seed {seed}, was trained again, and its model scores {actual:.4g} where "
        f"the first scored {stored:.4g}. Either the task has changed, or this run magnifies the "
        "rounding of another batch or device.",
        stacklevel=4,
    )
    return actual


def verify_fingerprints(
    planner: JobPlanner,
    context: ExecutionContext,
    state: StudyState,
    groups: list[TrialGroup],
    fingerprints: Fingerprints,
) -> set[TracedAlgorithm]:
    """Compare with the evidence in the metadata and in `fingerprints`, and add what they lack.

    Return the algorithms that need no further evidence.
    """
    table, metadata = state.table, state.metadata
    for name, sources in ("data", planner.sources), ("validation", planner.validation_sets):
        values = [source and source.compute_checksum() for source in sources.values()]
        values = list(dict.fromkeys(values))
        actual = values[0] if len(values) == 1 else compute_checksum(values)
        if getattr(metadata, f"{name}_checksum") not in (UNRECORDED, actual):
            raise StudyMismatchError(f"the {name} checksum has changed")
        setattr(metadata, f"{name}_checksum", actual)

    keys, verified = list_trial_keys(table.trials, table.step_counts), set()
    for group in groups:
        # The evidence was taken from one trial of each group, but the groups may have changed.
        trials = {_hash_key(keys[trial]): trial for trial in group.trials.tolist()}
        for key in [x for x in metadata.probes if x in trials] or [list(trials)[len(trials) // 2]]:
            has_fingerprints = key in fingerprints and key in metadata.probes
            _verify_traces(planner, table, trials[key], fingerprints.setdefault(key, {}))
            if has_fingerprints and relies_on_traces(group.algorithm):
                verified.add(group.algorithm)
                continue
            job = planner.create_replay_job(table, trials[key] * table.seed_count)
            probe = probes.probe_late_steps(context, job)
            probe["tolerance"] = _get_tolerance(job)
            probe["losses"] = [_select_compared(table, x).tolist() for x in probe["losses"]]
            _compare_probes(table, job, metadata.probes.setdefault(key, probe), probe)
    return verified


def _verify_traces(
    planner: JobPlanner, table: RunTable, trial: int, stored: dict[str, int]
) -> None:
    hyperparams = table.trials.get_hyperparams(trial) | {"steps": int(table.step_counts[trial])}
    algorithm = planner.groupers[table.trials.algorithms[trial]].trace_single_trial(hyperparams)
    for part, checksums in algorithm.compute_fingerprints().items():
        if stored.setdefault(part, actual := compute_checksum(checksums)) != actual:
            raise StudyMismatchError(
                f"the {part} has changed (delete code.json there if the change does not affect "
                "results)"
            )


def _hash_key(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def _get_tolerance(job: TrainingJob) -> float:
    if isinstance(job.algorithm.context.definition, Algorithm):
        return _ALGORITHM_TOLERANCE
    return job.algorithm.backend.get_tolerance(job.algorithm.traces)


def _select_compared(table: RunTable, scalars: np.ndarray) -> np.ndarray:
    """Return a task's losses, or all the scalars of an algorithm, by step."""
    return scalars[:, 0] if table.config.has_optimizer else scalars


def _compare_probes(
    table: RunTable, job: TrainingJob, stored: dict[str, Any], actual: dict[str, Any]
) -> None:
    tolerance = max(stored["tolerance"], actual["tolerance"])
    for before, after in zip(stored["losses"], actual["losses"]):
        _compare_steps(table, job, before, after, tolerance)
    for name, slack in ("untrained", 0), ("trained", _MOVEMENT_TOLERANCE):
        _compare_metrics(job, stored[name], actual[name], tolerance + slack)


def _compare_steps(
    table: RunTable, job: TrainingJob, stored: ArrayLike, actual: ArrayLike, tolerance: float
) -> None:
    """Rounding grows as a run moves, so later steps get slack in proportion to the movement."""
    stored = np.asarray(stored, float)
    with np.errstate(invalid="ignore"):
        slack = _MOVEMENT_TOLERANCE * np.fmax.accumulate(np.nan_to_num(abs(stored - stored[0])))
    slack += 0 if table.config.has_optimizer else _ALGORITHM_SLACK
    if np.shape(actual) != stored.shape or not _are_close(stored, actual, tolerance, slack):
        raise ResultMismatchError(_describe_training_change(job))


def _compare_metrics(
    job: TrainingJob, stored: ArrayLike, actual: ArrayLike, tolerance: float
) -> None:
    if not _are_close(stored, actual, tolerance):
        raise ResultMismatchError(
            "the evaluate function, its aggregate or its data has changed"
            if job.algorithm.context.definition.evaluate
            else _describe_training_change(job)
        )


def _describe_training_change(job: TrainingJob) -> str:
    return f"the init, {job.algorithm.functions.step_description} has changed"


def _are_close(stored: ArrayLike, actual: ArrayLike, tolerance: float, slack: Any = 0) -> bool:
    stored, actual = np.asarray(stored, float), np.asarray(actual, float)
    with np.errstate(invalid="ignore"):
        is_close = abs(stored - actual) <= tolerance * abs(stored) + slack + 1e-7
    return bool((is_close | ~(np.isfinite(stored) | np.isfinite(actual))).all())
