"""The polar factor UVᵀ of G = UΣVᵀ, from an SVD, with its derivative."""

import jax
import jax.numpy as jnp

from gradtransforms.geometry.factorizations import compute_svd
from gradtransforms.geometry.scaling import compute_safe_scale, multiply_precisely

_MATRIX_AXES = (-2, -1)


def _compute_truncated_svd(g: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    scale = compute_safe_scale(g, _MATRIX_AXES)
    # LAPACK may not terminate on an infinity. The caller restores it as NaN.
    u, sigma, vh = compute_svd(jnp.where(jnp.isfinite(g), g / scale, 0))
    threshold = 2 * max(g.shape[-2:]) ** 0.5 * float(jnp.finfo(sigma.dtype).eps) * sigma[..., :1]
    mask = (sigma > threshold)[..., None, :]
    return u * mask, jnp.where(mask, sigma[..., None, :], 1), vh * mask.mT, scale


@jax.custom_jvp
def compute_polar_factor(g: jax.Array) -> jax.Array:
    """Compute UVᵀ from an SVD, omitting singular values below the rounding error."""
    with jax.numpy_dtype_promotion("standard"):
        u, _, vh, _ = _compute_truncated_svd(g)
        return jnp.where(jnp.isfinite(g), multiply_precisely(u, vh), jnp.nan)


@compute_polar_factor.defjvp
def _compute_polar_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    # The SVD has no derivative at repeated singular values, but the polar factor does.
    with jax.numpy_dtype_promotion("standard"):
        u, sigma, vh, scale = _compute_truncated_svd(primals[0])
        dg = tangents[0] * (1 / scale)
        with jax.default_matmul_precision("highest"):
            left, right = u.mT.conj() @ dg, dg @ vh.mT.conj()
            core = left @ vh.mT.conj()
            in_span = u @ ((core - core.mT.conj()) / (sigma + sigma.mT)) @ vh
            out_of_span = (right - u @ core) / sigma @ vh + u / sigma @ (left - core @ vh)
        return compute_polar_factor(primals[0]), in_span + out_of_span
