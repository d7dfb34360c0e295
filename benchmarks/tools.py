"""Everything else that a user waits for, and how near a sweep comes to the machine's limit."""

import dataclasses
import importlib.util
import itertools
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import gradtransforms as gt
from benchmarks import workloads
from benchmarks.sweeps import Case, cold
from benchmarks.timing import Row, Timing, time_alternately, timed


def time_imports(rounds):
    def prepare_import(module):
        return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)

    times = time_alternately(
        {x: prepare_import(x) for x in ("gradtransforms", "optax")}, rounds, warm=False
    )
    yield Row("import gradtransforms", times["gradtransforms"], "import optax", times["optax"])


def time_smoothness(width, rounds):
    model = workloads.digits_mlp(width)
    params, batch = model.init(jax.random.key(0)), tuple(x[:256] for x in model.train)
    count = sum(x.size for x in jax.tree.leaves(params))
    for norm in gt.norms.L2(), gt.norms.Linf():
        estimate = jax.jit(lambda p, n=norm: gt.smoothness(lambda p: model.loss(p, batch), p, n))
        first, found = timed(lambda f=estimate: f(params))
        again = Timing.of([timed(lambda f=estimate: f(params))[0] for _ in range(rounds)])
        work = f"smoothness, {type(norm).__name__}, {count:,} parameters"
        yield Row(work, again, note=f"H is {found:.4g}; the first call takes {Timing(first)}")


def time_reports(trials, rounds):
    result = Case("", workloads.quadratic(), trials, 1000).run_sweep()
    times = time_alternately(
        {"ranked table": result.__repr__, "to_dataframe": result.to_dataframe}, rounds
    )
    yield from (Row(f"{name}, {trials:,} trials", time) for name, time in times.items())


def time_checkpoints(case, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        folders = (f"{scratch}/{i}" for i in itertools.count())
        sides = {"saved": lambda: case.run_sweep(checkpoint=next(folders)), "plain": case.run_sweep}
        times = time_alternately(sides, rounds)
        yield Row(f"sweep with checkpoint, {case}", times["saved"], "ours, without", times["plain"])
        times = time_alternately({"load": lambda: gt.load(f"{scratch}/0")}, rounds)
        yield Row("load that checkpoint", times["load"])


def time_second_sweep(case):
    first = cold(case.run_sweep)[0]
    others = dataclasses.replace(case, optimizers={"Adam": (gt.adam, None, 2e-4, 1e-2)})
    yield Row(
        f"second sweep, new rates, {case}",
        Timing(timed(others.run_sweep)[0]),
        "ours, the first",
        Timing(first),
    )


def measure_flop_rates(widths, size, steps):
    x = jnp.ones((size, size))
    peak = 2 * size**3 / time_alternately({"": lambda: x @ x}, 5)[""].seconds
    for width in widths:
        case = Case(f"digits MLP {width}", workloads.digits_mlp(width), 8, steps)
        sizes = [64, width, width, 10]
        # Three products for each layer, but the first needs no gradient of its input.
        flops = 2 * 64 * (3 * np.dot(sizes[:-1], sizes[1:]) - 64 * width) * case.trials * steps
        time = time_alternately({"": case.run_sweep}, 2)[""]
        rate = flops / time.seconds
        note = (
            f"{rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a {size}² product's {peak / 1e9:.0f}"
        )
        yield Row(f"compiled sweep, {case}", time, note=note)


def rows(options):
    quick, rounds = options.quick, 1 if options.quick else 3
    yield from time_imports(rounds)
    yield from time_smoothness(8 if quick else 970, 1)
    if importlib.util.find_spec("pandas"):
        yield from time_reports(10 if quick else 10_000, rounds)
    case = Case("digits MLP 128", workloads.digits_mlp(), *((2, 10) if quick else (32, 2000)))
    if importlib.util.find_spec("orbax"):
        yield from time_checkpoints(case, rounds)
    yield from time_second_sweep(dataclasses.replace(case, trials=4, steps=100))
    yield from measure_flop_rates(*(([8], 64, 10) if quick else ([128, 512], 2048, 500)))
