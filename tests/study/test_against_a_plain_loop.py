"""Random tasks, data, hyperparameters, optimizers and options, against a plain training loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from regression import X, Y

import gradtransforms as gt
from gradtransforms.execution.evaluation import planning

STEPS = 12
OPTIMIZERS = {
    "adam": gt.adam,
    "momentum": lambda learning_rate: gt.sgd(gt.warmup_cosine(learning_rate, 2, STEPS), 0.5),
    "optax's": lambda learning_rate: optax.chain(optax.clip(1.0), optax.rmsprop(learning_rate)),
    "schedule-free": optax.contrib.schedule_free_sgd,
}
EPOCH = [(X[i : i + 20], Y[i : i + 20]) for i in range(0, 50, 20)]
ROWS = gt.minibatches((X, Y), 8)
DATA = {
    "rows": (
        lambda: ROWS,
        lambda seed, t: tuple(a[ROWS.indices(seed, t, t + 1)[0]] for a in (X, Y)),
    ),
    "list": (lambda: EPOCH, lambda seed, t: EPOCH[t % 3]),
    "generator": (lambda: iter(EPOCH * 4), lambda seed, t: EPOCH[t % 3]),
    "function": (
        lambda: lambda key, t, seed: (X * (1 + t / 9), Y + seed),
        lambda seed, t: (X * (1 + t / 9), Y + seed),
    ),
}
MASK = np.float32(np.arange(50) % 7 < np.arange(50) // 10)
METRICS = {
    "mean": lambda errors, mask: jnp.mean(abs(errors)),
    "masked mean": lambda errors, mask: jnp.sum(mask * errors**2) / mask.sum(),
    "root": lambda errors, mask: jnp.sqrt(jnp.mean(errors**2)),
    "exponential": lambda errors, mask: jnp.exp(jnp.mean(abs(errors))),
    "variance": lambda errors, mask: jnp.var(errors),
    "median": lambda errors, mask: jnp.median(abs(errors)),
}


def init(key, scale=1.0):
    return {"w": scale * jax.random.uniform(key, (3,)), "b": jnp.zeros(())}, 0.0


def compute_loss(params, batch, state, shrink=4, offset=0.0):
    errors = batch[0] @ params["w"] + params["b"] - batch[1] + offset
    return jnp.mean(errors**2) + jnp.sum(params["w"] ** 2) / shrink, state + errors.mean()


def evaluate(params, batch, state, metric, offset=0.0):
    errors = batch[0] @ params["w"] + params["b"] - batch[1] + offset
    return {"error": METRICS[metric](errors, batch[2]), "state": state}


compute_gradient = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))


def run_plain_loop(tx, get_batch, compute_score, trial, seed, keep, eval_every):
    params, state = init(jax.random.key(seed), trial.get("scale", 1.0))
    arguments = {name: trial[name] for name in ("shrink", "offset") if name in trial}
    opt_state, average, losses, scores = tx.init(params), params, [], []
    for t in range(STEPS):
        (value, state), grads = compute_gradient(params, get_batch(seed, t), state, **arguments)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = eval_params = optax.apply_updates(params, updates)
        losses.append(value)
        if isinstance(opt_state, optax.contrib.ScheduleFreeState):
            eval_params = optax.contrib.schedule_free_eval_params(opt_state, params)
        average = optax.incremental_update(eval_params, average, 17 / (t + 17))
        if (t + 1) % eval_every == 0 or t + 1 == STEPS:
            scores.append(compute_score(average if keep == "average" else eval_params, trial))
    return losses, min(scores) if keep == "best" else scores[-1]


@settings(max_examples=16, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_losses_scores_and_winner_are_a_plain_loops(example_seed):
    """NumPy draws each option, since Hypothesis keeps most at their first value in few examples."""
    random = np.random.default_rng(example_seed)

    def draw_one(*choices):
        return choices[random.integers(len(choices))]

    names = random.choice(list(OPTIMIZERS), draw_one(1, 1, 1, 2), replace=False).tolist()
    make_data, get_batch = DATA[draw_one(*DATA)]
    columns = draw_one({}, {"shrink": [2, 50]}, {"shrink": [0.5, 8.0]}, {"shrink": [3, 0.5]})
    columns |= draw_one({}, {"offset": [0.0, 0.3]}, {"scale": [0.5, 2.0]})
    grid = gt.grid(learning_rate=draw_one([0.03], [0.01, 0.1]), **columns)
    trials = [dict(zip(grid, values)) for values in zip(*grid.values())]
    bound = {"metric": draw_one(*METRICS)} | draw_one({}, {"offset": 0.1})
    boundaries = np.sort(random.choice(np.arange(1, 50), draw_one(0, 1, 3), replace=False))
    validation = draw_one(
        gt.minibatches((X, Y, MASK), int(random.integers(1, 60))),
        list(zip(*(np.split(x, boundaries) for x in (X, Y, MASK)))),
    )
    seed_count, keep = draw_one(1, 2), draw_one("last", "best", "average")
    options = {"keep": keep, "eval_every": draw_one(1, 5, STEPS)}

    evaluate_batch = functools.partial(evaluate, **bound)
    task = gt.Task(init, compute_loss, make_data(), evaluate_batch, validation=validation)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "JOINED_BYTES", draw_one(0, 2**26))
        optimizers = {name: OPTIMIZERS[name] for name in names}
        result = gt.sweep(
            task, optimizers, grid, steps=STEPS, seeds=seed_count, metric="error", **options
        )

    def compute_score(params, trial):
        arguments = {"offset": trial.get("offset", 0.0)} | bound
        return evaluate(params, (X, Y, MASK), 0, **arguments)["error"]

    runs = [
        [
            run_plain_loop(tx, get_batch, compute_score, trial, seed, **options)
            for seed in range(seed_count)
        ]
        for name in names
        for trial in trials
        for tx in [OPTIMIZERS[name](trial["learning_rate"])]
    ]
    scores = np.array([[score for _, score in trial] for trial in runs])
    np.testing.assert_allclose(result.loss, [[x for x, _ in trial] for trial in runs], rtol=1e-3)
    np.testing.assert_allclose(result.seed_scores, scores, rtol=1e-3)
    assert scores.mean(1)[result.best.trial] <= 1.001 * scores.mean(1).min()
    best_score = compute_score(result.best.params, result.best.hyperparams)
    np.testing.assert_allclose(best_score, scores[result.best.trial, 0], rtol=1e-3)
