"""What each option of a sweep costs, at a usual size and at ten times it, compile time included."""

import tempfile
import warnings

import jax.numpy as jnp
import numpy as np

import gradtransforms as gt
from benchmarks.sweeps import cold
from benchmarks.timing import Row, Timing

NETWORK = gt.problems.airfoil()


def run_sweep(task=NETWORK, trials=8, steps=1000, **options):
    table = (
        {"learning_rate": np.geomspace(1e-4, 0.1, trials)} if isinstance(trials, int) else trials
    )
    with warnings.catch_warnings(action="ignore"):
        return gt.sweep(task, gt.adam, table, steps=steps, progress=False, **options)


def prepare_extension(count):
    first = run_sweep(trials=count)
    return lambda: first.extend({"learning_rate": np.geomspace(2e-4, 0.2, count)})


def prepare_validated_sweep(rows, listed):
    x, y = (np.resize(a, (rows, *a.shape[1:])) for a in NETWORK.data.arrays)
    batches = [(x[i : i + 500], y[i : i + 500]) for i in range(0, rows, 500)]
    validation = batches if listed else gt.minibatches((x, y), 500)
    task = gt.Task(NETWORK.init, NETWORK.loss, NETWORK.data, validation=validation)
    return lambda: run_sweep(task, eval_every=100)


def prepare_streamed_sweep(steps):
    x, y = map(np.asarray, NETWORK.data.arrays)
    epoch = [(x[i : i + 60], y[i : i + 60]) for i in range(0, len(x), 60)]
    return lambda: run_sweep(
        gt.Task(NETWORK.init, NETWORK.loss, epoch, NETWORK.evaluate), steps=steps
    )


def make_quadratic_task(leaves, size):
    def loss(params, batch):
        return sum(jnp.sum(x**2) for x in params)

    return gt.Task(lambda key: [jnp.full(size, 1.0 + i) for i in range(leaves)], loss)


def prepare_checkpointed_sweep(size):
    def save_and_load():
        with tempfile.TemporaryDirectory() as folder:
            run_sweep(make_quadratic_task(10, size // 10), 2, 10, checkpoint=folder)
            return gt.load(folder).best.params

    return save_and_load


def prepare_grouped_sweep(count):
    task = gt.Task(lambda key, size: jnp.ones(size), lambda w, batch: jnp.sum(w**2))
    return lambda: run_sweep(task, gt.grid(learning_rate=0.1, size=range(1, count + 1)), 10)


def bind_sweep_options(**options):
    return lambda steps: lambda: run_sweep(steps=steps, **options)


FEATURES = {
    "plain, {:,} steps": (1000, bind_sweep_options()),
    'keep="best", {:,} steps': (1000, bind_sweep_options(keep="best")),
    'keep="average", {:,} steps': (1000, bind_sweep_options(keep="average")),
    "eval_every=1, {:,} steps": (100, bind_sweep_options(eval_every=1)),
    "a callback at every step, {:,} steps": (
        100,
        bind_sweep_options(eval_every=1, callback=lambda *_: 0),
    ),
    "a list with a short last batch, {:,} steps": (1000, prepare_streamed_sweep),
    "extend by {:,} trials": (8, prepare_extension),
    "validation by minibatches, {:,} rows": (
        10_000,
        lambda rows: prepare_validated_sweep(rows, False),
    ),
    "validation by a list, {:,} rows": (10_000, lambda rows: prepare_validated_sweep(rows, True)),
    "checkpoint and load, {:,} parameters": (3_000_000, prepare_checkpointed_sweep),
    "{:,} static groups": (10, prepare_grouped_sweep),
    "{:,} leaves": (200, lambda leaves: lambda: run_sweep(make_quadratic_task(leaves, 8), 2, 10)),
}


def rows(options):
    for name, (size, build) in list(FEATURES.items())[: 1 if options.quick else None]:
        if options.only in name:
            size = size // 100 if options.quick else size
            usual, larger = (Timing(cold(build(n))[0]) for n in (size, 10 * size))
            yield Row(name.format(size), usual, note=f"ten times the size takes {larger}")
