"""Compare seven optimizers on a network that predicts the air pressure around an airfoil."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import numpy as np

import gradtransforms as gt
from gradtransforms.reports import plots

OPTIMIZERS: dict[str, tuple[Any, float, float]] = {
    "SGD": (gt.sgd, 0.01, 3),
    "momentum": (functools.partial(gt.sgd, momentum=0.9), 3e-3, 3),
    "AdaGrad": (gt.adagrad, 3e-3, 10),
    "RMSProp": (gt.rmsprop, 3e-4, 0.3),
    "Adam": (gt.adam, 3e-4, 0.3),
    "Muon": (gt.muon, 3e-4, 0.3),
    "SOAP": (gt.soap, 3e-4, 0.3),
}


def add_schedule(optimizer: Any) -> Any:
    return lambda learning_rate, steps: optimizer(
        gt.warmup_cosine(learning_rate, steps / 20, steps)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gradtransforms", description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a plot of the sweep")
    parser.add_argument("--steps", type=int, default=1500, help="steps in each run (default 1500)")
    parser.add_argument("--seconds", type=float, default=15, help="time for tune (default 15)")
    options = parser.parse_args()
    if options.steps < 1 or not options.seconds > 0:
        parser.error("--steps and --seconds must be positive")
    axes = None
    if options.plot:
        try:
            axes = plots.create_axes(2)
            axes[0].figure.savefig(options.plot)  # detect an invalid file name before training
        except (ModuleNotFoundError, OSError, ValueError) as error:
            parser.error(str(error))

    print(__doc__, flush=True)
    start_time = time.perf_counter()
    result = gt.sweep(
        gt.problems.airfoil(),
        {name: add_schedule(factory) for name, (factory, *_) in OPTIMIZERS.items()},
        {
            name: gt.grid(learning_rate=np.geomspace(low, high, 8))
            for name, (_, low, high) in OPTIMIZERS.items()
        },
        steps=options.steps,
        seeds=5,
    )
    print(result)
    seconds = time.perf_counter() - start_time
    print(f"The score is the mean squared error on unseen airfoils. It took {seconds:.0f} s.")
    if axes is not None:
        result.plot(axes)[0].figure.savefig(options.plot, dpi=110)
        print(f"Saved {options.plot}")

    print(f"\nWith no optimizer or range given, gt.tune(task, seconds={options.seconds:g}) finds:")
    try:
        tuned = gt.tune(gt.problems.airfoil(), seconds=options.seconds)
    except TimeoutError as error:
        parser.error(str(error))
    print(f"a score of {tuned.best.score:.4g}, against {result.best.score:.4g} above.")
    print(*str(tuned).splitlines()[-2:], sep="\n")


if __name__ == "__main__":
    main()
