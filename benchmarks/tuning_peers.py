"""The searches that `tune` is compared with. Each is compiled once, and uses every core."""

import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optuna
from scipy.stats import qmc

REPORT_COUNT, VMAP_WIDTH = 10, 4


class PeerSearch:
    """It keeps the model of its best evaluation."""

    def __init__(self, problem, step_count):
        self._problem, self._lock = problem, threading.Lock()
        self.best_loss, self.best_model = np.inf, None
        self._segments = np.split(problem.list_step_inputs(step_count), REPORT_COUNT)
        self._init = functools.partial(problem.init_run, step_count)
        self._step = functools.partial(problem.take_step, step_count)

    def _train_segment(self, values, carry, inputs, data):
        return jax.lax.scan(lambda c, x: (self._step(values, c, x, data), None), carry, inputs)[0]

    def _compile_functions(self, is_batched):
        """Return `init`, `train` for one segment, and `evaluate`."""

        def compile_function(function, axes=0, **options):
            return jax.jit(jax.vmap(function, axes) if is_batched else function, **options)

        problem = self._problem
        function = self._step if problem.convolves else self._train_segment
        compiled = compile_function(function, (0, 0, None, None), donate_argnums=1)

        def train_segment(values, carry, inputs):
            # XLA's CPU backend is slow at convolutions in a loop.
            for x in inputs if problem.convolves else [inputs]:
                carry = compiled(values, carry, x, problem.data)
            return carry

        evaluate = compile_function(problem.compute_validation_loss)
        return compile_function(self._init), train_segment, evaluate

    def _record_model(self, loss, get_model):
        with self._lock:
            if loss < self.best_loss:
                self.best_loss, self.best_model = loss, jax.tree.map(np.array, get_model())

    def run_optuna_study(self, trial_count):
        """TPE with Hyperband."""
        init, train_segment, evaluate = self._compile_functions(is_batched=False)

        def run_trial(trial):
            ranges = self._problem.ranges.items()
            values = jax.numpy.array([trial.suggest_float(k, *x, log=True) for k, x in ranges])
            carry, best = init(values), np.inf
            for report, inputs in enumerate(self._segments, 1):
                carry = train_segment(values, carry, inputs)
                self._record_model(loss := float(evaluate(carry[0])), lambda x=carry: x[0])
                trial.report(best := min(best, loss), report)
                if not np.isfinite(loss) or trial.should_prune():
                    raise optuna.TrialPruned
            return best

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=self._problem.seed),
            pruner=optuna.pruners.HyperbandPruner(1, REPORT_COUNT),
        )
        study.optimize(run_trial, trial_count, n_jobs=os.cpu_count())

    def run_quasi_random_search(self, seconds):
        """Train Sobol points under `vmap` until the time is up. Convolutions are slow there."""
        deadline, is_batched = time.monotonic() + seconds, not self._problem.convolves
        init, train_segment, evaluate = self._compile_functions(is_batched)
        bounds = np.log(list(self._problem.ranges.values())).T
        sobol = qmc.Sobol(bounds.shape[1], rng=self._problem.seed)
        points = np.float32(np.exp(qmc.scale(sobol.random_base2(10), *bounds)))

        def run_batch(values):
            carry = None
            for inputs in self._segments:
                if time.monotonic() > deadline:
                    return
                carry = train_segment(values, init(values) if carry is None else carry, inputs)
                losses = np.nan_to_num(np.asarray(evaluate(carry[0])), nan=np.inf)
                index = losses.argmin() if is_batched else ()
                self._record_model(
                    losses[index], lambda x=carry, i=index: jax.tree.map(lambda y: y[i], x[0])
                )

        batches = points.reshape(-1, VMAP_WIDTH, bounds.shape[1]) if is_batched else points
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(run_batch, batches))
