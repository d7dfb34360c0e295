import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import regression

import gradtransforms as gt

pytest.importorskip("resource")
import worker  # noqa: E402


def start_worker(*arguments):
    command = [sys.executable, Path(worker.__file__), *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process):
    try:
        return process.communicate(timeout=240)[1]
    finally:
        process.kill()


def test_kill_9_in_the_middle_of_saving_loses_nothing(tmp_path):
    for event_index in 1, 22, 33:
        process = start_worker(tmp_path, "kill", event_index)
        errors = wait_for_exit(process)
        assert process.returncode == -signal.SIGKILL, errors
    assert (tmp_path / "snapshot.npz").exists()
    regression.assert_same_result(worker.run_sweep(tmp_path), worker.run_sweep(), rtol=1e-4)


def test_a_full_disk_is_a_warning_and_loses_nothing(tmp_path):
    process = start_worker(tmp_path, "full")
    assert "earlier saves are intact" in wait_for_exit(process) and process.returncode == 0
    assert (tmp_path / "snapshot.npz").exists()
    regression.assert_same_result(worker.run_sweep(tmp_path), worker.run_sweep(), rtol=1e-4)


# The slow case outlasts the 30 s for which a collective would wait.
@pytest.mark.parametrize("delay", [0, pytest.param(35, marks=pytest.mark.slow)])
def test_two_hosts_each_get_the_result_of_one(delay, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [start_worker(tmp_path / "run", "host", port, index, delay) for index in range(2)]
    errors = list(map(wait_for_exit, processes))
    assert [process.returncode for process in processes] == [0, 0], errors
    expected = worker.run_sweep(streamed=False)
    for name in "run-seen-by-0", "run-seen-by-1", "run/process-1":
        regression.assert_same_result(gt.load(tmp_path / name), expected, rtol=1e-4)
    regression.assert_same_result(
        gt.load(tmp_path / "run-tuned-by-1"), worker.run_tune(), rtol=1e-4
    )
