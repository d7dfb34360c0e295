"""Data and state reach the user's functions unchanged, or the error names what is wrong."""

import datasets
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import regression
from regression import PARABOLA, X, Y

import gradtransforms as gt

FRAME = pd.DataFrame(X, columns=["age", "height", "weight"])


def split_frame(frame, size=10):
    return [(frame[i : i + size], Y[i : i + size]) for i in range(0, 50, size)]


def make_minibatches(frame):
    return gt.minibatches((frame, Y), 10)


@pytest.mark.parametrize("make_training_data", [split_frame, make_minibatches])
@pytest.mark.parametrize("make_validation_data", [split_frame, make_minibatches])
def test_validation_columns_are_matched_by_name(make_training_data, make_validation_data):
    def run_sweep(frame):
        data, validation = make_training_data(FRAME), make_validation_data(frame)
        task = gt.Task(regression.init, regression.loss, data, validation=validation)
        return gt.sweep(task, gt.sgd(0.1), steps=20).best

    best = run_sweep(FRAME[["weight", "age", "height"]])
    assert best.score == pytest.approx(np.mean((X @ np.array(best.params) - Y) ** 2), rel=1e-4)
    with pytest.raises(ValueError, match=r"columns \['age', 'size', 'weight'\].*'height'"):
        run_sweep(FRAME.rename(columns={"height": "size"}))


@pytest.mark.parametrize("dtype", ["Float64", "Int64", "boolean"])
def test_a_missing_value_in_a_nullable_column_is_rejected(dtype):
    frame = pd.DataFrame({"size": [0.5, 1.5], "count": pd.array([1, None], dtype)})
    with pytest.raises(ValueError, match="column 'count'.*masked entries"):
        gt.minibatches(frame, 2)
    assert gt.minibatches(frame[:1], 1).arrays.tolist() == [[0.5, 1]]


@pytest.mark.parametrize(
    ("make_data", "cell"),
    [
        (make_minibatches, "row 37, column 'height'"),
        (split_frame, "row 7, column 'height' of batch 3"),
    ],
)
def test_a_nan_cell_is_named_and_its_runs_are_diverged(make_data, cell):
    frame = FRAME.copy()
    frame.loc[37, "height"] = np.nan
    with pytest.warns(UserWarning, match=f"training data has nan at .*{cell}"):
        result = gt.tune(regression.create_task(make_data(frame)), steps=40, optimizers=[gt.adamw])
    assert result.diverged.all()
    task = gt.Task(regression.init, regression.loss, make_data(FRAME), validation=make_data(frame))
    with pytest.warns(UserWarning, match=f"validation data has nan at .*{cell}"):
        gt.sweep(task, gt.sgd(0.1), steps=2)


def test_state_that_a_step_upcasts_keeps_the_wider_dtype():
    def compute_loss(theta, batch, state):
        return theta**2, state.astype(jnp.float32) * 1.001

    task = gt.Task(lambda key: (2.0, jnp.bfloat16(1)), compute_loss)
    assert gt.sweep(task, gt.sgd(0.1), steps=500).best.state == pytest.approx(1.001**500, 1e-3)

    def update(gradient, opt_state, params):
        return -0.001 * opt_state.astype(jnp.float32), opt_state + jnp.float32(0.001)

    tx = optax.GradientTransformation(lambda params: jnp.bfloat16(1), update)
    assert gt.sweep(PARABOLA, tx, steps=500).best.opt_state == pytest.approx(1.5, 1e-3)


def test_hugging_face_datasets_train_and_reshuffle_in_each_epoch():
    dataset = datasets.Dataset.from_dict({"row": np.arange(16.0)})

    def record_first_rows(data):
        task = gt.Task(lambda key: 0.0, lambda theta, batch: batch["row"][0], data)
        return gt.sweep(task, gt.sgd(0.1), steps=8).loss[0, 0].tolist()

    assert record_first_rows(dataset.batch(8)) == [0, 8] * 4
    shuffled, expected = dataset.to_iterable_dataset().shuffle(seed=0).batch(4), []
    actual = record_first_rows(shuffled)
    assert shuffled.epoch == 0
    for epoch in range(2):
        shuffled.set_epoch(epoch)
        expected += [batch["row"][0] for batch in shuffled]
    assert actual == expected and actual[:4] != actual[4:]


def test_a_loader_that_could_never_resume_is_rejected_before_training(tmp_path):
    class ReshufflingLoader:
        random = np.random.default_rng(0)

        def __iter__(self):
            return ((X[rows], Y[rows]) for rows in self.random.permutation(50).reshape(5, 10))

    with pytest.raises(ValueError, match="`checkpoint` could not resume"):
        gt.sweep(
            regression.create_task(ReshufflingLoader()), gt.sgd(0.1), steps=9, checkpoint=tmp_path
        )


def test_numpy_still_gives_the_batch_order_that_checkpoints_were_trained_on():
    """NumPy does not promise its streams. If this fails, stored sweeps need the old algorithm."""
    orders = np.random.default_rng([3, 0]).permuted(np.tile(np.arange(8), (2, 1)), axis=1).tolist()
    assert (
        orders
        == gt.minibatches(np.zeros(8), 8).indices(3, 0, 2).tolist()
        == [[6, 7, 2, 1, 4, 5, 3, 0], [6, 0, 4, 1, 5, 2, 3, 7]]
    )
    assert np.random.default_rng(0).choice(999, 4, replace=False).tolist() == [269, 510, 847, 635]
