"""Checkpoints under `jax.distributed`. As a script, this is one host: DIRECTORY PORT INDEX."""

import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from two_hosts import run_on_two_hosts

import gradtransforms as gt

TASK = gt.Task(
    lambda key: jax.device_put(jnp.arange(8.0), jax.P("model")),
    lambda weights, batch: jnp.sum(weights**2) / 2,
)
EXPECTED_PARAMS = np.arange(8) * 0.5**8


def run_sweep(directory=None, task=TASK, **options):
    trials = {"learning_rate": [0.1, 0.5]}
    return gt.sweep(task, gt.sgd, trials, steps=8, eval_every=4, checkpoint=directory, **options)


def create_mesh(devices):
    return jax.sharding.Mesh(np.array(devices), ("model",))


def raise_interrupt(*arguments):
    raise KeyboardInterrupt


def run_host(directory, port, process_index):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, process_index)
    with jax.set_mesh(create_mesh(jax.local_devices())):
        with pytest.raises(KeyboardInterrupt):
            run_sweep(directory / "local", callback=raise_interrupt)
        run_sweep(directory / "local").save(directory / f"saved-by-{process_index}")
        reopened = run_sweep(directory / "local", callback=raise_interrupt)
    assert reopened.best.params.addressable_shards[0].data.shape == (4,)

    with jax.set_mesh(create_mesh(jax.devices())):
        result = run_sweep()
    result.save(directory / "global")  # the mesh is no longer set

    # Process 0 writes, and both must learn of its failure. Batches from a list are streamed.
    def obstruct_snapshot(*arguments):
        (directory / "obstructed" / "snapshot.npz").mkdir(exist_ok=True)

    task = dataclasses.replace(TASK, data=[np.zeros(1)])
    with jax.set_mesh(create_mesh(jax.devices())), pytest.warns(UserWarning, match="not stored"):
        run_sweep(directory / "obstructed", task, callback=obstruct_snapshot, seeds=4)

    if process_index == 0:  # reading must not wait for the other process
        np.testing.assert_allclose(gt.load(directory / "global").best.params, EXPECTED_PARAMS)


@pytest.mark.slow
def test_each_host_saves_and_resumes_on_its_own_mesh(tmp_path):
    codes, errors = run_on_two_hosts(__file__, tmp_path)
    assert codes == [0, 0], errors
    for name in "local/process-0", "local/process-1", "saved-by-0", "saved-by-1", "global":
        np.testing.assert_allclose(gt.load(tmp_path / name).best.params, EXPECTED_PARAMS)


if __name__ == "__main__":
    run_host(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
