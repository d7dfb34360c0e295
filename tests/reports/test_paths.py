import numpy as np
import pytest
import regression

import gradtransforms as gt


def test_a_path_has_the_expected_values():
    path = gt.record_path(gt.problems.quadratic(), gt.sgd(0.1, momentum=0.9), steps=2)
    np.testing.assert_allclose(path.params, [2, 1.8, 1.44], rtol=1e-6)
    np.testing.assert_allclose(path.loss, [2, 1.62], rtol=1e-6)


def test_a_path_is_the_run_of_that_seed():
    path = gt.record_path(regression.create_task(), gt.sgd(0.01), steps=1100, seed=1)
    losses, weights, _ = regression.run_numpy_sgd(0.01, 1, 1100)
    np.testing.assert_allclose(path.loss, losses, rtol=1e-3)
    np.testing.assert_allclose(path.params[-1], weights, rtol=1e-4)


def test_paths_are_drawn_over_contours_and_a_diverged_one_leaves_the_view():
    task = gt.problems.ravine()
    diverged_path = gt.record_path(task, gt.sgd(0.1), steps=200)
    ax = gt.plot_paths(task.evaluate, {"diverged": diverged_path, "$by^^hand$": [[-4, 1], [0, 0]]})
    ax.figure.canvas.draw()
    assert ax.lines[1].get_xydata().tolist() == [[-4, 1], [0, 0]]
    assert ax.collections and abs(np.array(ax.get_ylim())).max() < 100


def test_one_parameter_is_drawn_on_the_graph_and_three_are_refused():
    ax = gt.plot_paths(lambda theta: theta**2 / 2, {"SGD": [2, 1]}, include=[-3])
    assert ax.lines[0].get_xdata().min() < -3
    assert ax.lines[1].get_xydata().tolist() == [[2, 2], [1, 0.5]]
    with pytest.raises(ValueError, match="one or two parameters, not 3"):
        gt.plot_paths(sum, {"SGD": np.ones((2, 3))})
