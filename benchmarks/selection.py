"""The test loss of `tune`'s model when it has few validation rows, beside untuned AdamW's."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import gradtransforms as gt
from benchmarks import workloads
from benchmarks.timing import Row

STEPS, SPLIT_COUNT, WIDTH = 400, 10, 64


def list_datasets(options):
    """Yield a name, inputs, targets, and the numbers of training and validation rows."""
    yield "iris", *datasets.load_iris(return_X_y=True), 60, 20
    if options.quick:
        return
    yield "breast cancer", *datasets.load_breast_cancer(return_X_y=True), 250, 40
    yield "breast cancer", *datasets.load_breast_cancer(return_X_y=True), 250, 114
    yield "wine", *datasets.load_wine(return_X_y=True), 80, 30
    yield "digits", *datasets.load_digits(return_X_y=True), 600, 150
    yield "diabetes", *datasets.load_diabetes(return_X_y=True), 220, 60
    if options.data:
        table = np.loadtxt(options.data / "airfoil_cfd_6d.csv", delimiter=",", skiprows=1)
        yield "airfoil CFD", table[:, :6], table[:, 6], 500, 100


def standardize_columns(values, training_rows):
    deviation = values[training_rows].std(0)
    return np.float32((values - values[training_rows].mean(0)) / np.where(deviation, deviation, 1))


def build_task(x, y, training_count, validation_count, seed):
    """Return a task on one random split, and a function that gives a model's test loss."""
    order = np.random.default_rng(seed).permutation(len(y))
    rows = np.split(order, [training_count, training_count + validation_count])
    is_classifier = y.dtype.kind == "i"
    x, y = standardize_columns(x, rows[0]), y if is_classifier else standardize_columns(y, rows[0])
    output_count = y.max() + 1 if is_classifier else 1
    init, apply = workloads.mlp([x.shape[1], WIDTH, WIDTH, output_count], jax.nn.relu)

    def compute_loss(params, batch):
        outputs = apply(params, batch[0])
        if is_classifier:
            return optax.softmax_cross_entropy_with_integer_labels(outputs, batch[1]).mean()
        return jnp.mean((outputs[:, 0] - batch[1]) ** 2)

    train, validation, test = ((x[indices], y[indices]) for indices in rows)
    task = gt.Task(
        init, compute_loss, gt.minibatches(train, 32), validation=gt.minibatches(validation, 32)
    )
    return task, lambda params: float(compute_loss(params, test))


def measure_test_losses(task, compute_test_loss, options):
    arguments = {"steps": 20 if options.quick else STEPS, "progress": False}
    with warnings.catch_warnings(action="ignore"):
        tuned = gt.tune(task, optimizers=[gt.adamw] if options.quick else None, **arguments)
        untuned = gt.sweep(task, optax.adamw(1e-3), keep="best", **arguments)
    return [compute_test_loss(result.best.params) for result in (tuned, untuned)]


def rows(options):
    for name, *dataset in list_datasets(options):
        if options.only in name:
            seeds = range(2 if options.quick else SPLIT_COUNT)
            losses = np.array(
                [measure_test_losses(*build_task(*dataset, x), options) for x in seeds]
            )
            error = np.std(losses[:, 0] - losses[:, 1], ddof=1) / np.sqrt(len(losses))
            tuned, untuned = losses.mean(0)
            note = f"test loss {tuned:.3g} against {untuned:.3g}; the difference is ±{error:.2g}"
            yield Row(f"{name}, {dataset[-1]} validation rows", peer="optax.adamw", note=note)
