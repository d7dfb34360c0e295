"""Sweeps of models that are large enough to keep a GPU or TPU busy."""

import functools

import jax
import numpy as np

from benchmarks import pruning, workloads
from benchmarks.sweeps import Case, cold, measure_case
from benchmarks.timing import Row, Timing


def compare_full_sweep(name, workload, trials, steps, rounds):
    return measure_case(Case(name, workload(), trials, steps), rounds)


def compare_pruned_sweep(name, workload, trials, steps, rounds):
    return pruning.race_sweeps(name, workload(), pruning.make_settings(trials, 4), steps)[0]


def compare_oversized_sweep(name, workload, trials, steps, rounds):
    """More trials than fit in memory at once, beside a loop that takes them one by one."""
    case, peer = Case(name, workload(), trials, steps), "jit(scan) per run"
    (ours, result), (theirs, scores) = cold(case.run_sweep), cold(case.build_peer_sweep(peer))
    note = f"best score {result.best.score:.4g} against {np.nanmin(scores):.4g}"
    return Row(str(case), Timing(ours), peer, Timing(theirs), 1, note)


def list_cases(options):
    """How to compare, then a name, the workload's builder, its trials and its steps."""

    def bind_transformer(width, depth, context, batch_size):
        shape = width, depth, context, batch_size, width // 64
        return functools.partial(workloads.transformer, options.data, *shape)

    if options.quick:
        for compare in compare_full_sweep, compare_pruned_sweep, compare_oversized_sweep:
            yield compare, "digits MLP 8", lambda: workloads.digits_mlp(8, 1), 4, 40
        return
    yield compare_full_sweep, "digits MLP 2048", lambda: workloads.digits_mlp(2048, 3), 16, 2000
    if options.data:
        yield compare_full_sweep, "transformer 512", bind_transformer(512, 4, 128, 32), 8, 200
        build_workload = bind_transformer(128, 2, 64, 32)
        yield compare_pruned_sweep, "pruned transformer 128", build_workload, 128, 1024
        yield compare_oversized_sweep, "transformer 768", bind_transformer(768, 6, 256, 64), 24, 8


def rows(options):
    if jax.default_backend() == "cpu" and not options.quick:
        yield Row("All", note="needs a GPU or TPU")
        return
    for compare, name, *rest in list_cases(options):
        if options.only in name:
            yield compare(name, *rest, 1 if options.quick else options.rounds)
