"""The code that `tune` prints freezes the leaves that `best.tx` freezes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtransforms as gt


def make_lookahead(learning_rate):
    fast = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(learning_rate))
    return optax.lookahead(fast, 2, 0.5)


def test_the_printed_lookahead_freezes_the_fast_and_the_slow_weights():
    params, step_count = {"weight": jnp.ones(()), "frozen": jnp.ones(())}, 4
    task = gt.Task(lambda key: params, lambda params, batch: params["weight"] ** 2)
    with jax.default_device(jax.devices()[0]):
        result = gt.tune(task, steps=step_count, optimizers=[make_lookahead])
    line = re.search(r"^tx = (.*)", str(result), re.MULTILINE)[1]
    printed = eval(line, {"gt": gt, "jax": jax, "optax": optax, "make_lookahead": make_lookahead})

    def run_plain_loop(tx):
        def take_step(_, carry):
            weights, opt_state = carry
            updates, opt_state = tx.update(
                jax.grad(task.loss)(weights.fast, None), opt_state, weights
            )
            return optax.apply_updates(weights, updates), opt_state

        weights = optax.LookaheadParams.init_synced(params)
        return jax.lax.fori_loop(0, step_count, take_step, (weights, tx.init(weights)))[0]

    actual, expected = run_plain_loop(printed), run_plain_loop(result.best.tx)
    assert actual.fast["frozen"] == actual.slow["frozen"] == 1
    assert actual.slow["weight"] < 1
    np.testing.assert_allclose(jax.tree.leaves(actual), jax.tree.leaves(expected), atol=1e-6)
