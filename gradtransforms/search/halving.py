"""Successive halving: at each rung, only the most promising trials are promoted."""

import math

import numpy as np

from gradtransforms.study.run_table import RUNG_DIVISORS, SCORED, RunTable, Status
from gradtransforms.study.sampler import StudyProtocol

_MIN_PROMOTED = 2
_MIN_RUNG_STEPS = 8
_TRIALS_PER_FINALIST = 64
_MAX_FIRST_FRACTION = 1 / 3
"""Promoted from rung 0, which only a large cohort has, and where most of its trials are poor."""
_TIE_TOLERANCE = 1e-4
_RESTART_MARGIN = 0.05


def run_successive_halving(study: StudyProtocol) -> None:
    """Successive halving (Jamieson and Talwalkar 2016, arXiv:1502.07943), for each algorithm."""
    cohorts = list(study.table.trials.group_by_algorithm().values())
    study.train_trials(prune_bracket(study, cohorts))


def prune_bracket(
    study: StudyProtocol, cohorts: list[np.ndarray], first_rung: int | None = None
) -> np.ndarray:
    """Prune each cohort of trials at the rungs, and return the trials that are left to finish."""
    table, trials = study.table, np.concatenate(cohorts)
    final_counts = [max(_MIN_PROMOTED, len(cohort) // _TRIALS_PER_FINALIST) for cohort in cohorts]
    if first_rung is None:  # no rung should prune much more than half
        halving_count = math.log2(max(map(len, cohorts)) / _MIN_PROMOTED)
        first_rung = len(RUNG_DIVISORS) - int(np.clip(halving_count, 1, len(RUNG_DIVISORS)) + 0.5)
    rung_steps = [table.step_counts[trials].min() // divisor for divisor in RUNG_DIVISORS]
    rungs = [r for r in range(first_rung, len(RUNG_DIVISORS)) if rung_steps[r] >= _MIN_RUNG_STEPS]
    initial_cohorts = list(cohorts)
    # Trials with a finished run are never pruned, so that seeds added by `extend` finish too.
    finished = trials[table.has_status(trials, Status.FINISHED).any(1)]
    for index, rung in enumerate(rungs):
        plans = [_plan_counts(len(x), n, rungs[index:]) for x, n in zip(cohorts, final_counts)]
        counts = [round(plan[0]) for plan in plans]
        fractions = np.min([plan / max(len(x), 1) for plan, x in zip(plans, cohorts)], 0)
        future_stages = [
            (min(x, 1), 1 / RUNG_DIVISORS[r]) for x, r in zip(fractions, rungs[index:])
        ]
        study.train_trials(np.concatenate(cohorts), rung, future_stages)
        if index and study.can_restart_runs:
            restarted = [
                select_trials_to_restart(table, *x, rungs[: index + 1])
                for x in zip(initial_cohorts, cohorts)
            ]
            if any(map(len, restarted)):
                study.train_trials(np.concatenate(restarted), rung, future_stages)
                cohorts = list(map(np.union1d, cohorts, restarted))
        promoted = [select_promoted_trials(table, x, rung, n) for x, n in zip(cohorts, counts)]
        retained = np.concatenate([*promoted, finished])
        study.prune_trials(np.setdiff1d(np.concatenate(cohorts), retained))
        cohorts = promoted
    return np.union1d(np.concatenate(cohorts), finished)


def _plan_counts(trial_count: int, final_count: int, rungs: list[int]) -> np.ndarray:
    """Return the number of trials to promote from each rung, in a geometric progression."""
    counts = np.geomspace(max(trial_count, final_count), final_count, len(rungs) + 1)[1:]
    if rungs[0] == 0 and final_count < (limit := _MAX_FIRST_FRACTION * trial_count) < counts[0]:
        return np.geomspace(limit, final_count, len(rungs))
    return counts


def select_trials_to_restart(
    table: RunTable, initial_cohort: np.ndarray, cohort: np.ndarray, rungs: list[int]
) -> np.ndarray:
    """Return pruned trials to restart, if every promoted one is worse than an earlier best score.

    They then overfit or are unstable, so an early lead was misleading. The trials are spread
    over the ranking of those that were not yet getting worse when they were stopped.
    """
    earlier_scores = np.array([get_rung_scores(table, initial_cohort, r) for r in rungs[:-1]]).T
    best = np.nanmin(earlier_scores, initial=np.inf)
    scores = get_rung_scores(table, cohort, rungs[-1])
    if np.isinf(best) or not (scores > best + _RESTART_MARGIN * abs(best)).all():
        return cohort[:0]
    last_scores = {}
    for trial, values in zip(initial_cohort, earlier_scores):
        values = values[~np.isnan(values)]
        if values.size and values[-1] <= values[-2:][0] and np.isfinite(values[-1]):
            last_scores[trial] = values[-1]
    ranking = np.array(
        sorted(last_scores.keys() - set(cohort), key=lambda x: (last_scores[x], x)), int
    )
    count = min(len(ranking), max(len(cohort), _MIN_PROMOTED))
    return np.sort(ranking[np.linspace(0, len(ranking) - 1, count).astype(int)])


def get_rung_scores(table: RunTable, trials: np.ndarray, rung: int) -> np.ndarray:
    """Return each trial's mean score at a rung: +inf if a run had diverged, NaN if unknown."""
    runs, ids = table.runs, table.get_runs(trials)
    final_scores = np.where(np.isin(runs.status[ids], SCORED), runs.score[ids], np.nan)
    final_scores[runs.status[ids] == Status.DIVERGED] = np.inf
    # A run that passed this rung unranked gives no evidence about it.
    rung_steps = table.step_counts[ids // table.seed_count] // RUNG_DIVISORS[rung]
    final_scores[runs.step[ids] > rung_steps] = np.nan
    values = np.where(runs.has_rung_score[ids, rung], runs.rung_score[ids, rung], final_scores)
    with np.errstate(invalid="ignore"):
        return values.reshape(len(trials), table.seed_count).mean(1, dtype=float)


def select_promoted_trials(
    table: RunTable, trials: np.ndarray, rung: int, count: int
) -> np.ndarray:
    """Return about `count` trials, and any that this rung does not show to be worse.

    They are taken alternately by score and by extrapolated score.
    """
    unranked = ~table.group_by_trial(table.runs.has_rung_score)[trials, :, rung]
    trials = trials[~(table.has_status(trials, Status.DIVERGED) & unranked).any(1)]
    scores = get_rung_scores(table, trials, rung)
    scored = np.flatnonzero(~np.isnan(scores))
    extrapolated = (
        _extrapolate_scores(get_rung_scores(table, trials, rung - 1), scores) if rung else scores
    )
    orders = [scored[np.argsort(x[scored], kind="stable")] for x in (scores, extrapolated)]
    interleaved = list(dict.fromkeys(np.column_stack(orders).ravel().tolist()))
    is_promoted = np.isnan(scores)
    is_promoted[interleaved[:count]] = True
    # A trial that ties with the last of the top ones is promoted too.
    top = orders[0][np.logical_and.accumulate(np.isin(orders[0], interleaved[:count]))]
    cutoff = scores[top].max(initial=-np.inf)
    with np.errstate(invalid="ignore"):
        return trials[is_promoted | (scores <= cutoff + _TIE_TOLERANCE * abs(cutoff))]


def _extrapolate_scores(previous: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Extrapolate two rungs ahead: geometrically if scores are positive, and otherwise linearly."""
    with np.errstate(all="ignore"):
        geometric, linear = scores * (scores / previous) ** 2, scores + 2 * (scores - previous)
    result = linear if (scores <= 0).any() else geometric
    return np.where(np.isfinite(result) & np.isfinite(previous), result, scores)
