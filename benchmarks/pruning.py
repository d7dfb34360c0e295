"""Pruned sweeps beside `jit(vmap(scan))` over the same trials, and their winners on fresh seeds."""

import statistics
import warnings

import numpy as np
import optax
from scipy.stats import qmc

import gradtransforms as gt
from benchmarks import workloads
from benchmarks.handwritten import Handwritten
from benchmarks.sweeps import cold
from benchmarks.timing import Row, Timing

PEER = "jit(vmap(scan))"
NAMES = "learning_rate", "b1", "b2", "weight_decay"
FRESH_SEED_COUNT = 5


def make_settings(count, varied):
    """Rates alone, or quasi-random points in all four settings, with one trial in each row."""
    if varied == 1:
        return np.geomspace(1e-4, 0.3, count)[:, None]
    low, high = [-4, -2, -3.5, -4], [-0.5, -0.5, -1.2, 0]
    points = 10 ** qmc.scale(qmc.Sobol(4, seed=0).random(count), low, high)
    points[:, 1:3] = 1 - points[:, 1:3]
    return points


def run_sweep(workload, table, steps, **options):
    def make_adam(learning_rate, b1=0.9, b2=0.999, weight_decay=None):
        rate = gt.warmup_cosine(learning_rate, steps // 20, steps)
        return gt.adam(rate, b1, b2, weight_decay=weight_decay)

    trials = dict(zip(NAMES, table.T))
    with warnings.catch_warnings(action="ignore"):
        return gt.sweep(workload.task(), make_adam, trials, steps=steps, progress=False, **options)


def build_peer_sweep(workload, table, steps):
    shape = optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)

    def make_adam(row):
        if len(row) == 1:
            return optax.adam(lambda count: row[0] * shape(count))
        return optax.adamw(lambda count: row[0] * shape(count), row[1], row[2], weight_decay=row[3])

    return Handwritten(workload, make_adam, table, 1, steps).vmap_scan()


def list_problems(options):
    """Each workload, the settings that are varied, and steps for which the peer takes 30 s."""
    if options.quick:
        yield "digits MLP 8", workloads.digits_mlp(8, 1), 1, 40
        return
    yield "digits MLP 128", workloads.digits_mlp(), 4, 3840
    yield "physics-informed 32", workloads.physics_informed(), 1, 2560
    if data := options.data:
        yield "airfoil noise 64", workloads.airfoil_noise(data), 1, 24_320
        yield "airfoil CFD 64", workloads.airfoil_cfd(data), 4, 21_760
        yield "transformer 32", workloads.transformer(data, 32, 1, 16, 8), 4, 1600
        yield "sparse text", workloads.sentiment(data), 1, 102_400


def measure_on_fresh_seeds(workload, table, steps, trials):
    """Return each trial's geometric mean loss over seeds that no sweep chose by."""
    unique, inverse = np.unique(trials, return_inverse=True)
    result = run_sweep(workload, table[unique], steps, seeds=1 + FRESH_SEED_COUNT)
    return np.exp(np.log(result.seed_scores[:, 1:]).mean(1))[inverse]


def race_sweeps(name, workload, table, steps):
    """Time a pruned sweep before and after the peer. Return its row, and the winners' ratio."""

    def run_pruned_sweep():
        return run_sweep(workload, table, steps, prune=True)

    before, result = cold(run_pruned_sweep)
    peer, (scores, _) = cold(build_peer_sweep(workload, table, steps))
    timing = Timing.of([before, cold(run_pruned_sweep)[0]])
    winners = [result.best.trial, np.nanargmin(scores)]
    pruned_loss, full_loss = measure_on_fresh_seeds(workload, table, steps, winners)
    work = f"{name}, {table.shape[1]} of 4 settings, {steps:,} steps"
    note = f"on fresh seeds {pruned_loss:.3g} against {full_loss:.3g}"
    return Row(work, timing, PEER, Timing(peer), 15, note), pruned_loss / full_loss


def rows(options):
    ratios, loss_ratios = [], []
    for name, workload, varied, steps in list_problems(options):
        if options.only in name:
            table = make_settings(8 if options.quick else 128, varied)
            row, loss_ratio = race_sweeps(name, workload, table, steps)
            yield row
            ratios.append(row.ratio)
            loss_ratios.append(loss_ratio)
    if ratios:
        speed, loss = map(statistics.geometric_mean, (ratios, loss_ratios))
        yield Row("Geometric mean", note=f"{speed:.1f}x, with {loss:.2f} times the loss")
