"""The arithmetic floor: a function's matrix FLOPs, and the machine's best rate for them."""

import functools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


def count_flops(function, *arguments):
    """The FLOPs of the matrix products and convolutions that `function`'s outputs depend on.

    A multiply-add counts as two. XLA's cost analysis would count a loop's body only once, and would
    include elementwise operations.
    """
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return count_jaxpr_flops(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def count_jaxpr_flops(jaxpr):
    return sum(map(count_equation_flops, jaxpr.eqns))


def count_equation_flops(equation):
    inner_flops = [count_jaxpr_flops(jaxpr) for jaxpr in jaxprs_in_params(equation.params)]
    match equation.primitive.name:
        case "dot_general":
            (axes, _), _ = equation.params["dimension_numbers"]
            contracted_size = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
            return 2 * equation.outvars[0].aval.size * contracted_size
        case "conv_general_dilated":
            return count_convolution_flops(equation)
        case "scan":
            return equation.params["length"] * sum(inner_flops)
        case "cond":
            return min(inner_flops)
        case "while" if any(inner_flops):
            raise ValueError("A while loop has matrix products, but its trip count is unknown.")
    return sum(inner_flops)


def count_convolution_flops(equation):
    """Products with the zeros of padding and of dilation are avoidable, and are not counted."""
    params = equation.params
    inputs, kernel, outputs = (
        [variable.aval.shape[axis] for axis in axes]
        for variable, axes in zip(
            [*equation.invars, *equation.outvars], params["dimension_numbers"]
        )
    )
    product_count = outputs[0] * outputs[1] * kernel[1]
    for axis, (input_size, kernel_size, output_size) in enumerate(
        zip(inputs[2:], kernel[2:], outputs[2:])
    ):
        starts = (
            params["window_strides"][axis] * np.arange(output_size) - params["padding"][axis][0]
        )
        offsets = params["rhs_dilation"][axis] * np.arange(kernel_size)
        input_positions = params["lhs_dilation"][axis] * np.arange(input_size)
        product_count *= int(np.isin(starts[:, None] + offsets, input_positions).sum())
    return 2 * product_count


def measure_matrix_rate(sizes, sample_seconds=0.1, sample_count=3):
    """The best float32 FLOP/s on square matrices of `sizes`.

    It tries XLA and NumPy, each from one thread and from one thread for each core.
    """

    def count_calls(multiply, matrix, deadline):
        call_count = 0
        while not call_count or time.perf_counter() < deadline:
            jax.block_until_ready(multiply(matrix, matrix))
            call_count += 1
        return call_count

    def measure_call_rate(multiply, matrix, thread_count):
        start = time.perf_counter()
        work = functools.partial(count_calls, multiply, matrix, start + sample_seconds)
        with ThreadPoolExecutor(thread_count) as pool:
            futures = [pool.submit(work) for _ in range(thread_count)]
        return sum(future.result() for future in futures) / (time.perf_counter() - start)

    rates = []
    # NumPy goes last, since its BLAS threads keep spinning for a while after a product.
    for multiply, convert in (jax.jit(jnp.matmul), jnp.asarray), (np.matmul, np.asarray):
        for size in sizes:
            matrix = convert(np.random.default_rng(0).standard_normal((size, size), np.float32))
            jax.block_until_ready(multiply(matrix, matrix))
            for thread_count in [1, os.cpu_count()] * sample_count:
                rates.append(2 * size**3 * measure_call_rate(multiply, matrix, thread_count))
    return max(rates)
