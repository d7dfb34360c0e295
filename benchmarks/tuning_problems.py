"""The problems that `tune` and its peers search, each with one seed, and their test losses."""

import dataclasses
import warnings

import jax
import numpy as np
import optax

import gradtransforms as gt


class SupervisedProblem:
    """Half of the held-out rows choose the model, and the other half test it."""

    def __init__(self, workload, seed, rates=(1e-4, 0.3)):
        half = len(workload.held_out[0]) // 2
        validation, self._test = (
            [x[rows] for x in workload.held_out] for rows in (slice(half), slice(half, None))
        )
        order = np.random.default_rng(seed).permutation(len(workload.train[0]))
        self._workload = dataclasses.replace(
            workload,
            init=lambda key: workload.init(jax.random.fold_in(key, seed)),
            evaluate=lambda params: workload.score(params, validation),
            train=tuple(x[order] for x in workload.train),
        )
        self.seed, self.data, self.convolves = seed, self._workload.train, workload.convolves
        self.ranges = {"rate": rates, "1-b1": (0.01, 0.3), "1-b2": (3e-4, 0.06), "decay": (1e-4, 3)}

    def run_tune(self, seconds):
        with warnings.catch_warnings(action="ignore"):
            return gt.tune(self._workload.task(), seconds=seconds, progress=False)

    def get_tuned_model(self, run):
        return run.params

    def compute_test_loss(self, params):
        return float(self._workload.score(params, self._test))

    def list_step_inputs(self, step_count):
        return self._workload.task().data.indices(0, 0, step_count)

    def _make_optimizer(self, values, step_count):
        shape = optax.warmup_cosine_decay_schedule(0, 1, step_count // 20, step_count)
        rate, fade1, fade2, decay = values
        return optax.adamw(lambda x: rate * shape(x), 1 - fade1, 1 - fade2, weight_decay=decay)

    def init_run(self, step_count, values):
        params = self._workload.init(jax.random.key(0))
        return params, self._make_optimizer(values, step_count).init(params)

    def take_step(self, step_count, values, carry, rows, data):
        grads = jax.grad(self._workload.loss)(carry[0], jax.tree.map(lambda x: x[rows], data))
        updates, state = self._make_optimizer(values, step_count).update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def compute_validation_loss(self, params):
        return self._workload.evaluate(params)


class PPOProblem:
    """Both sides search the same two ranges. A loss is the reciprocal of the mean return."""

    data, convolves = None, False

    def __init__(self, algorithm, seed):
        def init(key, learning_rate):
            return algorithm.init(jax.random.fold_in(key, seed), learning_rate)

        self.seed, self._algorithm = seed, dataclasses.replace(algorithm, init=init)
        self.ranges = {"learning_rate": (1e-5, 0.1), "entropy_weight": (1e-4, 0.5)}

    def run_tune(self, seconds):
        options = {"settings": self.ranges, "maximize": True, "progress": False}
        with warnings.catch_warnings(action="ignore"):
            return gt.tune(self._algorithm, seconds=seconds, **options)

    def get_tuned_model(self, run):
        return run.train_state[0]

    def _compute_loss(self, params, key):
        return 1 / self._algorithm.evaluate((params,), key)["return"]

    def compute_test_loss(self, params):
        keys = jax.random.split(jax.random.key(2), 8)
        return float(1 / (1 / jax.vmap(self._compute_loss, (None, 0))(params, keys)).mean())

    def list_step_inputs(self, step_count):
        return np.arange(step_count, dtype=np.int32)

    def init_run(self, step_count, values):
        train_state = self._algorithm.init(jax.random.key(0), values[0])
        return jax.tree.map(lambda x: x.astype(x.dtype), train_state)  # drops weak types

    def take_step(self, step_count, values, carry, step, data):
        key = jax.random.fold_in(jax.random.key(0), step)
        return self._algorithm.step(carry, None, key, step, step_count, *values)[0]

    def compute_validation_loss(self, params):
        return self._compute_loss(params, jax.random.key(1))
