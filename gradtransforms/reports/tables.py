"""A result as a ranked table, and as the columns of a data frame."""

from typing import TYPE_CHECKING

import numpy as np

from gradtransforms.execution.evaluation.measures import SELECTION_SCORE
from gradtransforms.reports import comparison
from gradtransforms.reports.table_rendering import TextTable, format_count
from gradtransforms.search.optimizer_code import format_trial_code
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.formatting import format_value
from gradtransforms.study.run_table import RunTable
from gradtransforms.study.state import StudyState
from gradtransforms.training.frozen_leaves import format_frozen_optimizer

if TYPE_CHECKING:
    from gradtransforms.api.result import Result

_MAX_ROWS = 20
_TRUNCATED_ROWS = 10
_KEEP_LABELS = {"last": "final", "best": "best", "average": "the averaged weights'"}


def _get_scored_metrics(table: RunTable) -> dict[str, np.ndarray]:
    """Return each metric by run, at the evaluation that the run was scored by."""
    return dict(zip(table.config.metrics, table.get_scored_metrics().T))


def _format_caption(result: "Result", config: StudyConfig) -> str:
    trial_count, seed_count, step_count = result.loss.shape
    length = "up to " * bool(np.ptp(result.steps)) + format_count(step_count, "step")
    prefix = _KEEP_LABELS[result.keep]
    if config.averages_step_metrics:
        prefix = "the best trailing mean of" if result.keep == "best" else "the last tenth's mean"
    return (
        f"{format_count(trial_count, 'trial')} x {format_count(seed_count, 'seed')} x {length}, "
        f"ranked by {prefix} {format_value(result.metric)} "
        f"({'higher' if result.maximize else 'lower'} is better)"
    )


def _select_ranks(result: "Result", ranking: np.ndarray) -> np.ndarray:
    """Return the ranks to show: those of the top trials, and of each optimizer's best."""
    leaders = np.flatnonzero(np.isin(ranking, list(result.leaders.values())))
    top = len(ranking)
    if top > _MAX_ROWS:
        top = min(_TRUNCATED_ROWS, np.isfinite(result.score).sum())
    return np.union1d(np.arange(top), leaders)


def build_ranking_table(result: "Result", state: StudyState) -> TextTable:
    table, ranking = state.table, result.ranking
    ranks = _select_ranks(result, ranking)
    trials = ranking[ranks]
    scored = np.isfinite(result.score[trials])
    _, low, high = comparison.compute_paired_intervals(result, trials)
    marks, mark_notes = comparison.mark_ties(low, high, table.seed_count)

    def add_column(name: str, values: np.ndarray, spec: str) -> None:
        columns.append((name, [format(x, spec) if ok else "" for x, ok in zip(values, scored)]))

    cells = [f"{mark}{rank + 1}" if ok else "-" for rank, mark, ok in zip(ranks, marks, scored)]
    columns = [("rank", cells), ("trial", list(map(str, trials)))]
    if len(result.leaders) > 1:
        kind = "optimizer" if table.config.has_optimizer else "algorithm"
        columns.append((kind, list(map(format_value, result.optimizers[trials]))))
    for name, values in result.trials.items():
        cells = ["-" if x is None else format_value(x) for x in values[trials].tolist()]
        columns.append((name, cells))
    if np.ptp(result.steps):
        columns.append(("steps", list(map(str, result.steps[trials]))))
    columns.append(("score", [_format_score(result, trial) for trial in trials]))
    if table.seed_count > 1:
        with np.errstate(invalid="ignore"):
            add_column("sd", result.seed_scores[trials].std(1, float, ddof=1), ".2g")
    if result.keep == "best":
        add_column("at step", table.group_by_trial(table.runs.scored_step)[trials].mean(1), ".0f")
    for name, values in _get_scored_metrics(table).items():
        if name != result.metric:
            add_column(name, table.group_by_trial(values)[trials].mean(1), ".4g")

    notes = _format_counts(result, len(trials)) + mark_notes
    if table.config.ranking_index != table.config.reported_index:
        notes.append(
            f"Ranks are by {SELECTION_SCORE}: the score with one more row, whose label is wrong."
        )
    rows = list(map(list, zip(*([format_value(name), *cells] for name, cells in columns))))
    notes += [f"{k} was left out: {x}" for k, x in state.metadata.skipped_optimizers.items()]
    notes += result.cautions
    if scored[0] and state.metadata.code_templates:
        notes += _format_best_optimizer(state, ranking[0])
    return TextTable(_format_caption(result, table.config), rows, notes)


def _format_best_optimizer(state: StudyState, trial: int) -> list[str]:
    """Return the code that builds a tuned trial's optimizer, and the task's hyperparameters."""
    table, name = state.table, state.table.trials.algorithms[trial]
    hyperparams = table.trials.get_hyperparams(trial)
    line = format_trial_code(state, trial, int(table.step_counts[trial]))
    line = format_frozen_optimizer(line, state.metadata.get_frozen_leaves(trial))
    steps = format_count(int(table.runs.scored_step[trial * table.seed_count]), "step")
    optimizer_names = state.metadata.optimizer_hyperparams[name]
    arguments = "".join(f", {k}={x!r}" for k, x in hyperparams.items() if k not in optimizer_names)
    return [f"The best model comes from {steps}{arguments}, with:", f"tx = {line}"]


def _format_score(result: "Result", trial: int) -> str:
    seed_count = result.diverged.shape[1]
    if diverged_count := int(result.diverged[trial].sum()):
        text = "diverged" + f" {diverged_count}/{seed_count}" * (seed_count > 1)
        return f"{result.score[trial]:.4g} ({text})" if np.isfinite(result.score[trial]) else text
    return "pruned" if result.pruned[trial] else f"{result.score[trial]:.4g}"


def _format_counts(result: "Result", shown_count: int) -> list[str]:
    diverged = result.diverged.any(1)
    counts = {
        "not shown": len(diverged) - shown_count,
        "diverged": diverged.sum(),
        "pruned": (result.pruned & ~diverged).sum(),
    }
    summary = ", ".join(f"{n:,} {label}" for label, n in counts.items() if n)
    return [f"Of {len(diverged):,} trials: {summary}."] if counts["not shown"] else []


def build_run_columns(result: "Result", table: RunTable) -> dict[str, np.ndarray]:
    """One row for each run. A hyperparameter or metric whose name collides gets a prefix."""
    runs = table.runs
    trial, seed = np.divmod(np.arange(len(runs.status)), table.seed_count)
    columns = {"trial": trial, "seed": seed, "optimizer": result.optimizers[trial]}
    measured = {
        "score": result.seed_scores.ravel(),
        "diverged": result.diverged.ravel(),
        "pruned": result.pruned[trial],
        "training_loss": runs.loss[np.arange(len(trial)), table.step_counts[trial] - 1],
    }
    hyperparams = {name: values[trial] for name, values in result.trials.items()}
    for prefix, group in ("setting_", hyperparams), ("metric_", _get_scored_metrics(table)):
        columns |= {prefix * (k in columns or k in measured) + k: x for k, x in group.items()}
    details = {"status": result.status.ravel(), "scored_step": runs.scored_step}
    details["seconds"] = runs.min_step_seconds * runs.step
    details = {"run_" * (name in columns) + name: x for name, x in details.items()}
    return columns | measured | details
