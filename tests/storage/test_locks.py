"""Checkpoints on a file system that does not support `flock`."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest
import regression

import gradtransforms as gt

fcntl = pytest.importorskip("fcntl", reason="flock needs a POSIX system")

KILLED_JOB = """
import errno, fcntl, os, signal, socket, sys
import gradtransforms as gt

def fail_flock(*arguments):
    raise OSError(errno.ENOSYS, "flock is not supported")

fcntl.flock, socket.gethostname = fail_flock, lambda: "another-host"

def kill_process(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)

gt.sweep(gt.problems.quadratic(), gt.sgd, {"learning_rate": [0.1, 0.5]}, steps=8, eval_every=2,
         checkpoint=sys.argv[1], callback=kill_process, progress=True)
"""


def run_sweep(directory=None, **options):
    task, trials = regression.PARABOLA, {"learning_rate": [0.1, 0.5]}
    return gt.sweep(task, gt.sgd, trials, steps=8, eval_every=2, checkpoint=directory, **options)


def disable_flock(monkeypatch, error_number):
    def fail_flock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_flock)


def skip_sleeps(monkeypatch):
    """Make `time.sleep` advance the clocks and return at once."""
    offset = 0.0

    def advance_clocks(seconds):
        nonlocal offset
        offset += seconds

    for name in "monotonic", "perf_counter":
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock: clock() + offset)
    monkeypatch.setattr(time, "sleep", advance_clocks)


@pytest.fixture(scope="module")
def killed_job(tmp_path_factory):
    """The checkpoint directory and the stderr of a sweep that was killed on another host."""
    directory = tmp_path_factory.mktemp("killed")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(directory, callback=regression.interrupt_after(1))
    command = [sys.executable, "-c", KILLED_JOB, directory]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert process.returncode == -signal.SIGKILL, process.stderr
    return directory, process.stderr


def test_a_job_that_was_killed_on_another_host_resumes(killed_job, monkeypatch):
    directory, _ = killed_job
    disable_flock(monkeypatch, errno.ENOSYS)
    skip_sleeps(monkeypatch)
    regression.assert_same_result(run_sweep(directory), run_sweep())
    regression.assert_same_result(gt.load(directory), run_sweep())


def test_a_killed_job_leaks_no_semaphore(killed_job):
    _, stderr = killed_job
    assert "semaphore" not in stderr


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_sweep_saves_and_reopens(error_number, tmp_path, monkeypatch):
    disable_flock(monkeypatch, error_number)
    result = run_sweep(tmp_path)
    regression.assert_same_result(gt.load(tmp_path), result)
    regression.assert_same_result(
        run_sweep(tmp_path, callback=regression.interrupt_after(1)), result
    )


@pytest.mark.parametrize("second_writer_has_flock", [False, True])
def test_a_second_live_writer_is_refused(second_writer_has_flock, tmp_path, monkeypatch):
    refusals = []

    def start_second_writer(*arguments):
        if not refusals:
            if second_writer_has_flock:
                monkeypatch.undo()
            refusals.append(pytest.raises(RuntimeError, run_sweep, tmp_path))

    disable_flock(monkeypatch, errno.ENOLCK)
    regression.assert_same_result(
        run_sweep(tmp_path, callback=start_second_writer), gt.load(tmp_path)
    )
    assert refusals[0].match("Another sweep is running")


def test_a_writer_that_lost_its_lease_saves_nothing(tmp_path, monkeypatch):
    def remove_lease(*arguments):
        (tmp_path / "sweep.lease").unlink(missing_ok=True)

    disable_flock(monkeypatch, errno.ENOLCK)
    with pytest.warns(UserWarning, match="nothing more is saved"):
        run_sweep(tmp_path, callback=remove_lease)
    assert not (tmp_path / "snapshot.npz").exists()
