"""The table of runs: everything that a study has measured, as NumPy arrays.

Run r is trial r // seed_count with seed r % seed_count. The table only grows.
"""

import dataclasses
import enum
import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gradtransforms.execution import resource_limits
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.trials import Trials

RUNG_DIVISORS = (64, 32, 16, 8, 4, 2)
"""Rung r is at 1 / RUNG_DIVISORS[r] of a run's steps."""
_CONTENTION_FACTOR = 1.5
"""How much slower than its minimum a step is while every core trains."""
_RELIABLE_SECONDS = 0.5
"""A run that has trained for this long is timed by its own mean."""


class Status(enum.IntEnum):
    """The values are stored in checkpoints and must not change."""

    WAITING = 0
    RUNNING = 1
    STOPPED_EARLY = 2
    DIVERGED = 3
    PRUNED = 4
    FINISHED = 5
    DIVERGED_AFTER_BEST = 6
    """It keeps the score of an earlier evaluation."""

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ").removesuffix(" after best")


SCORED = Status.FINISHED, Status.STOPPED_EARLY, Status.DIVERGED_AFTER_BEST
ENDED = *SCORED, Status.DIVERGED


@dataclasses.dataclass
class RunColumns:
    """One row for each run. Scores are signed so that lower is better; NaN is not measured."""

    status: np.ndarray
    step: np.ndarray
    score: np.ndarray
    """The score of the latest evaluation, or of the best one under `keep="best"`."""
    scored_step: np.ndarray
    last_callback_step: np.ndarray
    """The step of the last evaluation that was passed to the callback."""
    has_rung_score: np.ndarray
    """By rung, whether `rung_score` was measured."""
    rung_score: np.ndarray
    step_seconds: np.ndarray
    min_step_seconds: np.ndarray
    """The seconds of a step in its group's fastest chunk."""
    evaluation_seconds: np.ndarray
    batch_config: np.ndarray
    """The width of the run's batch and whether that mixed seeds, for retraining."""
    loss: np.ndarray
    step_metrics: np.ndarray
    """By name and step."""
    metrics: np.ndarray
    """By name and evaluation."""

    @classmethod
    def create_empty(
        cls, run_count: int, config: StudyConfig, step_count: int, eval_count: int, dtype: DTypeLike
    ) -> "RunColumns":
        def make_zeros(*shape: int) -> np.ndarray:
            return np.zeros((run_count, *shape), np.int32)

        def make_nans(*shape: int, dtype: DTypeLike = dtype) -> np.ndarray:
            return np.full((run_count, *shape), np.nan, dtype)

        value_count = step_count * (1 + len(config.step_metrics)) + eval_count * len(config.metrics)
        description = f"The curves of {run_count:,} runs of {step_count:,} steps"
        byte_count = run_count * value_count * np.dtype(dtype).itemsize
        resource_limits.check_available_memory(byte_count, description)
        return cls(
            status=make_zeros(),
            step=make_zeros(),
            score=make_nans(),
            scored_step=make_zeros(),
            last_callback_step=make_zeros(),
            has_rung_score=np.zeros((run_count, len(RUNG_DIVISORS)), bool),
            rung_score=make_nans(len(RUNG_DIVISORS)),
            step_seconds=make_nans(dtype=float),
            min_step_seconds=make_nans(dtype=float),
            evaluation_seconds=make_nans(dtype=float),
            batch_config=make_zeros(2),
            loss=make_nans(step_count),
            step_metrics=make_nans(len(config.step_metrics), step_count),
            metrics=make_nans(len(config.metrics), eval_count),
        )

    def get_rows(self, runs: np.ndarray, with_curves: bool = True) -> dict[str, np.ndarray]:
        excluded = () if with_curves else ("loss", "step_metrics", "metrics")
        return {name: x[runs] for name, x in vars(self).items() if name not in excluded}

    def set_rows(self, runs: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        for name, x in rows.items():
            vars(self)[name][runs, *(slice(size) for size in x.shape[1:])] = x


@dataclasses.dataclass
class RunTable:
    config: StudyConfig
    trials: Trials
    seed_count: int
    step_counts: np.ndarray
    """Each trial's number of steps."""
    eval_intervals: np.ndarray
    """Each trial's steps between evaluations."""
    runs: RunColumns

    @classmethod
    def create_empty(
        cls,
        config: StudyConfig,
        trials: Trials,
        seed_count: int,
        step_counts: ArrayLike,
        eval_intervals: ArrayLike,
        dtype: DTypeLike,
    ) -> "RunTable":
        step_counts, eval_intervals = (
            np.full(len(trials), x, int) for x in (step_counts, eval_intervals)
        )
        eval_count = int((-(-step_counts // eval_intervals)).max())
        runs = RunColumns.create_empty(
            len(trials) * seed_count, config, int(step_counts.max()), eval_count, dtype
        )
        return cls(config, trials, seed_count, step_counts, eval_intervals, runs)

    def get_runs(self, trials: ArrayLike) -> np.ndarray:
        first_runs = np.asarray(trials, int)[:, None] * self.seed_count
        return (first_runs + np.arange(self.seed_count)).ravel()

    def group_by_trial(self, x: np.ndarray) -> np.ndarray:
        """Return a view of an array of runs, by trial and seed."""
        return x.reshape(len(self.trials), self.seed_count, *x.shape[1:])

    def has_status(self, trials: np.ndarray | slice, *statuses: Status) -> np.ndarray:
        """By trial and seed, whether a run has one of these statuses."""
        return np.isin(self.group_by_trial(self.runs.status)[trials], statuses)

    def get_seed_scores(self, trials: np.ndarray | slice = slice(None)) -> np.ndarray:
        scores = self.group_by_trial(self.runs.score)[trials]
        return np.where(self.has_status(trials, *SCORED), scores, np.inf)

    def get_scores(self, trials: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return each trial's mean over seeds; +inf unless every seed has a score."""
        return self.get_seed_scores(trials).mean(1, dtype=float)

    def get_scored_metrics(self) -> np.ndarray:
        """Return, by run and name, the evaluation that each run was scored by, or else NaN."""
        runs = self.runs
        intervals = np.repeat(self.eval_intervals, self.seed_count)
        indices = np.maximum(runs.scored_step - 1, 0) // intervals
        metrics = runs.metrics[np.arange(len(indices)), :, indices]
        metrics[~np.isin(runs.status, SCORED)] = np.nan
        return metrics

    def get_reported_scores(self) -> np.ndarray:
        """Return `get_seed_scores` as the user's own metric, without its sign or any penalty."""
        config, scores = self.config, self.config.sign * self.get_seed_scores()
        if config.ranking_index == config.reported_index:
            return scores
        reported = self.group_by_trial(self.get_scored_metrics()[:, config.reported_index])
        return np.where(np.isfinite(scores), reported, scores)

    def get_eval_steps(self, trial: int) -> np.ndarray:
        length, interval = self.step_counts[trial], self.eval_intervals[trial]
        return np.append(np.arange(interval, length, interval), length)

    def align_evaluations(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all evaluation steps, and the metrics by trial, seed, name and those steps."""
        metrics = self.group_by_trial(self.runs.metrics)
        if not (np.ptp(self.step_counts) or np.ptp(self.eval_intervals)):
            return self.get_eval_steps(0), metrics
        trial_steps = list(map(self.get_eval_steps, range(len(self.trials))))
        steps = np.unique(np.concatenate(trial_steps))
        aligned = np.full((*metrics.shape[:-1], len(steps)), np.nan, metrics.dtype)
        for row, values, row_steps in zip(aligned, metrics, trial_steps):
            row[..., np.searchsorted(steps, row_steps)] = values[..., : len(row_steps)]
        return steps, aligned

    def average_step_metrics(self, runs: np.ndarray, step: int) -> np.ndarray:
        """Return the metrics by run and name, for an algorithm that has no `evaluate`."""
        return np.array([average_last_tenth(self.runs.step_metrics[run, :, :step]) for run in runs])

    def estimate_timing(self, trials: ArrayLike, worker_count: int) -> tuple[float, float, float]:
        """Return the fields of a `TimingEstimate`."""
        runs, ids = self.runs, self.get_runs(trials)
        if not (ids := ids[runs.step[ids] > 0]).size:
            return math.inf, math.inf, worker_count / self.seed_count
        # Short runs are mostly overhead, and early ones contend with compilation.
        latest, longest = ids[-8:], ids[runs.step[ids] >= runs.step[ids].max() / 2][-4:]
        widths = runs.batch_config[:, 0]
        eval_seconds = runs.evaluation_seconds[latest] * widths[latest]
        step_seconds = np.where(
            runs.step_seconds * runs.step > _RELIABLE_SECONDS,
            runs.step_seconds,
            np.fmin(runs.step_seconds, _CONTENTION_FACTOR * runs.min_step_seconds),
        )
        return (
            float(np.median(step_seconds[longest] * widths[longest])),
            float(min(eval_seconds[~np.isnan(eval_seconds)], default=1e-9)),
            float(worker_count * widths[longest].min() / self.seed_count),
        )


def average_last_tenth(curves: np.ndarray) -> np.ndarray:
    """Return the mean over the last tenth of the last axis. NaN is a step with no measurement.

    If that tenth has none, return the latest one.
    """
    window = get_last_tenth(curves)
    with np.errstate(invalid="ignore"):
        means = np.nansum(window, -1, dtype=float) / (counts := (~np.isnan(window)).sum(-1))
    if counts.all():
        return means
    offsets = np.isnan(curves[..., ::-1]).argmin(-1, keepdims=True)
    return np.where(counts, means, np.take_along_axis(curves[..., ::-1], offsets, -1)[..., 0])


def get_last_tenth(curves: np.ndarray) -> np.ndarray:
    return curves[..., 9 * curves.shape[-1] // 10 :]
