"""No sweep runs the code, or reports the result, of another."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import regression
from regression import PARABOLA

import gradtransforms as gt


def make_loss_with_hidden_callback(target, wrapper):
    def get_target():
        return jax.pure_callback(lambda: np.float32(target), jnp.zeros(()))

    @jax.custom_vjp
    def subtract_target(theta):
        return theta - get_target()

    subtract_target.defvjp(lambda theta: (theta - get_target(), None), lambda _, g: (g,))

    def find_root(theta):
        def solve(function, guess):
            return theta - get_target()

        return jax.lax.custom_root(lambda x: x - theta, 0.0, solve, lambda g, y: y / g(1.0))

    difference = find_root if wrapper == "custom_root" else subtract_target
    return lambda theta, batch: difference(theta) ** 2 / 2


@pytest.mark.parametrize("wrapper", ["custom_root", "custom_vjp"])
def test_a_second_sweep_runs_its_own_callback(wrapper):
    jax.config.update("jax_custom_vjp3", (was_enabled := jax.config.jax_custom_vjp3) or True)
    try:
        for target in 1.0, 7.0:
            task = gt.Task(lambda key: 0.0, make_loss_with_hidden_callback(target, wrapper))
            assert gt.sweep(task, gt.sgd(0.5), steps=30).best.params == pytest.approx(target)
    finally:
        jax.config.update("jax_custom_vjp3", was_enabled)


def test_a_result_whose_functions_read_a_changed_variable_is_not_trained_further():
    results, trials = [], {"learning_rate": [1e-3]}
    for decay in 0.0, 0.3:
        make_optimizer = lambda learning_rate: gt.adamw(learning_rate, weight_decay=decay)  # noqa: B023, E731
        results.append(
            gt.sweep(regression.create_task(), make_optimizer, trials, steps=20, seeds=2)
        )
    for train_further in lambda: results[0].extend(seeds=3), lambda: results[0].run(0, 1):
        with pytest.raises(ValueError, match="Since this result was made.*variable"):
            train_further()
    assert results[0].best.tx == gt.adamw(1e-3, weight_decay=0.0)
    assert results[1].extend(seeds=3).seed_scores.shape == (1, 3)


def test_an_array_that_was_changed_in_place_is_detected():
    targets = np.zeros(20, np.float32)
    task = gt.Task(PARABOLA.init, lambda x, _, step: (x - jnp.asarray(targets)[step]) ** 2)
    result = gt.sweep(task, gt.sgd(0.1), steps=20)
    targets[10] = 1e-3
    with pytest.raises(ValueError, match="has changed"):
        result.extend(seeds=2)


def test_a_sweep_that_fails_cancels_no_compilation_of_another_thread(monkeypatch):
    compile_lowered, can_compile = jax.stages.Lowered.compile, threading.Event()
    is_queued, results = threading.Event(), []

    def compile_later(lowered, *args, **kwargs):
        assert can_compile.wait(60)
        return compile_lowered(lowered, *args, **kwargs)

    def run_sweep(on_second_trace):
        trace_counter = iter(range(100))

        def evaluate(theta):  # traced again once the programs are queued
            if next(trace_counter) == 1:
                on_second_trace()
            return 123.456 * theta**2

        task = gt.Task(lambda key: 2.125, PARABOLA.loss, None, evaluate)
        return gt.sweep(task, gt.sgd(0.375), steps=2)

    other = threading.Thread(target=lambda: results.append(run_sweep(is_queued.set)))

    def fail_once_both_are_queued():
        other.start()
        assert is_queued.wait(60)
        raise RuntimeError

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_later)
    try:
        with pytest.raises(ValueError):
            run_sweep(fail_once_both_are_queued)
    finally:
        can_compile.set()
    other.join()
    assert results[0].best.params == pytest.approx(2.125 * 0.625**2)
