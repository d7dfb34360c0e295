import sys
import types

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from regression import PARABOLA
from scipy import stats

import gradtransforms as gt

NAME = "_<b>$a^^b$\n"


@pytest.fixture(scope="module")
def result():
    rates = [0.01, 0.1, 0.5, 30.0]
    trials = {
        NAME: gt.grid(learning_rate=rates, momentum=[0.0, 0.1]),
        "adam": {"learning_rate": [0.1]},
    }
    yield gt.sweep(PARABOLA, {NAME: gt.sgd, "adam": gt.adam}, trials, steps=10, seeds=2)
    plt.close("all")


def test_printing_ranks_the_trials(result):
    lines = str(result).splitlines()
    assert lines[1].split() == [
        "rank",
        "trial",
        "optimizer",
        "learning_rate",
        "momentum",
        "score",
        "sd",
    ]
    assert [int(line.split()[1]) for line in lines[2:11]] == [5, 4, 3, 2, 8, 1, 0, 6, 7]
    assert lines[3].split()[-2] == f"{2 * 0.5**20:.4g}"
    assert lines[10].endswith("diverged 2/2")


def test_a_long_table_is_truncated_but_shows_each_optimizer():
    optimizers = {"fast": gt.sgd, "slow": lambda learning_rate: gt.sgd(learning_rate / 1e4)}
    text = str(
        gt.sweep(PARABOLA, optimizers, {"learning_rate": np.linspace(0.1, 1.5, 50)}, steps=2)
    )
    assert text.count(" fast ") == 10 and " slow " in text and "89 not shown" in text


def test_user_text_is_escaped(result):
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()
    for ax in [*result.plot(), result.plot_heatmap()]:
        ax.figure.canvas.draw()  # mathtext would fail on the name
    assert "a^^b" in result.plot_scores().get_legend().get_texts()[0].get_text()


def test_the_dataframe_has_one_row_for_each_run(result):
    frame = result.to_dataframe()
    assert frame[["trial", "seed"]].values.tolist() == [[t, s] for t in range(9) for s in range(2)]
    assert frame.momentum.dtype == float and frame.momentum.isna().sum() == 2
    assert frame.diverged.tolist() == [False] * 12 + [True] * 4 + [False] * 2
    assert frame.score[4] == frame.evaluation[4] == pytest.approx(2 * 0.9**20)


def test_a_hyperparam_named_like_a_column_is_kept():
    task = gt.Task(PARABOLA.init, lambda theta, batch, seed: seed * theta)
    frame = gt.sweep(task, gt.sgd, {"learning_rate": [0.1], "seed": [7.0]}, steps=1).to_dataframe()
    assert (frame.seed[0], frame.setting_seed[0]) == (0, 7)


def test_plots_draw_on_the_provided_axes_and_show_diverged_trials(result):
    _, axes = plt.subplots(1, 3)
    assert list(result.plot(axes[:2])) == list(axes[:2])
    assert result.plot_heatmap("momentum", "learning_rate", ax=axes[2]) is axes[2]
    for ax in axes:
        assert "diverged" in [text.get_text() for text in ax.get_legend().get_texts()]
    diverged_markers = [line for line in axes[0].lines if line.get_marker() == "x"]
    assert diverged_markers[0].get_xdata().tolist() == [30, 30]
    assert axes[1].get_ylim()[1] < 100
    image = axes[2].images[0].get_array()
    np.testing.assert_allclose(image[:3, 0], 2 * np.array([0.99, 0.9, 0.5]) ** 20, rtol=1e-4)
    assert image.mask[3].all()


@pytest.mark.parametrize(
    "trials",
    [
        {"learning_rate": [50.0, 60.0], "momentum": [0.1, 0.2]},
        {"learning_rate": [1.0], "momentum": [None]},
        {"learning_rate": np.linspace(-1, 3, 99), "momentum": np.arange(99) * 37 % 99 / 100},
    ],
)
def test_degenerate_results_can_be_plotted(trials):
    result = gt.sweep(PARABOLA, gt.sgd, trials, steps=16, eval_every=4, prune=True)
    axes = [*result.plot(), result.plot_heatmap(), result.plot_curves("evaluation")]
    for ax in [*axes, result.plot_scores("momentum")]:
        ax.figure.canvas.draw()
        assert np.isfinite(ax.get_ylim()).all()
    plt.close("all")


def test_none_is_a_value_like_any_other():
    trials = {
        "sgd": gt.grid(learning_rate=0.9, momentum=[None, 0.9]),
        "adam": {"learning_rate": [0.1]},
    }
    ax = gt.sweep(PARABOLA, {"sgd": gt.sgd, "adam": gt.adam}, trials, steps=5).plot_scores(
        "momentum"
    )
    assert [label.get_text() for label in ax.get_xticklabels()] == ["None", "0.9"]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["sgd", "best"]


def test_missing_extras_are_named(result, monkeypatch):
    for module, call, extra in [
        ("matplotlib.pyplot", result.plot, "plot"),
        ("pandas", result.to_dataframe, "plot"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ModuleNotFoundError, match=f"`{extra}` extra"):
            call()


def test_integers_are_printed_as_integers():
    task = gt.Task(lambda key, width: np.ones(width), lambda w, batch: w.sum())
    text = str(gt.sweep(task, gt.sgd(0.5), {"width": np.array([2, 3])}, steps=1))
    assert text.splitlines()[2].split() == ["1", "0", "2", "1"]


def test_a_line_for_each_value_of_a_second_hyperparam(result):
    ax = result.plot_scores(by="momentum")
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert [label.rpartition(", ")[2] for label in labels[:2]] == ["momentum = 0", "momentum = 0.1"]
    first = next(line for line in ax.lines if line.get_marker() == "o")
    np.testing.assert_allclose(first.get_ydata(), 2 * np.array([0.99, 0.9, 0.5]) ** 20, rtol=1e-4)


def test_curves_show_the_evaluation_with_a_band_and_fill_their_axes():
    def loss(theta, batch=None):
        return 2.5 + theta**2 / 2

    task = gt.Task(lambda key, seed: 2.0 - seed / 10, loss, evaluate=lambda x: {"loss": loss(x)})
    result = gt.sweep(task, gt.sgd, {"learning_rate": [0.1, 9]}, steps=40, seeds=2, eval_every=4)
    ax = result.plot_curves()
    assert ax.get_ylabel() == "validation loss" and len(ax.collections) == 1
    low, high = result.plot_curves("training loss").get_ylim()
    assert 2.3 < low < 2.5 and 4.5 < high < 4.7
    assert result.plot_curves(x="seconds").lines[-1].get_xdata()[-1] == pytest.approx(
        result.seconds[0]
    )
    plt.close("all")


def sweep_fixed_scores(table):
    """A sweep whose scores, by optimizer and seed, are given."""
    table = np.asarray(table, np.float32)
    task = gt.Task(
        PARABOLA.init, PARABOLA.loss, None, lambda x, row, seed: jnp.asarray(table)[row, seed]
    )
    names = [f"optimizer {i}" for i in range(len(table))]
    trials = {name: {"row": [i]} for i, name in enumerate(names)}
    return gt.sweep(task, dict.fromkeys(names, gt.sgd(0.1)), trials, steps=1, seeds=table.shape[1])


def test_a_comparison_is_a_paired_t_interval():
    seed_offsets = np.array([0.0, 5, 10, 20])
    table = seed_offsets + [[1, 1.25, 1, 1.25], [0, 0, 0, 0], [0.5, -0.25, 0.5, -0.5]]
    result = sweep_fixed_scores(table)
    comparison = result.compare()
    assert comparison.trials.tolist() == [1, 2, 0] and comparison.tied.tolist() == [
        True,
        True,
        False,
    ]
    interval = stats.ttest_rel(table[0], table[1]).confidence_interval(1 - 0.05 / 3)
    np.testing.assert_allclose([comparison.low[2], comparison.high[2]], interval)
    assert [line.split()[-1] for line in str(comparison).splitlines()[2:5]] == [
        "best",
        "tied",
        "worse",
    ]
    assert "flatters" in str(comparison) and "<table>" in comparison._repr_html_()
    assert [line.split()[0] for line in str(result).splitlines()[2:5]] == ["1", "=", "3"]
    assert "One seed shows nothing" in str(sweep_fixed_scores(table[:, :1]).compare())


def test_a_comparison_of_algorithms_does_not_call_them_optimizers():
    algorithm = gt.Algorithm(lambda key: 1.0, lambda x, batch, key: (x / 2, {"error": x}))
    text = str(gt.sweep({"a": algorithm, "b": algorithm}, steps=2).compare())
    assert text.splitlines()[1].split()[0] == "algorithm" and "optimizer" not in text


def test_intervals_cover_the_true_differences_whichever_optimizer_wins():
    result, random, true_scores = (
        sweep_fixed_scores(np.zeros((4, 5))),
        np.random.default_rng(0),
        np.arange(4) / 10,
    )
    covered = []
    for _ in range(1000):
        scores = true_scores[:, None] + 10 * random.normal(size=5) + random.normal(size=(4, 5))
        ranking = scores.mean(1).argsort()
        simulated = types.SimpleNamespace(
            **vars(result) | {"seed_scores": scores, "ranking": ranking, "leaders": result.leaders}
        )
        comparison = gt.Result.compare(simulated)
        true_differences = true_scores[ranking] - true_scores[ranking[0]]
        covered.append(
            ((comparison.low <= true_differences) & (true_differences <= comparison.high)).all()
        )
    assert 0.95 <= np.mean(covered) < 0.995
