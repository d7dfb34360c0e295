"""A table of how Muon or SOAP treats each leaf of a model."""

from typing import NamedTuple

import optax

from gradtransforms.core import trees
from gradtransforms.core.precision import is_inexact
from gradtransforms.core.transformation import Transformation
from gradtransforms.layout.inference import infer_layouts
from gradtransforms.layout.matrices import MatrixAxes
from gradtransforms.optimizers.muon import Muon
from gradtransforms.optimizers.soap import Soap


class Route(NamedTuple):
    """One leaf's row of the table."""

    shape: tuple[int, ...]
    kind: str
    axes: MatrixAxes | None
    step: str


class Routing(dict[str, Route]):
    """A `Route` for each leaf's path. Print it for a table."""

    def __repr__(self) -> str:
        rows = [("leaf", "shape", "read as", "step")]
        rows += [(path, str(x.shape), x.kind, x.step) for path, x in self.items()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def routing(tx: Transformation, params: optax.Params) -> Routing:
    """Show how `muon` or `soap` treats each leaf of `params`, which may hold only shapes.

    The result prints as a table. It maps each leaf's path to its `shape`, its inferred `kind`, the
    `axes` of its matrices (None if it follows Adam), and a description of its `step`.

    >>> params = {"layers": {"kernel": jnp.ones((6, 8, 32)), "bias": jnp.ones((6, 32))}}
    >>> gt.routing(gt.muon(0.01), params)
    leaf                  shape       read as  step
    ['layers']['bias']    (6, 32)     bias     Adam
    ['layers']['kernel']  (6, 8, 32)  dense    Muon on 6 of 8 x 32
    """
    root_rule = tx.rule_transformation.rule if isinstance(tx, Transformation) else None
    if not isinstance(root_rule, Muon | Soap):
        raise TypeError(f"tx must come from gt.muon or gt.soap, outside any chain, but is {tx!r}.")
    leaves, structure = trees.flatten_tree(params)
    rules = structure.flatten_up_to(root_rule.for_leaves(params))
    table = Routing()
    paths, layouts = trees.get_paths(params), infer_layouts(params)
    for path, leaf, layout, rule in zip(paths, leaves, layouts, rules):
        if not hasattr(leaf, "shape") or not is_inexact(leaf.dtype):
            continue
        if isinstance(rule, Muon | Soap):
            table[path] = Route(
                leaf.shape, layout.kind, rule.axes, _describe_step(rule, leaf.shape)
            )
        else:
            table[path] = Route(leaf.shape, layout.kind, None, "Adam")
    return table


def _describe_step(rule: Muon | Soap, shape: tuple[int, ...]) -> str:
    matrix_count, rows, columns = rule.axes.stack_shape(shape)
    matrices = f"{matrix_count} of " * (matrix_count > 1) + f"{rows} x {columns}"
    if isinstance(rule, Muon):
        return f"Muon on {matrices}"
    sides = [
        side if len(sizes) == 1 else f"{side} in {len(sizes)} blocks"
        for side, sizes in rule.get_blocks(rule.axes, shape)._asdict().items()
        if sizes
    ]
    return f"SOAP on {matrices}, rotating {' and '.join(sides)}"
