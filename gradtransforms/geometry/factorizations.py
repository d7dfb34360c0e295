"""Matrix factorizations that never pass a batch of matrices to a CPU kernel.

jaxlib splits such a batch over XLA's threads and then waits on one of those threads, so two batches
at once can deadlock.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

Factorization = Callable[[jax.Array], chex.ArrayTree]


def _make_sequential_on_cpu(
    factorize: Factorization, sharded_factorize: Factorization | None = None
) -> Factorization:
    """Factorize a batch sequentially on a CPU. On a mesh, use `sharded_factorize` if provided.

    The sequential loop would gather a sharded batch.
    """

    def factorize_on_cpu(x: jax.Array) -> chex.ArrayTree:
        if sharded_factorize is not None and jax.typeof(x).sharding.mesh.auto_axes:
            return _dispatch_on_batching(sharded_factorize, factorize)(x)
        return jax.custom_batching.sequential_vmap(factorize)(x)

    @jax.custom_jvp
    def factorize_safely(x: jax.Array) -> chex.ArrayTree:
        if x.ndim > 2:
            return jax.vmap(factorize_safely)(x)
        return jax.lax.platform_dependent(x, cpu=factorize_on_cpu, default=factorize)

    # `custom_vmap` has no reverse mode.
    factorize_safely.defjvp(lambda primals, tangents: jax.jvp(factorize, primals, tangents))
    return factorize_safely


def _dispatch_on_batching(batched: Factorization, single: Factorization) -> Factorization:
    dispatcher = jax.custom_batching.custom_vmap(single)
    dispatcher.def_vmap(lambda size, is_batched, x: (jax.vmap(batched)(x), True))
    return dispatcher


def _compute_householder_q(x: jax.Array) -> jax.Array:
    """Compute Q with array operations, which is slower than LAPACK but can be sharded."""
    index = jnp.arange(len(x))

    def reflect_column(k: jax.Array, q_and_r: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        q, r = q_and_r
        column = jnp.where(index >= k, r[:, k], 0)
        phase = jnp.where(column[k] == 0, 1, jnp.sign(column[k]))
        normal = column + jnp.where(index == k, phase * jnp.linalg.norm(column), 0)
        length = jnp.linalg.norm(normal)
        normal = normal / jnp.where(length > 0, length, 1)
        q = q - 2 * jnp.outer(q @ normal, normal.conj())
        return q, r - 2 * jnp.outer(normal, normal.conj() @ r)

    eye = jnp.zeros_like(x) + jnp.eye(len(x), dtype=x.dtype)
    return jax.lax.fori_loop(0, len(x) - 1, reflect_column, (eye, x))[0]


compute_eigenvalues = _make_sequential_on_cpu(lambda x: jnp.linalg.eigvalsh(x))
compute_svd = _make_sequential_on_cpu(lambda x: tuple(jnp.linalg.svd(x, full_matrices=False)))
_compute_q = _make_sequential_on_cpu(lambda x: jnp.linalg.qr(x).Q, _compute_householder_q)


@jax.custom_jvp
def compute_qr_q(x: jax.Array) -> jax.Array:
    """Return the factor Q of the square matrix x = QR."""
    return _compute_q(x)


@_make_sequential_on_cpu
def _compute_q_and_r_inverse(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    q, r = jnp.linalg.qr(x)
    return q, jax.scipy.linalg.solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))


@compute_qr_q.defjvp
def _compute_qr_q_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    # Qᴴ dX R⁻¹ = Qᴴ dQ + dR R⁻¹: a skew matrix plus an upper triangle with a real diagonal.
    q, inverse = _compute_q_and_r_inverse(primals[0])
    with jax.default_matmul_precision("highest"):
        projected = q.T.conj() @ tangents[0] @ inverse
        lower = (jnp.tril(projected) + jnp.tril(projected, -1)) / 2
        return q, q @ (lower - lower.T.conj())
