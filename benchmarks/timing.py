"""Timing two or more sides in turn, and the rows that report it."""

import importlib.util
import statistics
import time
from typing import NamedTuple

import jax


class Timing(NamedTuple):
    """The median of several measurements in seconds, and their range as a share of it."""

    seconds: float
    spread: float = 0.0

    @classmethod
    def of(cls, samples):
        median = statistics.median(samples)
        return cls(median, (max(samples) - min(samples)) / median)

    def __str__(self):
        scale, unit = next(x for x in UNITS if self.seconds >= 0.9995 * x[0] or x is UNITS[-1])
        spread = f" ±{50 * self.spread:.0f}%" if self.spread else ""
        return f"{self.seconds / scale:.3g} {unit}{spread}"


UNITS = [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]


class Row(NamedTuple):
    """One line of the report. A row with no peer gives only our time, or only a note."""

    work: str
    ours: Timing | None = None
    peer: str = ""
    theirs: Timing | None = None
    target: float | None = None
    note: str = ""

    @property
    def ratio(self):
        return self.theirs.seconds / self.ours.seconds if self.ours and self.theirs else None


def has_torch():
    """Whether PyTorch is a fair peer. Its tensors here are on the CPU."""
    return jax.default_backend() == "cpu" and importlib.util.find_spec("torch") is not None


def timed(function):
    """Call a function, wait for its result, and return the seconds and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def time_alternately(sides, rounds=7, at_least=0.05, warm=True):
    """Time each named function in turn, repeating calls until a sample lasts `at_least` seconds."""
    calls = dict.fromkeys(sides, 1)
    if warm:
        for name, function in sides.items():
            timed(function)
            calls[name] = max(1, int(at_least / timed(function)[0]))
    samples = {name: [] for name in sides}
    for _ in range(rounds):
        for name, function in sides.items():
            samples[name].append(statistics.mean(timed(function)[0] for _ in range(calls[name])))
    return {name: Timing.of(found) for name, found in samples.items()}
