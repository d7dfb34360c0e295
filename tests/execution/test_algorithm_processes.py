"""An `Algorithm` across processes. As a script, this is one of them: DIRECTORY [PORT INDEX]."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from two_hosts import run_on_two_hosts

import gradtransforms as gt

RATES = np.linspace(0.005, 0.04, 8)


def init(key, seed):
    x = jnp.arange(4.0) + seed
    is_on_mesh = not jax.sharding.get_abstract_mesh().empty
    return {"x": jax.device_put(x, jax.P("model")) if is_on_mesh else x, "key": key}


def step(train_state, batch, rate):
    next_state = {
        "x": (1 - rate) * train_state["x"],
        "key": jax.random.split(train_state["key"])[0],
    }
    return next_state, {"error": jnp.sum(train_state["x"])}


def run_sweep(directory=None, **options):
    options |= {"steps": 64, "seeds": 2, "eval_every": 8, "prune": True, "checkpoint": directory}
    return gt.sweep(gt.Algorithm(init, step), trials={"rate": RATES}, **options)


def assert_closed_form(result):
    assert np.flatnonzero(~result.pruned).tolist() == [6, 7]
    factors = ((1 - RATES[6:, None]) ** np.arange(57, 64)).mean(1)
    np.testing.assert_allclose(result.seed_scores[6:], np.outer(factors, [6, 10]), rtol=1e-4)
    np.testing.assert_allclose(result.best.train_state["x"], np.arange(4) * 0.96**64, rtol=1e-4)


def test_a_killed_sweep_resumes(tmp_path):
    assert subprocess.run([sys.executable, __file__, tmp_path]).returncode == -signal.SIGKILL
    steps = []
    assert_closed_form(
        run_sweep(tmp_path, callback=lambda trial, seed, step, _: steps.append(step))
    )
    assert min(steps) > 16


def test_a_stored_checkpoint_resumes(tmp_path):
    stored = Path(__file__).parents[1] / "storage" / "format_3" / "algorithm_unfinished"
    assert_closed_form(run_sweep(shutil.copytree(stored, tmp_path / "copy")))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("trial_axis", [None, "trials"])
def test_the_state_stays_sharded_on_a_mesh(kind, trial_axis):
    shape, types = (2, 1) if trial_axis else (1, 2), (jax.sharding.AxisType[kind],) * 2
    with jax.set_mesh(jax.make_mesh(shape, ("trials", "model"), types)):
        assert_closed_form(result := run_sweep(trial_axis=trial_axis))
        assert result.best.train_state["x"].addressable_shards[0].data.size == 4 // shape[1]


@pytest.mark.slow
def test_two_hosts_divide_the_trials(tmp_path):
    codes, errors = run_on_two_hosts(__file__, tmp_path)
    assert codes == [0, 0], errors


def kill_process(trial, seed, step, metrics):
    if step == 48:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    from gradtransforms.storage import checkpoints

    directory, *host = sys.argv[1:]
    checkpoints.MIN_SAVE_INTERVAL = checkpoints.SAVE_INTERVAL_FACTOR = 0
    if host:
        jax.distributed.initialize(f"127.0.0.1:{host[0]}", 2, int(host[1]))
    assert_closed_form(run_sweep(directory, callback=None if host else kill_process))
