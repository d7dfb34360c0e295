"""Sweeps as people write them with optax, each in its best form.

Every form gets the same batches as `gt.sweep`, as row numbers already on the device, and takes the
data as an argument. Each returns the final evaluations by trial and seed, and the loss curves.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import arithmetic


class Handwritten:
    def __init__(self, workload, factory, rates, seeds, steps):
        self.workload, self.factory, self.steps = workload, factory, steps
        self.rates, self.seeds = jnp.asarray(rates), jnp.arange(seeds)
        self.data = workload.train
        self.rows = jnp.zeros((seeds, steps, 0), int)
        if data := workload.task().data:
            self.rows = jnp.asarray([data.indices(seed, 0, steps) for seed in range(seeds)])

    def start_run(self, rate, seed):
        params = self.workload.init(jax.random.key(seed))
        return params, self.factory(rate).init(params)

    def take_step(self, rate, carry, rows, data):
        (params, state), batch = carry, jax.tree.map(lambda x: x[rows], data)
        loss, grads = jax.value_and_grad(self.workload.loss)(params, batch)
        updates, state = self.factory(rate).update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    def evaluate_run(self, carry):
        return self.workload.evaluate(carry[0])

    def train_run(self, rate, seed, rows, data):
        def take_step(carry, rows):
            return self.take_step(rate, carry, rows, data)

        carry, losses = jax.lax.scan(take_step, self.start_run(rate, seed), rows)
        return self.evaluate_run(carry), losses

    def count_flops(self):
        """The FLOPs of the matrix products and convolutions in all runs, evaluation included."""
        arguments = self.rates[0], self.seeds[0], self.rows[0], self.data
        run_count = len(self.rates) * len(self.seeds)
        return run_count * arithmetic.count_flops(self.train_run, *arguments)

    def vmap_scan(self):
        over_rates = jax.vmap(self.train_run, (0, None, None, None))
        everything = jax.jit(jax.vmap(over_rates, (None, 0, 0, None), 1))
        return lambda: everything(self.rates, self.seeds, self.rows, self.data)

    def build_vmapped_loop(self):
        def take_step(rates, carry, i, rows, data):
            over_rates = jax.vmap(self.take_step, (0, 0, None, None))
            return jax.vmap(over_rates, (None, 1, 0, None), 1)(rates, carry, rows[:, i], data)

        start_run = jax.jit(jax.vmap(jax.vmap(self.start_run, (None, 0)), (0, None)))
        evaluate_run = jax.jit(jax.vmap(jax.vmap(self.evaluate_run)))
        take_step = jax.jit(take_step, donate_argnums=1)

        def run_sweep():
            carry, losses = start_run(self.rates, self.seeds), []
            for i in range(self.steps):
                carry, loss = take_step(self.rates, carry, i, self.rows, self.data)
                losses.append(loss)
            return evaluate_run(carry), losses

        return run_sweep

    def _build_sequential_sweep(self, train_run):
        def run_sweep():
            seeds, data = list(enumerate(np.asarray(self.rows))), self.data
            runs = [
                [train_run(rate, *seed, data) for seed in seeds] for rate in np.asarray(self.rates)
            ]
            return np.array([[score for score, _ in trial] for trial in runs]), runs

        return run_sweep

    def scan_per_run(self):
        return self._build_sequential_sweep(jax.jit(self.train_run))

    def loop_per_run(self):
        start_run, take_step = jax.jit(self.start_run), jax.jit(self.take_step, donate_argnums=1)
        evaluate_run = jax.jit(self.evaluate_run)

        def train_run(rate, seed, rows, data):
            carry, losses, rate = start_run(rate, seed), [], jnp.asarray(rate)
            for batch in rows:
                carry, loss = take_step(rate, carry, batch, data)
                losses.append(loss)
            return evaluate_run(carry), losses

        return self._build_sequential_sweep(train_run)


FORMS = {
    "jit(vmap(scan))": Handwritten.vmap_scan,
    "loop of jit(vmap(step))": Handwritten.build_vmapped_loop,
    "jit(scan) per run": Handwritten.scan_per_run,
    "loop of jit(step) per run": Handwritten.loop_per_run,
}
