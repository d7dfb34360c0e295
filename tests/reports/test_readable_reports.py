"""Labels and marks that a reader must be able to distinguish."""

import itertools

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from regression import PARABOLA

import gradtransforms as gt


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_visible_tick_labels(ax):
    ax.figure.canvas.draw()
    low, high = ax.get_xlim()
    labels = ax.get_xticklabels(which="both")
    labels = [x for x in labels if x.get_text() and low <= x.get_position()[0] <= high]
    return sorted(labels, key=lambda label: label.get_position()[0])


def get_legend_labels(ax):
    return [label.get_text() for label in ax.get_legend().get_texts()]


def sweep_rates(rates):
    def create_optimizer(learning_rate):
        return gt.sgd(learning_rate)

    return gt.sweep(PARABOLA, create_optimizer, {"learning_rate": rates}, steps=4)


@pytest.mark.parametrize(
    "rates", [[0.003, 0.03], [2e-5, 3e-4], [1e-4, 5e-4], [1e-4, 0.1], [1e-9, 1.0], [0.5, 0.5001]]
)
def test_tick_labels_do_not_overlap(rates):
    labels = get_visible_tick_labels(sweep_rates(rates).plot()[0])
    boxes = [label.get_window_extent().padded(2) for label in labels]
    assert len({label.get_text() for label in labels}) == len(labels) >= 2
    assert not any(left.overlaps(right) for left, right in itertools.pairwise(boxes))


def test_a_narrow_log_axis_is_labeled_with_decimals():
    labels = get_visible_tick_labels(sweep_rates([0.003, 0.03]).plot_scores())
    assert [label.get_text() for label in labels] == ["0.003", "0.01", "0.03"]


def test_an_anonymous_optimizer_is_not_labeled_lambda():
    trials = gt.grid(learning_rate=[0.003, 0.03], momentum=[0.0, 0.5])
    result = gt.sweep(
        PARABOLA, lambda learning_rate, momentum: gt.sgd(learning_rate, momentum), trials, steps=4
    )
    scores_ax, curves_ax = result.plot()
    assert get_legend_labels(scores_ax) == ["optimizer", "best"]
    assert get_legend_labels(curves_ax) == ["best trial"]
    assert "lambda" not in result.plot_heatmap().get_title("left") + str(result.compare())
    assert result.best.optimizer == "<lambda>"  # checkpoints store this name


def test_anonymous_functions_in_a_column_are_separate_categories():
    task = gt.Task(PARABOLA.init, lambda theta, batch, penalty: penalty(theta))
    trials = gt.grid(learning_rate=[0.1, 0.2], penalty=[lambda x: x**2, lambda x: abs(x)])
    ax = gt.sweep(task, gt.sgd, trials, steps=2).plot_scores("penalty")
    labels = get_visible_tick_labels(ax)
    assert [label.get_text() for label in labels] == ["function 1", "function 2"]


def test_outputs_of_the_loss_are_not_confused_with_other_curves():
    def compute_loss(theta, batch):
        return theta**2 + 10, {"loss": theta**2, "error": theta}

    task = gt.Task(PARABOLA.init, compute_loss, None, lambda theta: {"training error": theta + 5})
    result = gt.sweep(task, gt.sgd(0.1), steps=4, eval_every=1, metric="training error")
    curves = {
        "training loss": result.loss,
        "training loss (output)": result.training["loss"],
        "training error": result.metrics["training error"],
        "training error (output)": result.training["error"],
    }
    for name, expected in curves.items():
        ax = result.plot_curves(name)
        assert ax.get_ylabel() == name
        np.testing.assert_allclose(ax.lines[-1].get_ydata(), expected[0, 0])


def test_a_noisy_trial_below_a_worse_one_is_not_marked_as_tied():
    scores = jnp.array(
        [[0.090, 0.093, 0.096], [0.096, 0.089, 0.100], [0.103, 0.106, 0.109], [0.08, 0.12, 0.244]]
    )
    task = gt.Task(PARABOLA.init, PARABOLA.loss, None, lambda theta, row, seed: scores[row, seed])
    lines = str(gt.sweep(task, gt.sgd(0.1), {"row": range(4)}, steps=1, seeds=3)).splitlines()
    assert [line.split()[0] for line in lines[2:6]] == ["1", "=", "3", "?"]
    assert lines[6].startswith("= marks") and lines[7].startswith("? marks")
