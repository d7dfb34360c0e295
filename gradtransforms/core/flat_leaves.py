"""The arguments of `update`, flattened to lists with one entry for each leaf."""

from typing import Any

import chex
import jax
import numpy as np
import optax
from jax.tree_util import PyTreeDef

from gradtransforms.core import trees
from gradtransforms.core.leaf import CONVERT_STATE_HINT, Leaf
from gradtransforms.core.precision import get_dtype, is_16_bit, is_inexact
from gradtransforms.core.slots import SlotTrees
from gradtransforms.core.state import State


class FlatLeaves:
    """A step reads each leaf and writes it back, replacing its gradient by its update."""

    def __init__(
        self,
        gradients: list[Any],
        structure: PyTreeDef,
        params: optax.Params,
        state: State,
        slots: tuple[str, ...],
    ) -> None:
        self.gradients, self.structure, self.params = gradients, structure, params
        self._state, self._slot_trees = state, SlotTrees(structure)
        self.slots = {name: self._slot_trees.split_tree(getattr(state, name)) for name in slots}
        self.weights: list[Any] = [None] * len(gradients)
        if params is not None:
            self.weights = trees.align_tree(structure, params, "parameters")
        self.active_indices = tuple(i for i, g in enumerate(gradients) if not trees.is_absent(g))
        self._master_indices: set[int] = set()

    def read_masters(self) -> None:
        """Load the float32 master copies if any weight that has a gradient is 16-bit."""
        if self.params is None:
            self._assert_no_masters()
        self._master_indices = {i for i in self.active_indices if is_16_bit(self.weights[i])}
        if not self._master_indices:
            return
        try:
            masters = self._slot_trees.split_tree(self._state.master)
        except AssertionError:
            masters = [None] * len(self.weights)
        for index in sorted(self._master_indices):
            if masters[index] is None or not is_inexact(get_dtype(masters[index])):
                path, dtype = self._get_path(index), get_dtype(self.weights[index])
                raise TypeError(
                    f"The parameter at {path} is {dtype}, but had a wider dtype when "
                    "the state was made. Call init() after casting, or use gt.convert_state: only "
                    "then does the parameter get the float32 copy that keeps its small steps."
                )
        self.slots["master"] = masters

    def _assert_no_masters(self) -> None:
        master = self._state.master
        if getattr(master, "shape", None) == ():
            # A scalar is the placeholder, possibly cast, or the copy of a single scalar parameter.
            is_single_leaf = jax.tree_util.treedef_is_leaf(self.structure)
            if not (is_single_leaf and is_16_bit(self.gradients[0]) and is_inexact(master.dtype)):
                return
        masters = self._slot_trees.split_tree(master)
        for index in self.active_indices:
            if masters[index] is not None:
                raise ValueError(
                    f"The parameter at {self._get_path(index)} is 16-bit, so its small steps would "
                    "round to zero without `params`: call update(grads, state, params)."
                )

    def assert_no_unused_state(self, index: int, used_slots: tuple[str, ...]) -> None:
        """Reject another rule's state, since even slots of the same name differ in meaning."""
        for name, values in self.slots.items():
            if name in used_slots or name == "master" or values[index] is None:
                continue
            if any(np.ndim(x) and is_inexact(x.dtype) for x in jax.tree.leaves(values[index])):
                raise AssertionError(
                    f"At {self._get_path(index)} the state holds `{name}`, but this leaf's rule "
                    f"has only the slots {used_slots}. {CONVERT_STATE_HINT}"
                )

    def _get_path(self, index: int) -> str:
        return trees.get_paths(self.structure.unflatten(self.gradients))[index]

    def get_leaf(self, index: int, slots: tuple[str, ...]) -> Leaf:
        state = tuple([self.slots[name][index] for name in slots])
        master = self.slots["master"][index] if index in self._master_indices else None
        return Leaf(self.gradients[index], state, self.weights[index], master)

    def set_leaf(self, index: int, slots: tuple[str, ...], leaf: Leaf) -> None:
        self.gradients[index] = leaf.gradient
        for name, value in zip(slots, leaf.slots):
            self.slots[name][index] = value
        if index in self._master_indices:
            self.slots["master"][index] = leaf.master

    def unflatten_updates(self) -> optax.Updates:
        return self.structure.unflatten(self.gradients)

    def unflatten_state_fields(self) -> dict[str, chex.ArrayTree]:
        return {
            name: self._slot_trees.replace_leaves(getattr(self._state, name), values)
            for name, values in self.slots.items()
        }
