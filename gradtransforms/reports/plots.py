"""Helpers that the plots share."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gradtransforms.reports.table_rendering import format_optimizer_name
from gradtransforms.storage import optional_imports
from gradtransforms.study.formatting import format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

    from gradtransforms.api.result import Result

_MAX_SUBDIVIDED_RATIO = 1000


def create_axes(count: int = 1) -> Any:
    pyplot = optional_imports.import_extra("matplotlib.pyplot", "plot")
    return pyplot.subplots(1, count, figsize=(5.6 * count, 4.2), layout="constrained")[1]


def escape_label(value: Any) -> str:
    """Return a label that matplotlib will not parse as mathtext."""
    return format_value(value).replace("$", r"\$")


def format_optimizer_label(name: str) -> str:
    return escape_label(format_optimizer_name(name))


def set_numeric_x_axis(ax: "Axes", values: np.ndarray) -> None:
    """Choose the scale for `values`, with few enough tick labels that they do not overlap."""
    ticker = optional_imports.import_extra("matplotlib.ticker", "plot")
    ax.set_xscale(select_scale(values))
    if ax.get_xscale() == "linear":
        ax.locator_params("x", nbins=5)
        return
    # Over a narrow range, matplotlib labels the minor ticks too, as in 3 x 10^-3.
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    if values.max() <= _MAX_SUBDIVIDED_RATIO * values.min():
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        ax.xaxis.set_major_formatter("{x:g}")


def add_legend(ax: "Axes", handles: dict[str, "Line2D"]) -> None:
    # Passing the labels keeps those that start with an underscore.
    ax.legend(list(handles.values()), list(handles), fontsize="small", ncols=1 + len(handles) // 7)


def select_scale(values: np.ndarray) -> str:
    values = values[np.isfinite(values)]
    return "log" if values.size and 0 < 10 * values.min() <= values.max() else "linear"


def assign_colors(result: "Result") -> dict[str, str]:
    return {name: f"C{i}" for i, name in enumerate(dict.fromkeys(result.optimizers))}
