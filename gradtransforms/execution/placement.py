"""Where runs are placed: on one device, or spread over a mesh."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gradtransforms.execution import resource_limits
from gradtransforms.tracing.staging import read_ref, reserve_mesh_axis

REPLICATED = PartitionSpec()


@dataclasses.dataclass(frozen=True)
class Placement:
    device: jax.Device
    """The device, or on a mesh one of this process's."""
    mesh: Any = None
    trial_axis: str | None = None
    x64: bool = False

    @property
    def is_multi_process(self) -> bool:
        """Whether other processes share this mesh, and so must make the same calls in order."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def is_explicit(self) -> bool:
        return self.mesh is not None and bool(self.mesh.explicit_axes)

    @property
    def trial_axis_size(self) -> int:
        """The runs that the trial axis trains at once."""
        return 1 if self.trial_axis is None else self.mesh.shape[self.trial_axis]

    @property
    def can_mix_seeds(self) -> bool:
        """On an explicit trial axis, JAX refuses to index one shared array by each run's batch."""
        return not (self.is_explicit and self.trial_axis is not None)

    def get_sharding(self, spec: PartitionSpec = REPLICATED) -> Any:
        if self.mesh is None:
            return jax.sharding.make_single_device_sharding(self.device)
        return NamedSharding(self.mesh, spec)

    def make_abstract_array(
        self, x: Any, spec: PartitionSpec = REPLICATED, axis: tuple[int, ...] = ()
    ) -> Any:
        """The type of x here, with a leading `axis` of runs if one is given."""
        spec = PartitionSpec(self.trial_axis, *spec) if axis else spec
        return jax.ShapeDtypeStruct((*axis, *x.shape), x.dtype, sharding=self.get_sharding(spec))

    def put_array(self, x: Any, sharding: Any = None) -> jax.Array:
        sharding = sharding or self.get_sharding()
        if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
            return jax.device_put(x, sharding)
        # `device_put` would have the processes compare their copies, while others may be training.
        host = np.asarray(x)
        return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

    def put_constant(self, x: Any) -> jax.Array:
        """Place an array that a function closed over. One that is on the mesh stays as it is."""
        x = read_ref(x)
        on_mesh = self.mesh is not None and isinstance(getattr(x, "sharding", None), NamedSharding)
        return x if on_mesh else self.put_array(x)

    def count_device_bytes(self, types: Any, specs: Any) -> int:
        def count_shard_bytes(x: Any, spec: PartitionSpec) -> int:
            return math.prod(self.get_sharding(spec).shard_shape(x.shape)) * x.dtype.itemsize

        return sum(jax.tree.leaves(jax.tree.map(count_shard_bytes, types, specs)))

    @contextlib.contextmanager
    def activate_context(self) -> Iterator[None]:
        """Give another thread the caller's settings, which JAX keeps for each thread."""
        explicit_axis = self.trial_axis if self.is_explicit else None
        with jax.enable_x64(self.x64), jax.set_mesh(self.mesh), reserve_mesh_axis(explicit_axis):
            yield


def get_current_mesh() -> Any:
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def list_placements(trial_axis: str | None) -> list[Placement]:
    """The mesh that is set, or else each of this process's devices."""
    mesh, x64 = get_current_mesh(), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    axes = () if mesh is None else mesh.axis_names
    if trial_axis is not None and trial_axis not in axes:
        raise ValueError(
            f"trial_axis must name an axis of the mesh given to jax.set_mesh, one of {list(axes)}, "
            f"but is {trial_axis!r}."
        )
    if mesh is None:
        return [Placement(device, x64=x64) for device in resource_limits.list_devices()]
    if mesh.explicit_axes and mesh.auto_axes:
        raise ValueError("The axes of a sweep's mesh must be all automatic or all explicit.")
    return [Placement(mesh.local_devices[0], mesh, trial_axis, x64)]
