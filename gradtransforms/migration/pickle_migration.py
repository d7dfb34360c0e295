"""Loads the pickles of earlier releases. Importing this module installs the mapping.

`_MOVED_NAMES` maps the old import paths. Release 0.1.0 also had different fields. A pickled
optimizer usually comes with its state, as in a Flax `TrainState`, and unpickling sees neither the
pair nor the parameters. Each optimizer is therefore mapped to one that accepts that state
unconverted.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from gradtransforms.core import trees
from gradtransforms.core.moments import Decay, square_magnitude
from gradtransforms.core.pytree_dataclass import PyTreeDataclass
from gradtransforms.core.rule import Rule, RuleOverride, validate_rule
from gradtransforms.core.rule_transformation import RuleTransformation
from gradtransforms.core.state_dtypes import StateDtypes
from gradtransforms.core.trees import LeafSelector
from gradtransforms.core.validation import Scalar, Schedule
from gradtransforms.geometry.eigenbases import update_eigenbasis
from gradtransforms.layout.matrices import MatrixAxes
from gradtransforms.migration.matrix_states import (
    get_rotated_sizes,
    multiply_along_axis,
    split_squares,
)
from gradtransforms.optimizers.adagrad import AdaGrad
from gradtransforms.optimizers.adam import Adam
from gradtransforms.optimizers.muon import Muon
from gradtransforms.optimizers.rmsprop import RMSProp
from gradtransforms.optimizers.sgd import Gradient, Momentum
from gradtransforms.optimizers.soap import Soap

_UNCOUNTED_RULES = (AdaGrad, Gradient, Momentum, RMSProp)


class MuonMatrixConfig(PyTreeDataclass):
    """The matrix hyperparameters of 0.1.0's Muon."""

    beta: Decay
    rms: Scalar
    nesterov: bool
    steps: int


class RankRouting(PyTreeDataclass):
    """0.1.0's routing, as a `matrices` function: every leaf with two axes is a matrix."""

    overrides: LeafSelector | None

    def __call__(self, params: object) -> object:
        def route_leaf(leaf: object, choice: object) -> object:
            if choice is False or isinstance(choice, MatrixAxes):
                return choice
            shape = getattr(leaf, "shape", ())
            is_matrix = len(shape) == 2 or sum(size > 1 for size in shape) > 1
            return MatrixAxes() if is_matrix else False

        leaves, structure = trees.flatten_tree(params)
        choices = [None] * len(leaves)
        if self.overrides is not None:
            choices = self.overrides.resolve_choices(params, structure)
        return structure.unflatten(map(route_leaf, leaves, choices))


class PerAxisSoap(Rule):
    """0.1.0's SOAP: one basis for each short axis, flattened and concatenated in one array."""

    adam: Adam
    beta: Decay
    frequency: int
    max_size: int

    slots = Soap.slots

    def init(self, zeros: Array) -> tuple[Array, ...]:
        sizes = get_rotated_sizes(zeros.shape, self.max_size).values()
        identities = [jnp.eye(size, dtype=zeros.dtype).ravel() for size in sizes]
        basis = jnp.concatenate(identities) if sizes else jnp.zeros((), zeros.dtype)
        return *self.adam.init(zeros), jnp.zeros_like(basis), basis

    def update(self, g: Array, t: Array, *state: Array) -> tuple[Array, tuple[Array, ...]]:
        m, s, covariance, basis = state
        sizes = get_rotated_sizes(g.shape, self.max_size)
        bases = split_squares(basis, sizes)
        rotated = g
        for axis, q in bases.items():
            rotated = multiply_along_axis(axis, q.T.conj(), rotated)
        direction, (m, s) = self.adam.update(rotated, t, m, s)
        if not sizes:
            return direction, (m, s, covariance, basis)

        products = []
        for axis, q in bases.items():
            direction = multiply_along_axis(axis, q, direction)
            rows = jnp.sqrt(self.beta.complement) * jnp.moveaxis(g, axis, 0).reshape(len(q), -1)
            products.append((rows @ rows.T.conj()).ravel())
        covariance = self.beta.fade(covariance) + jnp.concatenate(products)

        def refresh_bases(m: Array, s: Array) -> tuple[Array, Array, Array]:
            new_bases = []
            for axis, matrix in split_squares(covariance, sizes).items():
                q, rotation = update_eigenbasis(bases[axis], matrix)
                m = multiply_along_axis(axis, rotation, m)
                s = multiply_along_axis(axis, square_magnitude(rotation), s)
                new_bases.append(q.ravel())
            return m, s, jnp.concatenate(new_bases)

        is_due = (t % self.frequency == 0) | (t < self.frequency)
        m, s, basis = jax.lax.cond(is_due, refresh_bases, lambda m, s: (m, s, basis), m, s)
        return direction, (m, s, covariance, basis)


def _migrate_rule(rule: Rule) -> Rule:
    """Rebuild a rule that was unpickled into the current class with 0.1.0's fields."""
    fields = vars(rule)
    if isinstance(rule, Soap):
        return PerAxisSoap(**fields)
    if isinstance(rule, Muon):
        matrix = cast(MuonMatrixConfig, fields["matrix"])
        adam = RuleOverride(fields["adam"], None, None)
        routing = LeafSelector("matrices", RankRouting(fields["matrices"]), None, ())
        return Muon(matrix.beta, matrix.rms, matrix.nesterov, matrix.steps, adam, routing)
    return rule


def _restore_transformation(
    transformation: RuleTransformation, pickled_fields: dict[str, Any]
) -> None:
    fields = dict(pickled_fields)
    if "storage" not in fields:
        rule = fields["rule"] = _migrate_rule(fields["rule"])
        validate_rule(rule)  # a user's rule may define a hook that is no longer called
        fields["storage"] = StateDtypes(None, tuple(sorted(fields.pop("dtypes"))))
        has_count = getattr(rule, "counts", not isinstance(rule, _UNCOUNTED_RULES))
        fields["counted"] = has_count or fields["learning_rate"] is not None
    vars(transformation).update(fields)


# For each module that a pickle may name, the objects that it no longer defines.
_MOVED_NAMES: dict[str, dict[str, object]] = {
    "core.driver": {"Driver": RuleTransformation},
    "core.rule": {"Paced": RuleOverride},
    "core.settings": {"Schedule": Schedule},
    "core.storage": {"Storage": StateDtypes},
    "core.trees": {"Selection": LeafSelector},
    "geometry.matrices": {"MatrixAxes": MatrixAxes},
    "optimizers.muon": {"Orthogonalised": MuonMatrixConfig},
}


def _install_migrations() -> None:
    RuleTransformation.__setstate__ = _restore_transformation  # type: ignore[attr-defined]
    install_moved_names(_MOVED_NAMES)


def install_moved_names(modules: Mapping[str, Mapping[str, object]]) -> None:
    """Let pickles find these objects, by their earlier module below the package and their name."""
    for suffix, objects in modules.items():
        name = f"gradtransforms.{suffix}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(objects)


_install_migrations()
