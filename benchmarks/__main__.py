"""Measure each speed target beside its peer, and print tables of ratios."""

import argparse
import importlib
import os
import platform
from pathlib import Path

import jax
import optax

from benchmarks.report import format_header, format_row

GROUPS = [
    "tuning", "long_tuning", "selection", "sweeps", "pruning", "scaling", "features", "steps",
    "muon", "sparse", "training", "tools", "accelerator",
]  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of real data sets")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    parser.add_argument("--only", default="", metavar="TEXT", help="workloads whose name has TEXT")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time each whole sweep")
    parser.add_argument("--studies", type=Path, metavar="FILE", help="reuse Optuna's results")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    if options.data is None:
        print("Without --data, the workloads that need a download are left out.")
    print(
        f"Python {platform.python_version()}, JAX {jax.__version__}, optax {optax.__version__}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    )
    for group in options.groups or GROUPS:
        print(format_header(group), flush=True)
        for row in importlib.import_module(f"benchmarks.{group}").rows(options):
            print(format_row(row), flush=True)


if __name__ == "__main__":
    main()
