import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

ROOT = Path(__file__).parent.parent
count_flops = runpy.run_path(ROOT / "benchmarks" / "arithmetic.py")["count_flops"]


@pytest.mark.slow
def test_every_benchmark_group_reports_in_quick_mode():
    command = [sys.executable, "-m", "benchmarks", "--quick"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    groups = done.stdout.split("\n## ")[1:]
    assert len(groups) == 13
    assert all(group.count("\n|") > 2 for group in groups)
    assert " GFLOP |" in next(line for line in done.stdout.splitlines() if "PPO CartPole" in line)


def test_flops_count_each_loop_iteration_and_no_unused_product():
    def multiply_repeatedly(x, weights):
        def multiply(x, _):
            return jax.jit(jnp.matmul)(x, weights), x @ weights

        def run_inner_loop(x, _):
            return jax.lax.scan(multiply, x, length=3)[0], None

        return jax.lax.scan(run_inner_loop, x, length=5)[0]

    flops = count_flops(multiply_repeatedly, jnp.ones((7, 2, 4)), jnp.ones((7, 4, 4)))
    assert flops == 5 * 3 * 2 * (7 * 2 * 4 * 4)


def test_flops_count_the_cheaper_branch_and_reject_an_unknown_trip_count():
    def branch(x):
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ x @ x, lambda: x @ x)

    def loop(x):
        return jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x)

    assert count_flops(branch, jnp.ones((3, 3))) == 2 * 3**3
    with pytest.raises(ValueError, match="trip count"):
        count_flops(loop, jnp.ones((3, 3)))


@pytest.mark.parametrize(("stride", "group_count"), [(1, 1), (2, 1), (2, 2)])
def test_flops_of_a_convolution_and_its_gradients_equal_xlas_count(stride, group_count):
    def convolve(images, kernel):
        return jax.lax.conv_general_dilated(
            images, kernel, (stride, stride), "SAME", feature_group_count=group_count
        )

    def differentiate(images, kernel):
        outputs, backward = jax.vjp(convolve, images, kernel)
        return backward(outputs)

    arguments = jnp.ones((5, 4, 8, 8)), jnp.ones((6, 4 // group_count, 3, 3))
    expected = jax.jit(differentiate).lower(*arguments).cost_analysis()["flops"]
    assert count_flops(differentiate, *arguments) == expected
