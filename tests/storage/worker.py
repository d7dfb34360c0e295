"""A sweep in its own process: worker.py DIRECTORY [kill N | full | host PORT INDEX DELAY]."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np

sys.path.append(str(Path(__file__).parents[1]))


def run_sweep(directory=None, streamed=True):
    import regression

    import gradtransforms as gt

    task = (
        regression.create_task(regression.iter_batches(256))
        if streamed
        else regression.create_task()
    )
    trials = {"learning_rate": np.geomspace(1e-3, 3, 13)}
    return gt.sweep(
        task, gt.adam, trials, steps=256, seeds=2, eval_every=32, prune=True, checkpoint=directory
    )


def run_tune(delay_seconds=0.0):
    """A search that stops runs at their best, and that pauses once in its callback."""
    import regression

    import gradtransforms as gt

    delays = [delay_seconds]
    options = {
        "steps": 40,
        "optimizers": [gt.sgd],
        "callback": lambda *_: time.sleep(delays.pop() if delays else 0),
    }
    return gt.tune(regression.create_task(), **options)


def kill_while_saving(directory, event_index):
    """Send SIGKILL at file operation number `event_index` of the saves."""
    events = iter(range(event_index))

    def audit_event(event, args):
        is_write = event == "open" and str(args[0]).startswith(directory) and "w" in str(args[1])
        if (is_write or event in ("os.rename", "os.remove")) and next(events, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_event)


def fill_the_disk_after_a_save(checkpoints):
    save = checkpoints.Checkpoint.save_state

    def save_then_fill(*args):
        save(*args)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))

    checkpoints.Checkpoint.save_state = save_then_fill


if __name__ == "__main__":
    directory, mode, *arguments = sys.argv[1:]
    if mode == "host":
        jax.distributed.initialize(f"127.0.0.1:{arguments[0]}", 2, int(arguments[1]))
        run_sweep(directory, streamed=False).save(f"{directory}-seen-by-{arguments[1]}")
        run_tune(delay_seconds=float(arguments[2]) * int(arguments[1])).save(
            f"{directory}-tuned-by-{arguments[1]}"
        )
        sys.exit()
    from gradtransforms.storage import checkpoints

    checkpoints.MIN_SAVE_INTERVAL = checkpoints.SAVE_INTERVAL_FACTOR = 0
    if mode == "kill":
        kill_while_saving(directory, int(arguments[0]))
    else:
        fill_the_disk_after_a_save(checkpoints)
    run_sweep(directory)
