"""Plots losses and metrics against steps or seconds."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gradtransforms.reports import plots
from gradtransforms.study.run_table import RunTable
from gradtransforms.training.interface import TRAINING_LOSS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from gradtransforms.api.result import Result

_MAX_CURVES = 100
_MAX_POINTS = 120


def draw_curves(
    result: "Result", table: RunTable, metric: str | None, x: str, ax: "Axes"
) -> "Axes":
    if x not in ("steps", "seconds"):
        raise ValueError(f'x must be "steps" or "seconds", but is {x!r}.')
    has_optimizer = table.config.has_optimizer
    per_step = {TRAINING_LOSS: result.loss} if has_optimizer else {}
    for output_name, values in result.training.items():
        name = f"training {output_name}"
        while name in per_step or name in result.metrics:
            name += " (output)"
        per_step[name] = values
    if table.config.averages_step_metrics:  # its evaluations only summarize these curves
        per_step |= result.training
    if metric is None:
        metric = result.metric if len(result.eval_steps) > 2 or not has_optimizer else TRAINING_LOSS
    if metric not in per_step | result.metrics:
        names = list(result.metrics | per_step)
        raise ValueError(f"There is no metric `{metric}`. The metrics are {names}.")

    def compute_curve(trial: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the x positions, and the values by seed and position."""
        if metric in per_step:
            values = per_step[metric][trial, :, : result.steps[trial]]
            steps = np.arange(values.shape[1])
        else:
            steps = table.get_eval_steps(trial)
            values = result.metrics[metric][trial][:, np.searchsorted(result.eval_steps, steps)]
        # A long curve is drawn as means over bins. The first point is its own bin.
        starts = np.union1d([0], np.arange(1, len(steps), -(-len(steps) // _MAX_POINTS)))
        sizes = np.diff(starts, append=len(steps))
        with np.errstate(all="ignore"):
            # An algorithm's step metric is NaN where it has no measurement.
            is_counted = ~np.isnan(values) | has_optimizer
            totals = np.add.reduceat(np.where(is_counted, values, 0.0), starts, 1, float)
            means = totals / np.add.reduceat(is_counted, starts, 1, float)
        step_seconds = table.group_by_trial(table.runs.min_step_seconds)[trial]
        x_scale = step_seconds.mean() if x == "seconds" else 1
        return np.add.reduceat(steps, starts) / sizes * x_scale, means

    ranking, colors, diverged = result.ranking, plots.assign_colors(result), result.diverged.any(1)
    leaders = [trial for trial in result.leaders.values() if not diverged[trial]]
    sampled = ranking[np.linspace(0, len(ranking) - 1, min(len(ranking), _MAX_CURVES)).astype(int)]
    handles, leader_values, other_values = {}, [], []
    for trial in [*np.setdiff1d(sampled, leaders), *leaders]:
        (positions, values), color = compute_curve(trial), colors[result.optimizers[trial]]
        with np.errstate(all="ignore"):
            mean = values.mean(0)
        if trial in leaders:
            marker = "o" * int(np.isfinite(mean).sum() < 20)  # a continued run may have one point
            style: dict[str, Any] = {"color": color, "lw": 2, "marker": marker, "ms": 4}
            name = plots.format_optimizer_label(result.optimizers[trial])
            name = "trial" if name == "optimizer" and len(colors) == 1 else name
            (handles[f"best {name}"],) = ax.plot(positions, mean, zorder=3, **style)
            ax.fill_between(positions, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
            leader_values.append(values.ravel())
        elif diverged[trial]:
            if metric == TRAINING_LOSS:  # so that the line visibly crosses the y limit
                mean = np.nan_to_num(mean, nan=1e30, posinf=1e30).clip(-1e30, 1e30)
            (handles["diverged"],) = ax.plot(positions, mean, ":", color="0.35", lw=0.8)
            other_values.append(mean[:1])
        else:
            ax.plot(positions, mean, color=color, lw=0.7, alpha=0.2)
            other_values.append(mean)
    allow_log = not (result.maximize and metric == result.metric)
    _set_y_limits(ax, leader_values, other_values, allow_log)
    label = "validation loss" if metric == "loss" and metric not in per_step else metric
    ax.set_xlabel("step" if x == "steps" else "seconds of training")
    ax.set_ylabel(plots.escape_label(label))
    plots.add_legend(ax, dict(sorted(handles.items(), key=lambda item: item[0] == "diverged")))
    return ax


def _set_y_limits(
    ax: "Axes", leaders: list[np.ndarray], others: list[np.ndarray], allow_log: bool
) -> None:
    """Include all leaders' values and the others' median, so outliers do not set the scale."""
    visible, rest = np.concatenate([[], *leaders]), np.concatenate([[], *others])
    visible, rest = visible[np.isfinite(visible)], rest[np.isfinite(rest)]
    visible = np.append(visible, np.quantile(rest, [0.25, 0.5]) if rest.size else [])
    if not visible.size:
        return
    low, high = visible.min(), visible.max()
    positive = visible[visible > 0]
    if allow_log and low >= 0 and plots.select_scale(positive) == "log":
        margin = (high / positive.min()) ** 0.05
        ax.set_yscale("log", nonpositive="clip")
        ax.set_ylim(positive.min() / margin, high * margin)
    elif low < high:
        ax.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
