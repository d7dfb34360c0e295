"""The properties of a leaf that follow from its name and its module, before stack detection."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax
import optax

from gradtransforms.core import trees
from gradtransforms.layout import name_tokens
from gradtransforms.layout.name_tokens import tokenize_name

VECTOR_ROLES = ("bias", "scale")


@dataclasses.dataclass(eq=False)
class LeafInfo:
    """An array of a model. Stack detection moves an axis from `axes` to `stack`."""

    path: tuple[str, ...]
    full_shape: tuple[int, ...]
    module: Any
    axes: list[int]
    stack: list[int] = dataclasses.field(default_factory=list)
    role: str = "weight"
    """Or "bias", "scale", "embedding", or Equinox's "convolution" and "depthwise"."""
    rank: int | None = None
    """The number of axes in one layer's array, if its module determines it."""
    bias: "LeafInfo | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape without the axes of its stacks."""
        return tuple(self.full_shape[axis] for axis in self.axes)

    @property
    def name(self) -> tuple[str, ...]:
        """The tokens of the last name in `path`."""
        return _get_words(self.path[-1]) if self.path else ()

    @property
    def label(self) -> tuple[str, ...]:
        """The tokens of the last name in `path` that is not just "weight" or a number."""
        names = map(_get_words, reversed(self.path))
        return next((name for name in names if not name_tokens.WEIGHT.issuperset(name)), ())

    def name_matches(self, tokens: frozenset[str]) -> bool:
        return not tokens.isdisjoint(self.label)


def _get_words(name: str) -> tuple[str, ...]:
    return tuple(token for token in tokenize_name(name) if not token.isdigit())


def collect_leaf_infos(model: optax.Params) -> list[LeafInfo]:
    """Return a `LeafInfo` for each leaf, in order. A non-array leaf has no axes."""
    leaf_infos = list(_walk_tree(model, (), None))
    modules = collections.defaultdict(list)
    for leaf in leaf_infos:
        if leaf.axes:
            modules[leaf.path[:-1]].append(leaf)
    for siblings in modules.values():
        _pair_biases(siblings)
        has_scale = any(name_tokens.SCALE.intersection(leaf.name) for leaf in siblings)
        for leaf in siblings:
            if not _apply_equinox_metadata(leaf) and leaf.role == "weight":
                leaf.role = _infer_role_from_name(leaf, has_scale)
    return leaf_infos


def _walk_tree(
    node: object, path: tuple[str, ...], module: object, role: str = "weight"
) -> Iterator[LeafInfo]:
    leaves, _ = trees.flatten_tree(node)
    if len(leaves) == 1 and leaves[0] is node:
        shape = tuple(getattr(node, "shape", ()))
        yield LeafInfo(path, shape, module, list(range(len(shape))), role=role)
        return
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    for keys, child in children:
        # Flax's boxes add a last key, which `nnx.Optimizer` passes to `init` but not to `update`.
        if len(children) == 1 and keys == (jax.tree_util.GetAttrKey("value"),):
            yield from _walk_tree(child, path, module, role)
        else:
            names = re.split(r"[./]", jax.tree_util.keystr(keys, simple=True))
            # Equinox's MLP gives each neuron a copy of its activation's parameters.
            is_activation = names[0].endswith("activation") and "MLP" in _get_equinox_classes(node)
            yield from _walk_tree(child, (*path, *names), node, "scale" if is_activation else role)


def _get_equinox_classes(module: object) -> set[str]:
    return {x.__name__ for x in type(module).__mro__ if x.__module__.startswith("equinox")}


def _pair_biases(siblings: list[LeafInfo]) -> None:
    """Give each weight of one module its bias: "w1" gets "b1", and "kernel" gets "bias"."""
    if len(siblings) == 2 and not any(leaf.name for leaf in siblings):  # a tuple (w, b)
        bias, weight = sorted(siblings, key=lambda leaf: len(leaf.shape))
        if len(bias.shape) < len(weight.shape) and bias.shape[-1] == weight.shape[-1]:
            weight.bias, bias.role = bias, "bias"
        return

    def index_by_stem(tokens: frozenset[str]) -> dict[tuple[str, ...], LeafInfo]:
        return {
            tuple(token for token in tokenize_name(leaf.path[-1]) if token not in tokens): leaf
            for leaf in siblings
            if not tokens.isdisjoint(leaf.name)
        }

    biases = index_by_stem(name_tokens.BIAS | {"b"})
    for stem, weight in index_by_stem(name_tokens.WEIGHT).items():
        if stem not in biases:
            continue
        bias = biases[stem]
        if len(bias.shape) < len(weight.shape) or 1 in bias.shape:
            weight.bias, bias.role = bias, "bias"
        elif bias.shape == weight.shape and "b" not in bias.name:
            weight.role = "scale"


def _apply_equinox_metadata(leaf: LeafInfo) -> bool:
    """Set `role` and `rank` for a leaf of an Equinox layer. Return whether it is one."""
    classes = _get_equinox_classes(leaf.module)
    is_bias = "bias" in leaf.name
    if not is_bias and "weight" not in leaf.name and "WeightNorm" not in classes:
        return False
    if classes & {"Linear", "GRUCell", "LSTMCell"}:
        role, rank = "weight", 1 if is_bias else 2
    elif classes & {"Conv", "ConvTranspose"}:
        is_depthwise = leaf.module.groups == leaf.module.in_channels > 1
        role = "depthwise" if is_depthwise else "convolution"
        rank = leaf.module.num_spatial_dims + (1 if is_bias else 2)
    elif classes & {"LayerNorm", "RMSNorm"}:
        role, rank = "scale", len(leaf.module.shape)
    elif classes & {"GroupNorm", "BatchNorm"}:
        role, rank = "scale", 1
    elif "Embedding" in classes:
        role, rank = "embedding", 2
    elif "WeightNorm" in classes:
        role, rank = "scale", None
    else:
        return False
    leaf.role, leaf.rank = "bias" if is_bias else role, rank
    return True


def _infer_role_from_name(leaf: LeafInfo, has_scale: bool) -> str:
    if leaf.label[-2:] in name_tokens.SLOPE_NAMES:
        return "scale"
    if leaf.name and name_tokens.WEIGHT.isdisjoint(leaf.name):
        if leaf.name[-1] in name_tokens.BIAS or (has_scale and leaf.name[-1] in name_tokens.SHIFT):
            return "bias"
        if leaf.name[-1] in name_tokens.SCALE:
            return "scale"
    is_layer = leaf.name_matches(name_tokens.PROJECTION | name_tokens.CONVOLUTION)
    if leaf.bias or "kernel" in leaf.name or is_layer:
        return "weight"
    class_name = _get_words(type(leaf.module).__name__)[-1:] if leaf.name == ("weight",) else ()
    if leaf.name_matches(name_tokens.NORM) or name_tokens.NORM.intersection(class_name):
        return "scale"
    if leaf.name_matches(name_tokens.EMBEDDING) or name_tokens.EMBEDDING.intersection(class_name):
        return "embedding"
    return "embedding" if name_tokens.TABLE.intersection(leaf.label[-1:]) else "weight"
