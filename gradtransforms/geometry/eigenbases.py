"""Tracks the eigenvectors of a matrix gradient's two covariances, optionally in blocks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtransforms.core.moments import square_magnitude
from gradtransforms.geometry.factorizations import compute_qr_q
from gradtransforms.geometry.scaling import compute_safe_scale, multiply_precisely

_SHIFT = 1e-6
"""It is below the error of an accelerator's default matmul, hence `multiply_precisely`."""


class Blocks(NamedTuple):
    """The sizes of the blocks of rows, and of columns, that each have a basis. Either may be empty.

    A sequence of square matrices, one for each block, has those of the rows first.
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def from_shape(cls, rows: int, columns: int, block_size: int, max_size: int | None) -> "Blocks":
        """Split each side into blocks. A longer side beyond `block_size` gets none."""

        def split_side(size: int, other_size: int) -> tuple[int, ...]:
            exceeds_limit = max_size is not None and size > max_size
            if size == 1 or exceeds_limit or size > max(block_size, other_size):
                return ()
            block_count = -(-size // block_size)
            return tuple((size + i) // block_count for i in range(block_count))

        return cls(split_side(rows, columns), split_side(columns, rows))

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.rows + self.columns

    def rotate_matrix(self, x: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
        """Return PxQᵀ, where P and Q are the block-diagonal matrices with the blocks `factors`."""
        left, right = factors[: len(self.rows)], factors[len(self.rows) :]
        if left:
            x = jnp.concatenate([p @ b for p, b in zip(left, _split_blocks(x, self.rows, 0))])
        if right:
            x = jnp.hstack([b @ q.T for q, b in zip(right, _split_blocks(x, self.columns, 1))])
        return x

    def compute_covariances(self, g: jax.Array) -> list[jax.Array]:
        """Return the diagonal blocks of ggᴴ and of its transpose's."""
        blocks = _split_blocks(g, self.rows, 0) + _split_blocks(g.T, self.columns, 0)
        return [block @ block.T.conj() for block in blocks]


def _split_blocks(x: jax.Array, sizes: tuple[int, ...], axis: int) -> list[jax.Array]:
    ends = list(itertools.accumulate(sizes))
    return jnp.split(x, ends[:-1], axis) if sizes else []


def update_eigenbasis(basis: jax.Array, covariance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Take one step of orthogonal iteration. Return the new basis and the rotation into it."""
    # The shift fixes the directions with zero covariance, and keeps QR differentiable.
    scaled = covariance / compute_safe_scale(covariance)
    power_iterate = multiply_precisely(scaled, basis) + _SHIFT * basis
    rayleigh_quotients = jnp.sum((basis.conj() * power_iterate).real, axis=0)
    # Coordinates that never had a gradient go last, as rows and as columns. QR then leaks no
    # rounding error into them, which Adam would scale up to a full step.
    is_unused = jnp.diagonal(covariance) == 0
    row_order = jnp.argsort(is_unused)
    unused_mass = jnp.sum(square_magnitude(basis), 0, where=is_unused[:, None])
    column_order = jnp.argsort(unused_mass - rayleigh_quotients)
    new_basis = compute_qr_q(power_iterate[row_order][:, column_order])[jnp.argsort(row_order)]
    return new_basis, multiply_precisely(new_basis.T.conj(), basis)
