"""SOAP: Adam in the eigenbases of a matrix gradient's two covariances."""

import dataclasses
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from gradtransforms.core.moments import Decay, square_magnitude
from gradtransforms.core.rule import Rule, Slot
from gradtransforms.core.step import LeafResult, LeafView
from gradtransforms.core.transformation import Transformation, optimizer
from gradtransforms.core.trees import LeafSelector, Mask
from gradtransforms.core.validation import Scalar, ScalarOrSchedule, validate_int
from gradtransforms.geometry.eigenbases import Blocks, update_eigenbasis
from gradtransforms.layout.inference import LeafLayout
from gradtransforms.layout.matrices import (
    MatrixAxes,
    reshape_from_matrices,
    reshape_to_matrices,
    vmap_over_stack,
)
from gradtransforms.layout.overrides import map_matrices, validate_matrices
from gradtransforms.optimizers.adam import Adam, Corrections, make_adam_rule

BlockMatrices = tuple[Array, ...]
"""A square matrix, or a stack of them, for each block of a leaf's rows and then of its columns."""


class Soap(Rule):
    """`mu` and `nu` are Adam's, in the rotated coordinates."""

    adam: Adam
    beta: Decay
    frequency: int
    block_size: int
    max_size: int | None
    matrices: LeafSelector | None
    axes: MatrixAxes = MatrixAxes()

    slots = (*Adam.slots, "covariance", "basis")

    def get_blocks(self, axes: MatrixAxes, shape: tuple[int, ...]) -> Blocks:
        _, rows, columns = axes.stack_shape(shape)
        return Blocks.from_shape(rows, columns, self.block_size, self.max_size)

    def for_leaves(self, params: optax.Params) -> chex.ArrayTree:
        def is_eligible(layout: LeafLayout, is_requested: bool) -> bool:
            return is_requested or layout.kind not in ("bias", "scale", "depthwise")

        def make_leaf_rule(axes: MatrixAxes, shape: tuple[int, ...]) -> Rule:
            block_sizes = self.get_blocks(axes, shape).sizes
            return dataclasses.replace(self, axes=axes) if block_sizes else self.adam

        return map_matrices(make_leaf_rule, self.adam, params, self.matrices, is_eligible)

    def init(self, zeros: Array) -> tuple[Slot, ...]:
        _, rows, columns = self.axes.groups(zeros.ndim)
        # Made from `zeros`, so that they are sharded along the stack as the parameter is.
        stack = zeros.sum(rows + columns)[..., None, None]
        sizes = self.get_blocks(self.axes, zeros.shape).sizes
        eyes = [jnp.expand_dims(jnp.eye(n), range(stack.ndim - 2)) for n in sizes]
        basis = tuple(stack + eye.astype(zeros.dtype) for eye in eyes)
        return *self.adam.init(zeros), tuple(0 * x for x in basis), basis

    def update_all(
        self, leaves: Sequence[LeafView], t: Array
    ) -> tuple[list[LeafResult], tuple[()]]:
        is_due = (t % self.frequency == 0) | (t < self.frequency)
        corrections = self.adam.compute_corrections(t)
        return [leaf.update(corrections=corrections, is_due=is_due) for leaf in leaves], ()

    def update(
        self, g: Array, t: Array, *state: Slot, corrections: Corrections, is_due: Array
    ) -> tuple[Array, tuple[Slot, ...]]:
        blocks = self.get_blocks(self.axes, g.shape)

        def update_matrix(
            g: Array, m: Array, s: Array, covariance: BlockMatrices, basis: BlockMatrices
        ) -> tuple[Slot, ...]:
            rotated = blocks.rotate_matrix(g, [q.T.conj() for q in basis])
            direction, (m, s) = self.adam.update(rotated, t, m, s, corrections=corrections)
            direction = blocks.rotate_matrix(direction, basis)
            outer = blocks.compute_covariances(jnp.sqrt(self.beta.complement) * g)
            covariance = tuple(self.beta.fade(old) + new for old, new in zip(covariance, outer))

            def refresh_if_due(*old: Slot) -> tuple[Slot, ...]:
                new = _refresh_bases(blocks, covariance, *old)
                return jax.tree.map(lambda a, b: jnp.where(is_due, a, b), new, old)

            m, s, basis = jax.lax.cond(
                _reduce_any_over_vmap(is_due), refresh_if_due, lambda *old: old, m, s, basis
            )
            return direction, m, s, covariance, basis

        matrices = [reshape_to_matrices(self.axes, x) for x in (g, *state[:2])]
        *matrices, covariance, basis = vmap_over_stack(update_matrix, *matrices, *state[2:])
        direction, m, s = (reshape_from_matrices(self.axes, x, g.shape) for x in matrices)
        return direction, (m, s, covariance, basis)


def _refresh_bases(
    blocks: Blocks, covariance: BlockMatrices, m: Array, s: Array, basis: BlockMatrices
) -> tuple[Slot, ...]:
    """Update each basis toward its covariance's eigenvectors, and rotate the moments into it."""
    basis, rotations = zip(*map(update_eigenbasis, basis, covariance))
    # The variance transforms by the squared entries, which is exact for signed permutations.
    s = blocks.rotate_matrix(s, list(map(square_magnitude, rotations)))
    return blocks.rotate_matrix(m, rotations), s, basis


@jax.custom_batching.custom_vmap
def _reduce_any_over_vmap(is_due: Array) -> Array:
    """Keep a condition unbatched under `vmap`, where `cond` would otherwise run both branches."""
    return is_due


@_reduce_any_over_vmap.def_vmap
def _reduce_batched_condition(
    axis_size: int, batched: Sequence[bool], is_due: Array
) -> tuple[Array, bool]:
    return _reduce_any_over_vmap(jnp.any(is_due)), False


def soap(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
    shampoo_beta: Scalar | None = None,
    precondition_frequency: int | None = None,
    max_precondition_size: int | None = None,
    block_size: int | None = None,
    matrices: Mask | None = None,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
) -> Transformation:
    """SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in Shampoo's eigenbasis.

    For a matrix, L and R are moving averages of ggᵀ and gᵀg with rate `shampoo_beta` (`b2` if
    None), and P and Q approximate their eigenvectors. The step is −η P adam(PᵀgQ) Qᵀ, where `adam`
    has `b1`, `b2`, `eps` and `nesterov`. The bases are refreshed every `precondition_frequency`
    steps (20 if None), and at each step before the first of those.

    A side of up to `block_size` has one basis. A longer side is rotated in blocks if it is the
    matrix's shorter one, and otherwise is not rotated. Nor is a side longer than
    `max_precondition_size`, if that is given. `block_size` defaults to that limit, or to 1024.

    Layouts are inferred as in `muon`, and all but biases, scales and depthwise filters are rotated.
    `matrices` overrides that as it does there, with True to rotate those too. `mu_dtype` stores
    Adam's m. See `optimizer` for the other arguments.

    >>> params = jnp.ones((4, 3))
    >>> tx = gt.soap(0.01)
    >>> updates, state = tx.update(params, tx.init(params))
    """
    frequency, max_size = precondition_frequency, max_precondition_size
    if max_size is not None:
        max_size = validate_int("max_precondition_size", max_size, minimum=0)
    rule = Soap(
        make_adam_rule(b1, b2, eps, 0.0, nesterov),
        Decay.of("shampoo_beta", b2 if shampoo_beta is None else shampoo_beta),
        20 if frequency is None else validate_int("precondition_frequency", frequency),
        (max_size or 1024)
        if block_size is None
        else validate_int("block_size", block_size, minimum=2),
        max_size,
        validate_matrices(matrices),
    )
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        dtypes={"mu": mu_dtype},
    )
