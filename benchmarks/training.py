"""Training time to the validation loss that tuned AdamW ends on.

Each optimizer's rate is tuned at the full budget of steps, under one warm-up cosine schedule: three
rates are tried, and then more until the best lies between two others. It then tries ever shorter
schedules, retuned in the same way, while the mean over seeds stays near the target. AdamW does so
too.
"""

import warnings

import jax
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

import gradtransforms as gt
from benchmarks import workloads
from benchmarks.handwritten import Handwritten
from benchmarks.timing import Row, Timing, timed

PEER = "optax.adamw"
SHARES = [1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.125, 0.09, 0.0625, 0.045, 0.03]
FIRST_RATE, SPACING, NEAR = 0.024, 2.5, 1.15


def optax_muon(learning_rate):
    """optax's Muon at its best: with our scale, and with the leaves routed as ours are."""

    def axes(params):
        routes = gt.routing(gt.muon(1.0), params).values()
        numbers = [x.axes and MuonDimensionNumbers(x.axes.rows, x.axes.columns) for x in routes]
        return jax.tree.unflatten(jax.tree.structure(params), numbers)

    return optax.contrib.muon(learning_rate, consistent_rms=0.2, muon_weight_dimension_numbers=axes)


OPTIMIZERS = {PEER: optax.adamw, "optax.contrib.muon": optax_muon, "muon": gt.muon, "soap": gt.soap}


class Contender:
    def __init__(self, workload, build, budget, seeds):
        self.workload, self.build, self.budget, self.seeds = workload, build, budget, seeds
        self.rate, self.loss = self.tune(FIRST_RATE, budget)

    def tune(self, middle, steps):
        """The best of the rates that are powers of `SPACING` from `middle`, and its loss."""

        def factory(learning_rate):
            return self.build(gt.warmup_cosine(learning_rate, steps / 20, steps))

        losses, best = {}, 0
        while powers := [k for k in (best - 1, best, best + 1) if k not in losses and abs(k) < 4]:
            trials = gt.grid(learning_rate=middle * SPACING ** np.float64(powers))
            with warnings.catch_warnings(action="ignore"):
                options = {"steps": steps, "seeds": self.seeds, "progress": False}
                scores = gt.sweep(self.workload.task(), factory, trials, **options).score
            losses.update(zip(powers, np.nan_to_num(scores, nan=np.inf)))
            best = min(losses, key=losses.get)
        return middle * SPACING**best, losses[best]

    def shortest(self, target):
        """The fewest steps that reach the target, and their rate."""
        found, steps, rate, loss = None, self.budget, self.rate, self.loss
        for share in [*SHARES[1:], None]:
            found = (steps, rate) if loss <= 1.001 * target else found
            # A near miss may be overfitting, which a shorter schedule cures.
            if share is None or loss > NEAR * target:
                return found
            steps = max(1, round(share * self.budget))
            rate, loss = self.tune(rate, steps)

    def single_run(self, steps, rate):
        """The seconds to compile a plain training loop, and a function that times one run of it."""

        def factory(rate):
            return self.build(gt.warmup_cosine(rate, steps / 20, steps))

        loop = Handwritten(self.workload, factory, [rate], 1, steps)
        run = loop.loop_per_run() if self.workload.convolves else loop.scan_per_run()
        return max(timed(run)[0] - timed(run)[0], 0), lambda: timed(run)[0]


def problems(options):
    """Each problem's name and workload, its budget of steps, its seeds, and the ratio to reach."""
    if options.quick:
        yield "digits MLP 8", workloads.digits_mlp(8, 1), 6, 1, None
        return
    if data := options.data:
        # AdamW overfits the noise data in a longer run, which would make the target easier.
        yield "airfoil noise 64", workloads.airfoil_noise(data), 2000, 3, None
        yield "airfoil CFD 32", workloads.airfoil_cfd(data, 32), 8000, 3, 5
        yield "airfoil CFD 64", workloads.airfoil_cfd(data), 8000, 3, 5
        yield "transformer 64", workloads.transformer(data, batch_size=64), 500, 1, 1.7
    yield "physics-informed 32", workloads.physics_informed(), 8000, 3, 5
    yield "digits MLP 64", workloads.digits_mlp(64), 500, 3, None


def timed_rows(problem, field, reached, target, rounds):
    """A row for each contender, given the steps and the rate with which it reached the loss."""
    runs = {name: field[name].single_run(*found) for name, found in reached.items() if found}
    samples = [[run() for _, run in runs.values()] for _ in range(rounds)]
    times = dict(zip(runs, map(Timing.of, zip(*samples))))
    our_best = min({"muon", "soap"} & set(times), key=times.get, default=None)
    for name, x in field.items():
        work = f"{problem}, {name}"
        note = f"loss {x.loss:.4g} after {x.budget} steps at rate {x.rate:.2g}"
        if name not in times:
            yield Row(work, note=f"never reaches it; {note}")
            continue
        note = f"{reached[name][0]} steps; compiles in {Timing(runs[name][0])}; {note}"
        yield Row(work, times[name], PEER, times[PEER], target if name == our_best else None, note)


def rows(options):
    for problem, workload, budget, seeds, target in problems(options):
        if options.only not in problem:
            continue
        chosen = [PEER, "soap"] if options.quick else OPTIMIZERS
        field = {name: Contender(workload, OPTIMIZERS[name], budget, seeds) for name in chosen}
        reached = {name: x.shortest(field[PEER].loss) for name, x in field.items()}
        yield from timed_rows(problem, field, reached, target, 1 if options.quick else 3)
