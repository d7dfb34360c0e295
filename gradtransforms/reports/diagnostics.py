"""Warnings about a ranking, each with advice for its cause."""

import statistics

import numpy as np

from gradtransforms.study.formatting import format_value
from gradtransforms.study.run_table import SCORED, RunTable, Status, get_last_tenth
from gradtransforms.study.state import StudyState
from gradtransforms.training.hyperparams import to_numeric_column
from gradtransforms.training.interface import TRAINING_LOSS, UNNAMED

_MIN_RELATIVE_WORSENING = 0.05
_MAX_CORRELATED_TRIALS = 256


def collect_warnings(state: StudyState) -> list[str]:
    table = state.table
    scores = table.get_scores()
    if np.isinf(scores.min()):
        return [" ".join([_explain_all_diverged(state), *_describe_non_finite_data(state)])]
    overfitting = _check_overfitting(table, scores)
    messages = [*_describe_non_finite_data(state), *_check_winner_diverged(table, scores)]
    messages += _check_metric_direction(state, scores) + _check_loss_comparability(state)
    if not table.config.has_optimizer:
        messages += _check_discarded_scores(state, scores) + _check_missing_measurements(table)
    if table.config.is_adaptive:
        return [*messages, *overfitting, *state.metadata.sampler_warnings]
    return [*messages, *overfitting, *_check_range_boundaries(table, scores, bool(overfitting))]


def _describe_non_finite_data(state: StudyState) -> list[str]:
    cells = {
        "training": state.metadata.non_finite_training_cell,
        "validation": state.metadata.non_finite_validation_cell,
    }
    return [
        f"The {name} data has {cell}, on which runs diverged. Fill it, or drop its row."
        for name, cell in cells.items()
        if cell
    ]


def _check_winner_diverged(table: RunTable, scores: np.ndarray) -> list[str]:
    runs = table.get_runs([trial := int(scores.argmin())])
    return [
        f"The best trial, {trial}, diverged by step {table.runs.step[run]}. Its score is that of "
        f"step {table.runs.scored_step[run]}, so its optimizer is not safe to train further with."
        for run in runs[table.runs.status[runs] == Status.DIVERGED_AFTER_BEST][:1]
    ]


def _check_discarded_scores(state: StudyState, scores: np.ndarray) -> list[str]:
    """Warn if a trial would win but for its state, which may be non-finite by design."""
    table, config = state.table, state.table.config
    last = config.sign * table.group_by_trial(table.runs.metrics)[..., config.ranking_index, -1]
    is_diverged = table.has_status(slice(None), Status.DIVERGED).any(1)
    with np.errstate(invalid="ignore"):
        is_better = is_diverged & np.isfinite(last).all(1) & (last.mean(1, float) < scores.min())
    return [
        f"Trial {trial} has a better {format_value(config.metric)} than the winner, but counts as "
        f"diverged, since its train_state is not finite at {state.metadata.non_finite_leaf}. If "
        "that is by design, store a finite value there."
        for trial in np.flatnonzero(is_better)[:1]
    ]


def _check_missing_measurements(table: RunTable) -> list[str]:
    runs, config = table.runs, table.config
    if not config.averages_step_metrics:
        return []
    curves = runs.step_metrics[:, config.ranking_index]
    is_missing = (runs.status == Status.DIVERGED) & np.isnan(curves).all(1)
    for run in np.flatnonzero(np.isin(runs.status, SCORED)):
        is_missing[run] = np.isnan(get_last_tenth(curves[run, : runs.scored_step[run]])).all()
    trials = np.flatnonzero(table.group_by_trial(is_missing).any(1)).tolist()
    message = (
        f"The {format_value(config.metric)} is NaN throughout the last tenth of a run of the "
        f"trials {trials!s:.80}. Each is scored by its latest measurement, or counts as diverged "
        "if it has none. Train for longer, or give the algorithm an `evaluate`."
    )
    return [message] if trials else []


def _explain_all_diverged(state: StudyState) -> str:
    table, runs = state.table, state.table.runs
    diverged = np.flatnonzero(runs.status == Status.DIVERGED)
    steps = runs.step[diverged]
    first, last = runs.loss[diverged, 0], runs.loss[diverged, steps - 1]
    failed_at_same_step = len(diverged) > 2 and not np.ptp(steps) and not np.isfinite(last).any()
    metric = format_value(table.config.metric)
    if not table.config.has_optimizer:
        leaf = state.metadata.non_finite_leaf
        advice = f"{f'In train_state, {leaf}' if leaf else f'The {metric}'} is not finite."
    elif not np.isfinite(first).any():
        advice = "The loss is not finite before any training: check init, loss and data."
    elif steps.max() <= 2 and not np.isfinite(last).any():
        advice = "The very first step fails: check that the gradient is finite."
    elif ((last <= first) & np.isfinite(last) & ~np.isfinite(runs.score[diverged])).any():
        advice = f"The training loss fell, but the {metric} is not finite: check it."
    elif failed_at_same_step:
        advice = f"All failed by step {steps[0] - 1}: check its data, or use optax.apply_if_finite."
    else:
        advice = "Try smaller learning rates."
    pruned = " or was pruned" * bool((runs.status == Status.PRUNED).any())
    return f"Every trial diverged{pruned}, so there is no best one. {advice}"


def _check_overfitting(table: RunTable, scores: np.ndarray) -> list[str]:
    """Warn if the winner, or the trial with the best evaluation, ends well above its minimum."""
    config, finished = table.config, np.flatnonzero(np.isfinite(scores))
    if config.keep == "best" or table.runs.metrics.shape[-1] < 3:
        return []
    metrics = table.group_by_trial(table.runs.metrics)
    curves = config.sign * metrics[finished, :, config.ranking_index].mean(1)
    curves = np.where(np.isnan(curves), np.inf, curves)
    for index in scores[finished].argmin(), curves.min(1).argmin():
        trial, curve = int(finished[index]), curves[index]
        if not np.isfinite(curve).all():
            continue
        best, late_minimum = int(curve.argmin()), curve[-max(2, len(curve) // 4) :].min()
        noise = np.median(abs(np.diff(curve[best:], 2))) if len(curve) - best > 2 else 0
        tolerance = max(_MIN_RELATIVE_WORSENING * abs(curve[best]), 3 * noise, 1e-3 * np.ptp(curve))
        if late_minimum - curve[best] <= tolerance:
            continue
        step, loss = table.get_eval_steps(trial)[best], table.group_by_trial(table.runs.loss)[trial]
        window = max(1, step // 8)
        final_loss, earlier_loss = loss[:, -window:], loss[:, step - window : step]
        loss_fell = config.has_optimizer and np.nanmean(final_loss) <= np.nanmean(earlier_loss)
        detail = (
            f"trial {trial}'s {format_value(config.metric)} was {config.sign * curve[best]:.4g} "
            f"at step {step} and ends at {config.sign * curve[-1]:.4g}"
        )
        if loss_fell and config.metric != TRAINING_LOSS:
            return [f'The runs overfit: {detail}. Use keep="best" or patience, or regularize more.']
        return [f'Training gets worse late: {detail}. Decay the rate, or use keep="best".']
    return []


def _check_loss_comparability(state: StudyState) -> list[str]:
    columns = state.table.trials.get_display_columns()
    names = [
        name
        for name in state.metadata.objective_hyperparams
        if columns[name].dtype.kind in "fi" and np.ptp(columns[name])
    ]
    return [
        f"`{format_value(name)}` goes into the loss that ranks the trials. If it adds noise or a "
        "penalty, the smallest wins by that alone: give the task an `evaluate` that leaves it out."
        for name in names
    ]


def _check_metric_direction(state: StudyState, scores: np.ndarray) -> list[str]:
    """An unnamed metric is minimized. Warn if it is anticorrelated with the training loss."""
    table, finished = state.table, np.flatnonzero(np.isfinite(scores))
    if (
        table.config.metric != UNNAMED
        or not table.config.has_optimizer
        or not state.metadata.is_direction_assumed
        or len(finished) < 3
    ):
        return []
    finished = finished[:: 1 + len(finished) // _MAX_CORRELATED_TRIALS]
    runs = finished * table.seed_count
    steps = table.runs.step[runs]
    loss = np.array([table.runs.loss[run, n // 2 : n].mean() for run, n in zip(runs, steps)])
    if not (np.isfinite(loss).all() and np.ptp(loss) and np.ptp(scores[finished])):
        return []
    ranks = [np.unique(x, return_inverse=True)[1] for x in (loss, scores[finished])]
    if statistics.correlation(*(x.tolist() for x in ranks)) > -0.7:
        return []
    return [
        "The trials with the lowest training loss have the highest evaluation, and lower was "
        "assumed to be better. Pass maximize=True if higher is, and otherwise maximize=False."
    ]


def _check_range_boundaries(table: RunTable, scores: np.ndarray, overfits: bool) -> list[str]:
    advice = "fix the above before you widen it" if overfits else "widen it with result.extend"
    messages = []
    for optimizer, trials in table.trials.group_by_algorithm().items():
        for name, column in table.trials[trials].get_used_columns().items():
            column = to_numeric_column(column)
            if boundary := _find_best_boundary(column, scores[trials]):
                value = format_value(column[scores[trials].argmin()].item())
                messages.append(
                    f"The best {format_value(name)} for {format_value(optimizer)}, {value}, is "
                    f"the {boundary} tried: it sits on the edge of its range, so {advice}."
                )
    return messages


def _find_best_boundary(column: np.ndarray, scores: np.ndarray) -> str | None:
    """Return the end of a numeric range that has all the best trials, unless it is 0 or inf."""
    if column.dtype.kind not in "fi" or len(np.unique(column)) < 3 or not np.isfinite(scores.min()):
        return None
    for name, end in ("smallest", column.min()), ("largest", column.max()):
        if 0 < abs(end) < np.inf and (column[scores == scores.min()] == end).all():
            return name
    return None
