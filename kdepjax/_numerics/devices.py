"""Many devices: each holds all the data, and runs its share of a loop's steps."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from kdepjax._runtime import core

Axes = tuple[Hashable, ...]

# The named axes over which the next loop is split. It is part of jit's cache key, as a plain global would not be.
_AXES = jax.make_user_context(())


def spread(function: Callable[..., Any], mesh: Mesh | None, *arguments: Any, **static: Any) -> Any:
    """`function(*arguments, **static)`, with its outermost `sum_over` and `map_over` loops split over the mesh."""
    if mesh is None:
        return function(*arguments, **static)
    check_mesh(mesh)
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)),
    ]
    if not any(used.explicit_axes for used in meshes):
        # Explicit axes would stay in the result's type, which `grad` refuses outside `jax.set_mesh`.
        mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    arguments = jax.tree.map(lambda leaf: _on_mesh(leaf, mesh), arguments)
    return _spread(function, mesh, tuple(static.items()), arguments)


def _on_mesh(leaf: Any, mesh: Mesh) -> Any:
    """`jit` refuses an array that is committed to one device beside a mesh of several."""
    is_plain = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    is_pinned = is_plain and leaf.committed and len(leaf.sharding.device_set) == 1
    return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec())) if is_pinned else leaf


def check_mesh(mesh: Any) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as jax.make_mesh returns it; got {mesh!r}")


@core(static="function mesh static", evaluates=False)
def _spread(function: Callable[..., Any], mesh: Mesh, static: tuple[tuple[str, Any], ...], arguments: Any) -> Any:
    def on_each_device(arguments: Any) -> Any:
        with splitting_over(mesh.axis_names):
            return function(*arguments, **dict(static))

    whole = PartitionSpec()
    arguments = jax.tree.map(replicated, arguments)
    return jax.shard_map(on_each_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(arguments)


def replicated(array: Any) -> Any:
    """An array that is sharded over explicit axes, whole on every device: most operations refuse it otherwise."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, NamedSharding(sharding.mesh, PartitionSpec())) if any(sharding.spec) else array


def splitting_axes() -> Axes:
    return _AXES.value


def splitting_over(axes: Axes) -> Any:
    """A context in which the outermost loops are split over these named axes."""
    return _AXES(axes)


def n_splitting_devices() -> int:
    return math.prod(map(jax.lax.axis_size, splitting_axes()))


def own_share(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """From this device's step j to `function` at the loop's step j·devices + this device's number."""
    axes, n_devices = splitting_axes(), n_splitting_devices()

    def step(index: Array) -> Any:
        with splitting_over(()):
            return function(index * n_devices + jax.lax.axis_index(axes))

    return step
