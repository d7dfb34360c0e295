"""Running each measurement in a new process.

XLA keeps autotuning results for the life of a process, even after `jax.clear_caches`, so only a new
process compiles from cold. It also confines a crash, a hang or a full device to one measurement.
"""

import multiprocessing
import os
import time
import traceback

SHARED_DEVICE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""The environment of a process that uses the device at the same time as others."""

_context = multiprocessing.get_context("forkserver")
# Importing these initializes no backend, so it is safe to fork afterwards.
_context.set_forkserver_preload(["gradtransforms", "optax", "scipy.stats", "sklearn.datasets"])


class MeasurementError(Exception):
    """A subprocess raised an exception, crashed or timed out."""


def _send_result(connection, environment, function, args):
    os.environ.update(environment)
    try:
        connection.send(function(*args))
    except Exception as error:
        traceback.print_exc()
        connection.send(MeasurementError(f"{type(error).__name__}: {error}".splitlines()[0][:200]))


def run_isolated(function, *args, deadline, timeout=120, environment=None):
    """Return `function(*args)` from a new process.

    The process is killed after `timeout` seconds, or when `time.monotonic()` reaches `deadline`.
    """
    timeout = min(timeout, deadline - time.monotonic())
    if timeout <= 0:
        raise MeasurementError("not started before --timeout")
    receiver, sender = _context.Pipe(duplex=False)
    process = _context.Process(
        target=_send_result, args=(sender, environment or {}, function, args)
    )
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise MeasurementError(f"{function.__name__} timed out after {timeout:.0f} s")
        result = receiver.recv()
        process.join(2)  # so that it can release its semaphores
    except EOFError:
        process.join()
        raise MeasurementError(f"{function.__name__} exited with {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if isinstance(result, MeasurementError):
        raise result
    return result
