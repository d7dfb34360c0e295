"""Plots scores against hyperparameters, as lines or as a heat map."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gradtransforms.reports import plots
from gradtransforms.reports.plots import add_legend, escape_label, format_optimizer_label
from gradtransforms.study.formatting import format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from gradtransforms.api.result import Result

_MAX_CELLS = 32
_MAX_TICKS = 10
_MAX_LINES = 20
_MAX_AXIS_CHARACTERS = 50
_LINE_STYLES = "-", "--", ":", "-."


def _select_hyperparam(
    result: "Result",
    name: str | None,
    rows: np.ndarray | slice = slice(None),
    excluded: str | None = None,
) -> str:
    """Validate `name`. The default is the learning rate, or the column with the most values."""
    if name is None:
        columns = {k: x[rows] for k, x in result.trials.items() if k != excluded}
        if not (counts := {k: len(set(map(format_value, x))) for k, x in columns.items()}):
            raise ValueError("This plot needs more hyperparameters than were swept.")
        return max(counts, key=lambda k: (k == "learning_rate" and counts[k] > 1, counts[k]))
    if name not in result.trials:
        raise ValueError(f"`{name}` was not swept. The columns are {list(result.trials)}.")
    return name


def _to_floats(values: np.ndarray) -> np.ndarray | None:
    is_numeric = all(type(x) in (int, float) and np.isfinite(x) for x in values.tolist())
    return values.astype(float) if is_numeric else None


def _encode_categories(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    # Every lambda has the same name, so they are numbered in order of appearance.
    lambdas = dict.fromkeys(
        id(x) for x in values.tolist() if format_value(x) == "<lambda>" and callable(x)
    )
    names = {key: f"function {number}" for number, key in enumerate(lambdas, 1)}
    labels = [names.get(id(x)) or escape_label(x) for x in values.tolist()]
    indices = {label: i for i, label in enumerate(dict.fromkeys(labels))}
    return np.array([indices[label] for label in labels]), list(indices)


def _select_best_per_cell(cells: np.ndarray, ranking: np.ndarray) -> np.ndarray:
    """Return the best-ranked trial of each distinct cell, in the cells' order."""
    return ranking[np.unique(cells[ranking], return_index=True)[1]]


def _build_series(result: "Result", by: str | None) -> dict[str, tuple[np.ndarray, dict[str, Any]]]:
    """Return each line's trial mask and style, by its label."""
    colors, series = plots.assign_colors(result), {}
    if by is None:
        return {
            format_optimizer_label(name): (result.optimizers == name, {"color": color})
            for name, color in colors.items()
        }
    indices, labels = _encode_categories(result.trials[_select_hyperparam(result, by)])
    if len(labels) > _MAX_LINES:
        raise ValueError(
            f"`{by}` has {len(labels)} values, too many for a line each. Try plot_heatmap."
        )
    for name, color in colors.items():
        for j, label in enumerate(labels):
            mask = (result.optimizers == name) & (indices == j)
            title = f"{escape_label(by)} = {label}"
            style = {"color": f"C{j}"}
            if len(colors) > 1:
                title = f"{escape_label(name)}, {title}"
                style = {"color": color, "ls": _LINE_STYLES[j % 4]}
            series[title] = mask, style
    return series


def _format_score_label(result: "Result") -> str:
    return f"{'best' if result.keep == 'best' else 'final'} {escape_label(result.metric)}"


def draw_lines(result: "Result", hyperparam: str | None, by: str | None, ax: "Axes") -> "Axes":
    hyperparam = _select_hyperparam(result, hyperparam, excluded=by)
    values, handles = result.trials[hyperparam], {}
    series, diverged = _build_series(result, by), result.diverged.any(1)
    has_value = np.isin(result.optimizers, result.optimizers[[x is not None for x in values]])
    has_value |= not has_value.any()
    x = np.full(len(values), np.nan)
    if (numbers := _to_floats(values[has_value])) is not None:
        x[has_value] = numbers
        plots.set_numeric_x_axis(ax, numbers)
    else:
        x[has_value], names = _encode_categories(values[has_value])
        ax.set_xticks(range(len(names)), names)
        if len(names) * max(map(len, names)) > _MAX_AXIS_CHARACTERS:
            ax.tick_params("x", labelrotation=45, labelrotation_mode="xtick")
    finished, pruned, ranking = np.isfinite(result.score), result.pruned & ~diverged, result.ranking
    row_height = min(0.03, 0.14 / len(series))
    for i, (name, (mask, style)) in enumerate(series.items()):
        mask, color = mask & has_value, style["color"]
        if not mask.any():
            continue
        ax.plot(x[mask & finished], result.score[mask & finished], ".", color=color, alpha=0.4)
        line = _select_best_per_cell(x, ranking[(mask & finished)[ranking]])
        (handles[name],) = ax.plot(x[line], result.score[line], marker="o", ms=4, **style)
        low, high = result.seed_scores[line].min(1), result.seed_scores[line].max(1)
        ax.fill_between(x[line], low, high, color=color, alpha=0.15, lw=0)
        # Trials with no score are marked in a row along the top, one row for each line.
        for label, marker, stopped in ("diverged", "x", diverged), ("pruned", "|", pruned):
            if (stopped_x := x[mask & stopped]).size:
                heights = np.full(len(stopped_x), 0.975 - row_height * i)
                ax.plot(stopped_x, heights, marker, color=color, transform=ax.get_xaxis_transform())
                (handles[label],) = ax.plot([], [], marker, color="0.3")
    ax.set_yscale("linear" if result.maximize else plots.select_scale(result.score))
    if (finished & has_value).any():
        best = ranking[has_value[ranking]][0]
        (handles["best"],) = ax.plot(x[best], result.score[best], "k*", ms=11)
        _add_top_margin(ax, row_height * len(series) + 0.02)
    ax.set(xlabel=escape_label(hyperparam), ylabel=_format_score_label(result))
    labels = sorted(handles, key=lambda label: label in ("diverged", "pruned", "best"))
    add_legend(ax, {label: handles[label] for label in labels})
    return ax


def _add_top_margin(ax: "Axes", fraction: float) -> None:
    scale = ax.yaxis.get_transform()
    low, high = scale.transform(ax.get_ylim())
    top = low + (high - low) / max(1 - fraction, 0.5)
    ax.set_ylim(*scale.inverted().transform(np.array([low, top])))


def _bin_values(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each value's cell index, and the cells' labels. Many numbers share bins."""
    if (numbers := _to_floats(values)) is None:
        return _encode_categories(values)
    levels, indices = np.unique(numbers, return_inverse=True)
    if len(levels) > _MAX_CELLS:
        bin_count = min(_MAX_CELLS, round(len(levels) ** 0.5))
        indices = indices * bin_count // len(levels)
        levels = levels[(2 * np.arange(bin_count) + 1) * len(levels) // (2 * bin_count)]
    return indices, [f"{level:.3g}" for level in levels]


def draw_heatmap(
    result: "Result", x: str | None, y: str | None, optimizer: str | None, ax: "Axes"
) -> "Axes":
    ranking = result.ranking
    optimizer = result.optimizers[ranking[0]] if optimizer is None else optimizer
    if not (mask := result.optimizers == optimizer).any():
        raise ValueError(f"`{optimizer}` was not swept. The optimizers are {list(result.leaders)}.")
    x = _select_hyperparam(result, x, mask, excluded=y)
    y = _select_hyperparam(result, y, mask, excluded=x)
    columns, x_labels = _bin_values(result.trials[x][mask])
    rows, y_labels = _bin_values(result.trials[y][mask])
    ranking = ranking[mask[ranking]]
    shown = _select_best_per_cell(rows * len(x_labels) + columns, (mask.cumsum() - 1)[ranking])
    score, diverged = result.score[mask][shown], result.diverged[mask][shown].any(1)
    image = np.full((len(y_labels), len(x_labels)), np.nan)
    image[rows[shown], columns[shown]] = np.where(np.isfinite(score), score, np.nan)
    colormap = "viridis" if result.maximize else "viridis_r"
    mappable = ax.imshow(image, colormap, plots.select_scale(score), origin="lower", aspect="auto")
    ax.figure.colorbar(mappable, ax=ax, label=_format_score_label(result))
    best = np.isfinite(score) & (score == result.score[ranking[0]])
    handles = {}
    marks = (
        ("best", "k*", best),
        ("diverged", "kx", diverged),
        ("pruned", "k|", np.isinf(score) & ~diverged),
    )
    for label, style, marked in marks:
        if marked.any():
            (handles[label],) = ax.plot(columns[shown[marked]], rows[shown[marked]], style, ms=9)
    for axis, labels in (ax.xaxis, x_labels), (ax.yaxis, y_labels):
        stride = -(-len(labels) // _MAX_TICKS)
        axis.set_ticks(range(0, len(labels), stride), labels[::stride], fontsize="small")
    ax.tick_params("x", labelrotation=30)
    ax.set(xlabel=escape_label(x), ylabel=escape_label(y))
    ax.set_title(format_optimizer_label(optimizer), loc="left")
    options: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "frameon": False}
    ax.legend(handles.values(), handles, ncols=3, fontsize="small", **options)
    return ax
