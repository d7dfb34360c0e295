"""A two-layer model on a mesh. As a script, it is one host: DIRECTORY PORT INDEX [kill]."""

import contextlib
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtransforms as gt

random = np.random.default_rng(0)
X, BACKBONE = random.normal(size=(64, 4)).astype("f"), random.normal(size=(4, 8)).astype("f")
Y = np.tanh(X.sum(1))
RATES = {"learning_rate": np.geomspace(1e-3, 0.1, 6)}


def create_mesh(kind="Auto", **axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), (AxisType[kind],) * len(axes))


def create_task(mesh=None, streamed=False):
    def shard_array(x, *spec):
        return x if mesh is None else jax.device_put(x, NamedSharding(mesh, P(*spec)))

    row_axis = "data" if mesh is not None and "data" in mesh.axis_names else None
    backbone = shard_array(BACKBONE)

    def init(key):
        hidden, head = jax.random.normal(key, (8, 16)) / 3, jnp.full(16, 0.1)
        return {"hidden": shard_array(hidden, None, "model"), "head": shard_array(head, "model")}

    def loss(params, batch):
        outputs = (jnp.tanh(batch[0] @ backbone @ params["hidden"]) * params["head"]).sum(1)
        return jnp.mean((outputs - batch[1]) ** 2)

    data = gt.minibatches((shard_array(X, row_axis), shard_array(Y, row_axis)), 16)
    if streamed:
        data = [(shard_array(X[i::4], row_axis), shard_array(Y[i::4], row_axis)) for i in range(4)]
    return gt.Task(init, loss, data, validation=gt.minibatches((X, Y), 48))


def run_sweep(mesh=None, optimizer=gt.adam, streamed=False, **options):
    options = {"steps": 64, "eval_every": 16, "prune": True, "keep": "best"} | options
    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        return gt.sweep(create_task(mesh, streamed), optimizer, RATES, **options)


def kill_after_save(trial, seed, step, metrics):
    if step == 32:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    from gradtransforms.storage import checkpoints

    directory, port, index, *kill_flag = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(index))
    checkpoints.MIN_SAVE_INTERVAL = checkpoints.SAVE_INTERVAL_FACTOR = 0 if kill_flag else 1e6
    options = {"checkpoint": directory, "callback": kill_after_save if kill_flag else None}
    best = run_sweep(create_mesh(model=2, trials=2), trial_axis="trials", **options).best
    assert not best.params["hidden"].is_fully_addressable
    assert best.opt_state.mu["hidden"].addressable_shards[0].data.shape == (8, 8)
