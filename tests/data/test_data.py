import collections
import dataclasses
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import regression
from hypothesis import given
from hypothesis import strategies as st
from regression import X, Y

import gradtransforms as gt
from gradtransforms.data import streams

RATES = {"learning_rate": [0.01, 0.03, 0.1]}


@given(st.integers(1, 70_000), st.integers(1, 5000), st.integers(0, 5))
def test_each_epoch_visits_each_row_once_wherever_reading_starts(row_count, batch_size, seed):
    data = gt.minibatches(np.zeros(row_count, np.int8), batch_size)
    step_count = 2 * row_count // data.batch_size + 2
    order = data.indices(seed, 0, step_count)
    assert (
        np.sort(order.ravel()[: 2 * row_count].reshape(2, row_count)) == np.arange(row_count)
    ).all()
    assert (data.indices(seed, step_count // 2, step_count) == order[step_count // 2 :]).all()


def test_seeds_and_epochs_are_shuffled_differently():
    data = gt.minibatches(X, 50)
    assert len({tuple(row) for seed in (0, 1) for row in data.indices(seed, 0, 2)}) == 4


@pytest.mark.parametrize(
    "arrays",
    [
        (X.tolist(), Y.tolist()),
        [np.float64(X), jnp.asarray(Y)],
        (list(X), pd.Series(Y)),
        {0: pd.DataFrame(X), 1: Y},
    ],
)
def test_arrays_in_any_common_format(arrays):
    result = gt.sweep(regression.create_task(gt.minibatches(arrays, 8)), gt.sgd, RATES, steps=9)
    np.testing.assert_allclose(result.loss[2, 0], regression.run_numpy_sgd(0.1, 0, 9)[0], rtol=1e-4)


def test_a_batch_larger_than_the_data_has_every_row():
    result = gt.sweep(regression.create_task(gt.minibatches((X, Y), 999)), gt.sgd, RATES, steps=9)
    expected = regression.run_numpy_sgd(0.1, 0, 9, [(X, Y)] * 9)[0]
    np.testing.assert_allclose(result.loss[2, 0], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("arrays", "size", "message"),
    [
        ((X, Y[:-1]), 8, r"differ in length.*50.*49"),
        ((X[:0], Y[:0]), 8, "empty"),
        ({"words": ["a", "b"]}, 1, r"at \['words'\].*not rows of numbers"),
        (np.full(8, 2**33), 4, "too large for 32 bits"),
        (np.ma.masked_greater(X, 1), 8, "masked entries"),
        (list(np.ma.masked_greater(X, 1)), 8, "masked entries"),
        (pd.DataFrame({"x": [0.5], "city": ["Oslo"]}), 1, "column 'city'.*not rows of numbers"),
        (pd.DataFrame({"x": [0.5], "id": [2**40]}), 1, "column 'id'.*too large"),
        (pd.DataFrame({"x": [0.5], "id": [2**24 + 1]}), 1, "column 'id'.*too large"),
        (X, 0, "batch_size must be"),
    ],
)
def test_invalid_arrays_name_their_cause(arrays, size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gt.minibatches(arrays, size)


@pytest.mark.parametrize("memory", [1, 10**9])
def test_a_generator_gives_every_run_each_batch_once(memory, free_memory, monkeypatch):
    monkeypatch.setattr(streams, "MAX_MEMORY_BYTES", 5000)  # the rest go to a file
    free_memory(memory)
    source = regression.iter_batches(151)
    result = gt.sweep(regression.create_task(source), gt.sgd, RATES, steps=150, seeds=2)
    for (trial, rate), seed in itertools.product(enumerate(RATES["learning_rate"]), range(2)):
        expected = regression.run_numpy_sgd(rate, seed, 150, regression.iter_batches(150))[0]
        np.testing.assert_allclose(result.loss[trial, seed], expected, rtol=1e-3)
    assert len(list(source)) == 1


def test_a_list_of_batches_is_cycled():
    epoch = list(regression.iter_batches(4))
    result = gt.sweep(regression.create_task(epoch), gt.sgd, RATES, steps=12)
    expected = regression.run_numpy_sgd(0.1, 0, 12, epoch * 3)[0]
    np.testing.assert_allclose(result.loss[2, 0], expected, rtol=1e-3)


def test_a_loader_that_reuses_its_buffer():
    def generate_batches(buffer):
        for value in range(5):
            buffer[:] = value
            yield buffer

    task = gt.Task(
        lambda key: 0.0, lambda _, batch: batch[0], generate_batches(np.zeros(2, np.float32))
    )
    assert gt.sweep(task, gt.sgd, RATES, steps=5).loss[0, 0].tolist() == [0, 1, 2, 3, 4]


def test_invalid_sources_name_their_cause():
    source = regression.iter_batches(100)
    for data, message in [
        (regression.iter_batches(3), "ran out after 3 batches, but steps=40"),
        ([(X[:n], Y[:n]) for n in range(1, 50)], "more than 32 shapes"),
        ([(np.ma.masked_greater(X, 1), Y)], "masked entries"),
        (lambda key, step: next(source), "data or optimizer is not pure"),
    ]:
        with pytest.raises(ValueError, match=message):
            gt.sweep(regression.create_task(data), gt.sgd, RATES, steps=40)


def test_a_function_gets_a_new_key_for_each_step_and_seed_but_not_each_trial():
    def generate_batch(key, step):
        return step + jax.random.uniform(key)

    task = gt.Task(lambda key: 0.0, lambda _, batch: batch, generate_batch)
    loss = gt.sweep(task, gt.sgd, RATES, steps=6, seeds=2).loss
    assert (np.floor(loss) == np.arange(6)).all()
    assert (loss == loss[0]).all() and len(np.unique(loss[0] % 1)) == 12


def test_a_short_last_batch_trains_as_in_a_plain_loop():
    epoch = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 50, 16)]
    result = gt.sweep(regression.create_task(epoch), gt.sgd, RATES, steps=80)
    losses, weights, _ = regression.run_numpy_sgd(0.1, 0, 80, epoch * 20)
    np.testing.assert_allclose(result.loss[2, 0], losses, rtol=1e-3)
    np.testing.assert_allclose(result.run(2).params, weights, rtol=1e-4)
    path = gt.record_path(regression.create_task(epoch), gt.sgd(0.1), steps=80)
    np.testing.assert_allclose(path.loss, losses, rtol=1e-3)


def test_a_pytorch_loader_works_unchanged():
    data = pytest.importorskip("torch.utils.data")
    loader = data.DataLoader([(x, y, f"row {i}") for i, (x, y) in enumerate(zip(X, Y))], 16)
    task = gt.Task(regression.init, regression.loss, loader, validation=loader)
    epoch = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 50, 16)]
    score = gt.sweep(task, gt.sgd, RATES, steps=8).score[2]
    assert score == pytest.approx(regression.run_numpy_sgd(0.1, 0, 8, epoch * 2)[2], rel=1e-4)


@dataclasses.dataclass
class Example:
    x: np.ndarray
    y: np.ndarray
    text: list


@pytest.mark.parametrize("container", [dict, collections.UserDict, Example])
def test_text_that_the_loss_never_reads_is_accepted(container):
    def loss(w, batch):
        pair = (batch["x"], batch["y"]) if container is dict else (batch.x, batch.y)
        return regression.loss(w, pair)

    epoch = [container(x=x, y=y, text=[str(v) for v in y]) for x, y in regression.iter_batches(5)]
    dataset = container(x=X, y=Y, text=list(map(str, Y)))
    for data in epoch, gt.minibatches(dataset, 8):
        result = gt.sweep(gt.Task(regression.init, loss, data), gt.sgd, RATES, steps=5)
        np.testing.assert_allclose(
            result.loss[2, 0], regression.run_numpy_sgd(0.1, 0, 5)[0], rtol=1e-4
        )


def test_text_that_the_loss_does_read_is_named():
    def loss(w, batch):
        return w if batch["task"] == "up" else -w

    with pytest.raises(TypeError, match=r"\['task'\] is not rows of numbers"):
        gt.sweep(gt.Task(lambda key: 0.0, loss, [{"task": "up"}]), gt.sgd, RATES, steps=2)


def test_a_frame_of_floats_and_dummies():
    frame = pd.get_dummies(pd.DataFrame({"size": [0.5, 1.5], "n": [3, 4], "kind": ["a", "b"]}))
    assert gt.minibatches(frame, 2).arrays.tolist() == [[0.5, 3, 1, 0], [1.5, 4, 0, 1]]


def test_the_batch_size_can_be_swept():
    trials = gt.grid(learning_rate=0.1, batch_size=[4, 16])
    result = gt.sweep(regression.create_task(), gt.sgd, trials, steps=6)
    for loss, size in zip(result.loss[:, 0], trials["batch_size"]):
        batches = [(X[rows], Y[rows]) for rows in gt.minibatches(X, size).indices(0, 0, 6)]
        np.testing.assert_allclose(loss, regression.run_numpy_sgd(0.1, 0, 6, batches)[0], rtol=1e-4)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_data_is_not_copied_on_the_host(tmp_path):
    np.save(tmp_path / "tokens.npy", np.zeros(2**24, np.uint16))
    tokens = np.load(tmp_path / "tokens.npy", mmap_mode="r")
    assert measure_peak_bytes(lambda: gt.minibatches(tokens, 8)) < tokens.nbytes / 8

    rows = np.arange(200_000, dtype=np.float32)
    task = gt.Task(lambda key: 0.0, lambda w, batch: w + batch[0], gt.minibatches(rows, 8))
    paths = []
    assert (
        measure_peak_bytes(lambda: paths.append(gt.record_path(task, gt.sgd(0), 3, 123456))) < 2**25
    )
    assert paths[0].loss.tolist() == task.data.indices(123456, 0, 3)[:, 0].tolist()
