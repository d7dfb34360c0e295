"""Time and peak memory as the trials, steps and data grow tenfold, each in a process of its own."""

import json
import subprocess
import sys
import threading
import time

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.sweeps import Case
from benchmarks.timing import Row, Timing, timed

PEER = "jit(vmap(scan))"


def measure_sweep(side, trials, steps, rows):
    """Seconds, and the most memory held beyond what the process had once the data was loaded."""
    x = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
    workload = workloads.regression(x, np.tanh(x[:, :1]), np.arange(rows) < 256, 64, 2)
    case, process = Case("", workload, trials, steps), psutil.Process()
    sweep = case.run_sweep if side == "ours" else case.build_peer_sweep(PEER)
    held = [process.memory_info().rss]

    def sample_memory():
        while True:
            held.append(process.memory_info().rss)
            time.sleep(0.01)

    threading.Thread(target=sample_memory, daemon=True).start()
    return timed(sweep)[0], max(held) - held[0]


def measure_in_subprocess(*arguments):
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def rows(options):
    base = np.array([4, 10, 1000] if options.quick else [128, 100, 200_000])
    growth = {"1x": 1, "10x trials": [10, 1, 1], "10x steps": [1, 10, 1], "10x data": [1, 1, 10]}
    for name, factor in list(growth.items())[: 1 if options.quick else None]:
        size = (base * factor).tolist()
        (ours, our_peak), (theirs, their_peak) = (
            measure_in_subprocess(side, *size) for side in ("ours", PEER)
        )
        work = "{}: {:,} trials, {:,} steps, {:,} rows".format(name, *size)
        note = f"peak {our_peak / 1e6:.0f} MB against {their_peak / 1e6:.0f} MB"
        yield Row(work, Timing(ours), PEER, Timing(theirs), note=note)


if __name__ == "__main__":
    print(json.dumps(measure_sweep(*json.loads(sys.argv[1]))))
