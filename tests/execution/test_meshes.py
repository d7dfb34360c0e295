import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import regression
import sharded
from two_hosts import run_on_two_hosts

import gradtransforms as gt

pytestmark = pytest.mark.slow


def test_on_eight_devices():
    tests = Path(__file__).with_name("on_eight_devices.py")
    command = [sys.executable, "-m", "pytest", "-n", "0", "-p", "no:cacheprovider", tests]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_a_mesh_spans_two_hosts_which_are_killed_and_resume(tmp_path):
    codes, errors = run_on_two_hosts(sharded.__file__, tmp_path, "kill")
    assert -signal.SIGKILL in codes and (tmp_path / "snapshot.npz").exists(), errors
    codes, errors = run_on_two_hosts(sharded.__file__, tmp_path)
    assert codes == [0, 0], errors
    regression.assert_same_result(gt.load(tmp_path), sharded.run_sweep(), rtol=2e-3)
