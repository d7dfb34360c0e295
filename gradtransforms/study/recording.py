"""Records a chunk's result in the study's state, and stops the runs that are done."""

import functools
from collections.abc import Callable

import numpy as np

from gradtransforms.execution.executor import Executor
from gradtransforms.execution.jobs import ChunkResult
from gradtransforms.study import divergence
from gradtransforms.study.run_table import ENDED, RunTable, Status
from gradtransforms.study.state import StudyState
from gradtransforms.training.gradient_state import reset_parameters

_MAX_RETAINED_RUNS, _MAX_RETAINED_BYTES = 16, 2**26


def record_chunk_result(
    state: StudyState, executor: Executor, result: ChunkResult, rung: int | None
) -> None:
    table, job, ids, step = state.table, result.job, result.runs, result.stop
    config, runs = table.config, table.runs
    _record_steps(table, result)
    metrics, rung_metrics = result.metrics, result.rung_metrics
    if config.averages_step_metrics:
        metrics, rung_metrics = (
            x if x is None else table.average_step_metrics(ids, step)
            for x in (metrics, rung_metrics)
        )
    is_healthy = result.non_finite_leaves == ""
    is_fatal = ~is_healthy & job.algorithm.functions.is_non_finite_state_fatal
    is_ending = is_fatal | (step == job.step_count)
    should_retain = np.zeros(len(ids), bool)
    if metrics is not None:
        index = (step - 1) // job.eval_interval
        runs.metrics[ids[~is_fatal], :, index] = metrics[~is_fatal]
        score = config.sign * runs.metrics[ids, config.ranking_index, index]
        is_scored = is_healthy
        if config.keep == "best":
            is_scored = is_healthy & np.isfinite(score) & ~(score >= runs.score[ids])
        runs.score[ids[is_scored]], runs.scored_step[ids[is_scored]] = score[is_scored], step
        if config.keep == "best" or step == job.step_count:
            should_retain = is_scored & (ids % table.seed_count == 0)
        if config.patience is not None:
            is_stale = _count_stale_evaluations(table, result) >= config.patience
            is_ending |= is_stale & np.isfinite(runs.score[ids])

    if has_ending := is_ending.any():
        _end_runs(state, executor, result._replace(metrics=metrics), is_ending)
        evictable = _find_evictable_runs(
            table, ids[should_retain], lambda _: job.algorithm.run_bytes
        )
        should_retain &= ~np.isin(ids, evictable)
        state.retained_states.remove_runs(evictable.tolist())
    if should_retain.any():
        state.retained_states.add_states(executor.extract_states(ids[should_retain]))
    if has_ending:
        retain_top_models(state)
    if rung_metrics is not None and (paused := ids[~is_ending]).size:
        score = config.sign * rung_metrics[~is_ending, config.ranking_index]
        score = np.fmin(score, runs.score[paused]) if config.keep == "best" else score
        runs.rung_score[paused, rung], runs.has_rung_score[paused, rung] = score, True
        state.paused_states.add_states(executor.extract_states(paused))
        executor.stop_runs(paused)


def _count_stale_evaluations(table: RunTable, result: ChunkResult) -> np.ndarray:
    """Count the evaluations since each run's best, other than those with no new measurement."""
    config, interval, starts = (
        table.config,
        result.job.eval_interval,
        table.runs.scored_step[result.runs],
    )
    counts = (result.stop - starts) // interval
    for row, run in enumerate(result.runs) if config.averages_step_metrics else ():
        curve = table.runs.step_metrics[run, config.ranking_index, starts[row] :]
        counts[row] = (
            (~np.isnan(curve[: counts[row] * interval])).reshape(-1, interval).any(1).sum()
        )
    return counts


def _record_steps(table: RunTable, result: ChunkResult) -> None:
    runs, (job, ids, start, stop, scalars, *_) = table.runs, result
    if start == 0:  # they may have been trained before, and evicted
        runs.score[ids], runs.scored_step[ids] = np.nan, 0
    runs.status[ids] = Status.RUNNING
    runs.step[ids] = stop
    runs.batch_config[ids] = job.batch_config
    runs.loss[ids, start:stop] = scalars[..., 0]
    for index, name in enumerate(job.algorithm.step_metric_names, 1):
        runs.step_metrics[ids, table.config.step_metrics.index(name), start:stop] = scalars[
            ..., index
        ]
    if stop > start:
        earlier_seconds = runs.step_seconds[ids] * start
        earlier_seconds[np.isnan(earlier_seconds)] = 0
        runs.step_seconds[ids] = (earlier_seconds + result.seconds) / stop
    if result.metrics is not None or result.rung_metrics is not None:
        runs.evaluation_seconds[ids] = result.evaluation_seconds


def _end_runs(
    state: StudyState, executor: Executor, result: ChunkResult, is_ending: np.ndarray
) -> None:
    table, ids, is_non_finite = (
        state.table,
        result.runs,
        is_ending & (result.non_finite_leaves != ""),
    )
    runs, config = table.runs, table.config
    has_bad_data = np.zeros_like(is_ending)
    for index in np.flatnonzero(is_non_finite):
        run = ids[index]
        state.metadata.non_finite_leaf = str(result.non_finite_leaves[index])
        if not config.has_optimizer and "loss" not in result.job.algorithm.step_metric_names:
            continue  # the step at which it diverged is unknown
        runs.step[run] = end = divergence.find_curve_end(runs.loss[run, : result.stop])
        runs.loss[run, end:], runs.step_metrics[run, :, end:] = np.nan, np.nan
        if cell := _find_non_finite_cell(result, run % table.seed_count, end - 1):
            state.metadata.non_finite_training_cell, has_bad_data[index] = cell, True
    # A run that diverged after its best evaluation keeps that score, unless its data is the cause.
    has_score = is_ending & np.isfinite(runs.score[ids]) & ~has_bad_data
    has_score &= ~is_non_finite | (config.keep == "best")
    diverged_by_score, diverged_at_end = _find_diverged_runs(table, executor, result, has_score)
    is_last_step = result.stop == result.job.step_count
    status = np.select(
        [~has_score | diverged_by_score, is_non_finite | diverged_at_end, is_last_step],
        [Status.DIVERGED, Status.DIVERGED_AFTER_BEST, Status.FINISHED],
        Status.STOPPED_EARLY,
    )
    runs.status[ids[is_ending]] = status[is_ending]
    executor.stop_runs(ids[is_ending])


def _find_non_finite_cell(result: ChunkResult, seed: int, step: int) -> str | None:
    """Describe a NaN in the batch whose loss was first not finite, or in the one before.

    If the batch before those had one too, the loss allows for them, and they are not the cause.
    """
    describe = functools.partial(result.job.algorithm.source.describe_non_finite_cell, seed)
    cells = [describe(earlier) for earlier in range(step, max(step - 3, -1), -1)]
    return None if len(cells) == 3 and cells[2] else next(filter(None, cells), None)


def _find_diverged_runs(
    table: RunTable, executor: Executor, result: ChunkResult, has_score: np.ndarray
) -> list[np.ndarray]:
    """Return whether each run's loss has exploded, judged by its score and its last evaluation."""
    ids, runs, config, job = result.runs, table.runs, table.config, result.job
    loss = divergence.compute_recent_loss(runs.loss, ids, runs.step[ids])
    first_loss = runs.loss[ids, 0]
    loss[result.non_finite_leaves != ""] = np.inf
    if not (
        config.has_optimizer and (has_score & divergence.has_loss_increased(loss, first_loss)).any()
    ):
        return [np.zeros_like(has_score)] * 2
    has_evaluate = job.algorithm.context.definition.evaluate is not None
    combine = (lambda initial, _: initial) if has_evaluate else reset_parameters
    untrained = executor.evaluate_runs(ids, job.averaged, combine)[:, config.ranking_index]
    score = last = runs.score[ids]
    if result.metrics is not None:
        last = np.nan_to_num(config.sign * result.metrics[:, config.ranking_index], nan=np.inf)
    return [
        divergence.has_diverged(loss, first_loss, x, config.sign * untrained) for x in (score, last)
    ]


def retain_top_models(state: StudyState) -> None:
    """Of the trials that have ended, keep the winner's model, and small ones of a few more."""
    store = state.retained_states
    store.remove_runs(_find_evictable_runs(state.table, store.runs, store.get_run_bytes).tolist())


def _find_evictable_runs(
    table: RunTable, runs: np.ndarray, get_run_bytes: Callable[[int], int]
) -> np.ndarray:
    """Return the runs whose trials have ended with too low a rank to be retained."""
    runs = np.sort(runs)
    runs = runs[table.has_status(runs // table.seed_count, *ENDED, Status.PRUNED).all(1)]
    scores = table.get_scores(runs // table.seed_count)
    order = np.argsort(scores, kind="stable")[: min(_MAX_RETAINED_RUNS, np.isfinite(scores).sum())]
    byte_counts = np.cumsum([get_run_bytes(run) for run in runs[order]])
    count = max(1, np.searchsorted(byte_counts, _MAX_RETAINED_BYTES, "right"))
    return np.setdiff1d(runs, runs[order[:count]])


def evict_paused_runs(state: StudyState, memory_budget: int, rung: int) -> None:
    """Evict runs, worst `rung_score` first, until the stored states fit in `memory_budget` bytes.

    An evicted run that is promoted restarts from step 0.
    """
    paused, retained, columns = state.paused_states, state.retained_states, state.table.runs
    if paused.byte_count + retained.byte_count > memory_budget:
        runs = paused.runs[columns.has_rung_score[paused.runs, rung]]
        for run in runs[np.argsort(-columns.rung_score[runs, rung])].tolist():
            if paused.byte_count + retained.byte_count > memory_budget:
                paused.remove_runs([run])
                retained.remove_runs([run])
