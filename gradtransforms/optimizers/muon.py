"""Muon: normalized steepest descent under the spectral norm, with Adam for other leaves."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import chex
import optax
from jax import Array
from jax.typing import DTypeLike

from gradtransforms.core import validation
from gradtransforms.core.moments import Decay
from gradtransforms.core.rule import Rule, RuleOverride
from gradtransforms.core.step import LeafResult, LeafView
from gradtransforms.core.transformation import Transformation, optimizer
from gradtransforms.core.trees import LeafSelector, Mask
from gradtransforms.core.validation import Scalar, ScalarOrSchedule
from gradtransforms.geometry.newton_schulz import approximate_polar
from gradtransforms.layout.inference import LeafLayout
from gradtransforms.layout.matrices import (
    MatrixAxes,
    reshape_from_matrices,
    reshape_to_matrices,
    vmap_over_stack,
)
from gradtransforms.layout.overrides import map_matrices, validate_matrices
from gradtransforms.optimizers.adam import make_adam_rule


class Muon(Rule):
    beta: Decay
    rms: Scalar
    nesterov: bool
    steps: int | None
    adam: RuleOverride
    matrices: LeafSelector | None
    axes: MatrixAxes = MatrixAxes()

    slots = ("mu",)

    def for_leaves(self, params: optax.Params) -> chex.ArrayTree:
        def is_eligible(layout: LeafLayout, is_requested: bool) -> bool:
            return layout.is_matrix if is_requested else layout.is_hidden_matrix

        def make_leaf_rule(axes: MatrixAxes, shape: tuple[int, ...]) -> Rule:
            return dataclasses.replace(self, axes=axes)

        return map_matrices(make_leaf_rule, self.adam, params, self.matrices, is_eligible)

    def update_all(
        self, leaves: Sequence[LeafView], t: Array
    ) -> tuple[list[LeafResult], tuple[()]]:
        return self.adam.rule.update_all(leaves, t)  # shares the bias corrections among leaves

    def update(self, g: Array, t: Array, m: Array) -> tuple[Array, tuple[Array]]:
        m = self.beta.average(m, g)
        momentum = reshape_to_matrices(self.axes, self.beta.average(m, g) if self.nesterov else m)
        orthogonalize = functools.partial(approximate_polar, step_count=self.steps)
        factor = vmap_over_stack(orthogonalize, momentum)
        scale = self.rms * math.sqrt(max(momentum.shape[-2:]))
        return scale * reshape_from_matrices(self.axes, factor, g.shape), (m,)


def muon(
    learning_rate: ScalarOrSchedule,
    *,
    beta: Scalar = 0.95,
    nesterov: bool = True,
    ns_steps: int | None = None,
    consistent_rms: Scalar = 0.2,
    matrices: Mask | None = None,
    adam_learning_rate: ScalarOrSchedule | None = None,
    adam_weight_decay: ScalarOrSchedule | None = None,
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
) -> Transformation:
    """Muon (Jordan et al. 2024), scaled to share AdamW's rate (Liu et al., arXiv:2502.16982).

    For a matrix, m ← βm + (1 − β) g, and the step is −η c √max(rows, columns) UVᵀ, where UΣVᵀ is
    βm + (1 − β) g, or m without `nesterov`, and c is `consistent_rms`. UVᵀ is approximated by
    `ns_steps` Newton-Schulz steps: if None, 4, or 5 where both sides reach 1024.

    Kernels are inferred from the leaves' names, modules and shapes, and each layer of a stack is
    updated independently. Embeddings, output heads, biases, scales and depthwise filters follow
    `adam` with the `adam_` arguments, `eps` and `nesterov`. Their rate and decay are the matrices'
    if None. `routing` shows how each leaf is treated.

    `matrices` overrides that. It is a prefix tree, or a function of the parameters that returns
    one, holding False (use Adam), True (orthogonalize embeddings and heads too), a `MatrixAxes`, or
    None (the default). `mu_dtype` stores m. See `optimizer` for the other arguments.

    >>> params = {"embedding": jnp.ones((100, 8)), "kernel": jnp.ones((8, 8)), "bias": jnp.ones(8)}
    >>> tx = gt.muon(0.01, adam_learning_rate=0.003)
    >>> updates, state = tx.update(params, tx.init(params))
    """
    adam = make_adam_rule(adam_b1, adam_b2, eps, 0.0, nesterov, prefix="adam_")
    rule = Muon(
        Decay.of("beta", beta),
        validation.validate_non_negative("consistent_rms", consistent_rms),
        validation.validate_bool("nesterov", nesterov),
        None if ns_steps is None else validation.validate_int("ns_steps", ns_steps),
        RuleOverride.from_arguments(adam, adam_learning_rate, adam_weight_decay, prefix="adam_"),
        validate_matrices(matrices),
    )
    dtypes = {"mu": mu_dtype}
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        dtypes=dtypes,
    )
