"""Saving to a file system that has no space left."""

import contextlib
import time

import jax
import jax.numpy as jnp
import pytest
import regression

import gradtransforms as gt

resource = pytest.importorskip("resource", reason="file size limits need a POSIX system")


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` fail with EFBIG. Python ignores SIGXFSZ."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run_sweep(directory=None, task=None, **options):
    trials = {"learning_rate": [0.01, 0.1]}
    task = task or regression.create_task()
    return gt.sweep(task, gt.sgd, trials, steps=32, eval_every=8, checkpoint=directory, **options)


def list_files(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("byte_count", [0, 1500])
def test_a_failed_last_save_returns_the_result_and_leaves_no_partial_file(byte_count, tmp_path):
    with pytest.warns(UserWarning, match="result.save"), limit_file_size(byte_count):
        result = run_sweep(tmp_path)
    assert set(list_files(tmp_path)) <= {"sweep.json", "sweep.lock"}
    regression.assert_same_result(result, run_sweep())
    regression.assert_same_result(run_sweep(tmp_path), gt.load(tmp_path))


def test_failed_periodic_saves_warn_once_and_keep_the_earlier_snapshot(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path, callback=regression.interrupt_after(1))
    files, snapshot = list_files(tmp_path), (tmp_path / "snapshot.npz").read_bytes()
    evaluations = []
    # Each evaluation advances the clock by an hour, so a save is due after it.
    monkeypatch.setattr(time, "monotonic", lambda: 1.0 + 3600 * len(evaluations))
    with pytest.warns(UserWarning) as caught, limit_file_size(1500):
        result = run_sweep(tmp_path, callback=lambda *arguments: evaluations.append(arguments))
    assert sum("Training continues" in str(warning.message) for warning in caught) == 1
    assert list_files(tmp_path) == files and (tmp_path / "snapshot.npz").read_bytes() == snapshot
    regression.assert_same_result(result, run_sweep(tmp_path))


def test_saving_a_result_raises_and_can_be_repeated(tmp_path):
    result = run_sweep()
    with pytest.raises(OSError, match="Could not save"), limit_file_size(1500):
        result.save(tmp_path)
    assert list_files(tmp_path) == ["sweep.json", "sweep.lock"]
    result.save(tmp_path)
    regression.assert_same_result(gt.load(tmp_path), result)


def test_a_failed_save_on_a_mesh_leaves_no_sharded_directory(tmp_path):
    task = gt.Task(
        lambda key: jax.device_put(jax.random.normal(key, (2**14,)), jax.P("model")),
        lambda weights, batch: jnp.sum(weights**2),
    )
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh), pytest.warns(UserWarning, match="result.save"), limit_file_size(2**14):
        result = run_sweep(tmp_path, task)
    assert result.best.hyperparams == {"learning_rate": 0.1}
    assert list_files(tmp_path) == ["sweep.json", "sweep.lock"]
