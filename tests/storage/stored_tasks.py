"""The calls that wrote the stored checkpoints of validated sweeps and of `tune`."""

import jax.numpy as jnp
import numpy as np
import optax
import regression
from regression import DATA, X, Y

import gradtransforms as gt

RATES = [0.01, 0.03]
BATCHES = [(X[:32], Y[:32]), (X[32:48], Y[32:48]), (X[48:], 9 * Y[48:])]
LABELS = np.int32(Y > 0)


def init_ones(key):
    return jnp.ones(3)


def compute_rmse(weights, batch):
    return {"rmse": jnp.sqrt(regression.loss(weights, batch))}


def compute_log_loss(weights, batch):
    return optax.sigmoid_binary_cross_entropy(batch[0] @ weights, batch[1]).mean()


def run_validated_sweep(evaluate, **options):
    task = gt.Task(init_ones, regression.loss, DATA, evaluate, validation=BATCHES)
    return gt.sweep(task, gt.sgd, {"learning_rate": RATES}, steps=64, eval_every=16, **options)


def run_regression_tune(**options):
    task = gt.Task(init_ones, regression.loss, DATA, validation=gt.minibatches((X, Y), 16))
    return gt.tune(task, steps=40, optimizers=[gt.adamw], **options)


def run_classifier_tune(**options):
    train, validation = (gt.minibatches((X[i::2], LABELS[i::2]), 8) for i in (0, 1))
    task = gt.Task(init_ones, compute_log_loss, train, validation=validation)
    return gt.tune(task, steps=40, optimizers=[gt.adamw], **options)


def run_diverging_sweep(**options):
    tx = gt.sgd(lambda count: jnp.where(count < 8, 0.5, 1e30))
    return gt.sweep(regression.PARABOLA, lambda: tx, steps=20, keep="best", **options)


def run_averaged_sweep(**options):
    task = gt.Task(lambda key: (2.0, 0.0), lambda x, batch, state: (x**2 / 2, state + x))
    return gt.sweep(task, gt.sgd(0.1), steps=64, eval_every=16, keep="average", **options)
