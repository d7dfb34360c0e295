"""Run the tests and the main benchmarks on a GPU, and print tables of ratios."""

import argparse
import math
import platform
import sys
import time
from pathlib import Path

import jax
import optax

from benchmarks.gpu import calibration, correctness, steps, sweeps
from benchmarks.gpu.processes import MeasurementError, run_isolated
from benchmarks.report import format_header, format_row
from benchmarks.timing import Row
from gradtransforms.execution import resource_limits

DEFAULT_GROUPS = {
    "correctness": correctness.list_checks,
    "steps": steps.list_steps,
    "sweeps": sweeps.list_full_sweeps,
    "pruning": sweeps.list_pruned_sweeps,
    "tuning": sweeps.list_studies,
}
GROUPS = DEFAULT_GROUPS | {
    "options": calibration.list_compiler_options,
    "costs": calibration.list_costs,
    "allocators": calibration.list_allocators,
}
"""Each takes the parsed arguments, and yields pairs of a name and a function that yields rows."""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"any of {', '.join(GROUPS)}; by default {', '.join(DEFAULT_GROUPS)}",
    )
    add("--data", type=Path, metavar="DIR", help="the directory of data sets")
    add("--quick", action="store_true", help="only check that everything runs, on any device")
    add("--only", default="", metavar="TEXT", help="measurements whose name contains TEXT")
    add("--timeout", type=float, default=math.inf, metavar="SECONDS", help="for the whole command")
    add("--test-timeout", type=float, default=180, metavar="SECONDS", help="for pytest")
    add("--tests", nargs="+", default=correctness.TEST_PATHS, metavar="PATH", help="for pytest")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if options.data is None and not options.quick:
        parser.error("--data is required without --quick")
    options.deadline = time.monotonic() + options.timeout
    return options


def main():
    options = parse_arguments()
    # This process never initializes a backend, so it takes none of the device's memory.
    backend, device_kind = run_isolated(correctness.get_device, deadline=options.deadline)
    if backend != "gpu" and not options.quick:
        sys.exit(f"JAX's default backend is {backend!r}, but 'gpu' is required without --quick.")
    print(
        f"Python {platform.python_version()}, JAX {jax.__version__}, optax {optax.__version__}, "
        f"{device_kind}, {resource_limits.get_cpu_count()} cores"
    )
    failure_count = 0
    for group in options.groups or DEFAULT_GROUPS:
        print(format_header(group), flush=True)
        start = time.monotonic()
        for name, measure in GROUPS[group](options):
            if options.only not in name:
                continue
            try:
                for row in measure():
                    print(format_row(row), flush=True)
            except MeasurementError as error:
                failure_count += 1
                print(format_row(Row(name, note=f"FAILED: {error}")), flush=True)
        print(f"\nThis group took {time.monotonic() - start:.0f} s.", flush=True)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
