"""Sparse AdaGrad beside optax and PyTorch, and online learning on real sentences."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtransforms as gt
from benchmarks.timing import Row, has_torch, time_alternately
from benchmarks.workloads import logistic_loss, sentences

RATE, INITIAL, EPS = 0.1, 0.1, 1e-10


def draw_batches(size, width, touched):
    """Enough different batches that a step finds its rows in memory and not in the cache."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((touched, width), np.float32)
    return rng.integers(size, size=(min(512, size // touched), touched), dtype=np.int32), values


def make_jax_stepper(tx, gradient, size, width, touched):
    """A function that takes the next step in place and returns the table."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def take_step(table, state, indices, values):
        updates, state = tx.update(gradient(table, indices, values), state, table)
        return optax.apply_updates(table, updates), state

    indices, values = draw_batches(size, width, touched)
    indices, values = itertools.cycle(map(jnp.asarray, indices)), jnp.asarray(values)
    table = jnp.ones((size, width))
    state = tx.init(table)

    def advance_state():
        nonlocal table, state
        table, state = take_step(table, state, next(indices), values)
        return table

    for _ in range(3):
        advance_state()
    return advance_state


def make_our_stepper(*shape):
    tx = gt.adagrad(RATE, INITIAL, EPS)
    return make_jax_stepper(tx, lambda _, indices, values: gt.SparseRows(indices, values), *shape)


def make_optax_stepper(*shape):
    def make_dense_gradient(table, indices, values):
        return jnp.zeros_like(table).at[indices].add(values)

    return make_jax_stepper(optax.adagrad(RATE, INITIAL, EPS), make_dense_gradient, *shape)


def make_torch_stepper(size, width, touched):
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    indices, values = map(torch.from_numpy, draw_batches(size, width, touched))
    table = torch.ones(size, width)
    tx = torch.optim.Adagrad([table], RATE, initial_accumulator_value=INITIAL, eps=EPS)
    gradients = itertools.cycle(
        [torch.sparse_coo_tensor(batch[None].long(), values, table.shape) for batch in indices]
    )

    def advance_state():
        table.grad = next(gradients)
        tx.step()
        return table

    for _ in range(3):
        advance_state()
    return advance_state


def format_name(size, width, touched):
    return f"Sparse AdaGrad, {touched} rows of {size:,} x {width}"


def compare_with_peers(shape, targets, timing):
    peers = {"optax.adagrad": make_optax_stepper}
    if has_torch():
        peers["torch.optim.Adagrad"] = make_torch_stepper
    for (peer, build), target in zip(peers.items(), targets):
        sides = {"ours": make_our_stepper(*shape), peer: build(*shape)}
        np.testing.assert_allclose(*(np.asarray(side()) for side in sides.values()), atol=1e-5)
        times = time_alternately(sides, **timing)
        yield Row(format_name(*shape), times["ours"], peer, times[peer], target)


def compare_with_smaller_table(size, width, touched, timing):
    sides = {rows: make_our_stepper(rows, width, touched) for rows in (size, size // 10)}
    large, small = time_alternately(sides, **timing).values()
    note = f"costs {large.seconds / small.seconds:.2f}x; at most 1.5x is wanted"
    peer = "ours, on a tenth of the table"
    return Row(format_name(size, width, touched), large, peer, small, 0.667, note)


def compute_cumulative_loss(words, signs, features, optimizer, rate, order):
    """One pass, scoring each sentence before learning from it."""
    tx, weights = optimizer(rate), jnp.zeros(features)

    def learn_sentence(carry, i):
        weights, state = carry
        loss, grads = gt.sparse_value_and_grad(logistic_loss)(weights, words[i], signs[i])
        updates, state = tx.update(grads, state, weights)
        return (gt.apply_updates(weights, updates), state), loss

    return jax.lax.scan(learn_sentence, (weights, tx.init(weights)), order)[1].sum()


LEARNERS = {
    "AdaGrad": gt.adagrad,
    "SGD": gt.sgd,
    "SGD at η/√t": lambda rate: gt.sgd(lambda count: rate / jnp.sqrt(count + 1.0)),
}


def measure_online_learning(options):
    """Tune each learner on some orders of the sentences, and score it on as many others."""
    words, signs, features = sentences(options.data)
    rates = np.geomspace(0.01, 100, 5 if options.quick else 33)
    rng, count = np.random.default_rng(0), 2 if options.quick else 10
    tuning, scoring = ([rng.permutation(len(words)) for _ in range(count)] for _ in range(2))
    for name, optimizer in LEARNERS.items():
        run = jax.jit(functools.partial(compute_cumulative_loss, words, signs, features, optimizer))
        best = min(rates, key=lambda rate: sum(float(run(rate, order)) for order in tuning))
        losses = np.array([run(best, order) for order in scoring])
        note = (
            f"cumulative loss {losses.mean():.0f} (sd {losses.std(ddof=1):.0f}) at the best rate, "
            f"{best:.2g}; {len(words)} sentences, {features} features"
        )
        yield Row(f"Online sentiment, {name}", note=note)


def rows(options):
    shrink = 100 if options.quick else 1
    timing = {"rounds": 2, "at_least": 0.01} if options.quick else {"rounds": 11, "at_least": 0.3}
    size, width, touched = target = 1_000_000 // shrink, 32, 1024
    other = 300_000 // shrink, 96, 300
    for shape, targets in ((target, (300, 2)), (other, (None, None))):
        if options.only in format_name(*shape):
            yield from compare_with_peers(shape, targets, timing)
    if options.only in format_name(10 * size, width, touched):
        yield compare_with_smaller_table(10 * size, width, touched, timing)
    if options.data and any(options.only in f"Online sentiment, {name}" for name in LEARNERS):
        yield from (row for row in measure_online_learning(options) if options.only in row.work)
