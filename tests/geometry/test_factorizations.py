import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtransforms as gt
from gradtransforms.geometry.factorizations import compute_qr_q


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "derivative"])
@pytest.mark.parametrize(
    "tx", [gt.soap(0.1), gt.steepest_descent(0.1, gt.norms.Spectral())], ids=["soap", "spectral"]
)
def test_under_vmap_lapack_gets_one_matrix_at_a_time(tx, transform):
    def sum_second_update(g):
        return tx.update(g, tx.update(g, tx.init(g))[1])[0].sum()

    batched = jax.jit(jax.vmap(transform(sum_second_update)))
    text = batched.trace(jnp.ones((7, 4, 3))).lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"custom_call @lapack.*", text)
    assert calls and not any("tensor<7x" in call for call in calls)


@pytest.mark.parametrize("phase", [1, 1j])
def test_the_derivative_of_q_is_that_of_jax(phase):
    a, b = np.random.default_rng(0).standard_normal((2, 2, 5, 5))
    x, dx = jnp.asarray(a + phase * b)
    actual = jax.jvp(compute_qr_q, (x,), (dx,))
    expected = jax.jvp(lambda x: jnp.linalg.qr(x).Q, (x,), (dx,))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
