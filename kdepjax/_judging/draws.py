"""A sampler's draws, in any pytree, and the target's scores at them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from kdepjax._inputs.gathering import gathered
from kdepjax._inputs.names import columns_by_name
from kdepjax._inputs.reading import read_paired
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Variable, read_variable, side_by_side
from kdepjax._numerics.arithmetic import nan_unless
from kdepjax._numerics.devices import AxisName
from kdepjax._numerics.host import library_of


class Draws(NamedTuple):
    points: Sample
    scores: Sample
    names: tuple[str, ...]
    mesh: Any  # the one that traced draws are sharded over


def read_draws(
    x: Any, log_density: Callable[[Any], Any] | None, scores: Any, minimum: int, axis_name: AxisName = None
) -> Draws:
    if (log_density is None) == (scores is None):
        raise TypeError("pass either log_density, a function of one draw, or scores, its gradient at every draw")
    points, tree = _read("x", x)
    if len(points) * (1 if axis_name is None else jax.lax.axis_size(axis_name)) < minimum:
        raise ValueError(
            f"at least {minimum} draws are needed, but x has {len(points)}, of {points.width:,} numbers each. Its "
            "first axis counts the draws, so reshape (chains, draws, …) to put the chains one after another."
        )
    (sample,) = read_paired({"x": points}, minimum=min(minimum, len(points))).samples
    if log_density is not None:
        if not callable(log_density):
            raise TypeError(f"log_density must be a function of one draw, got {type(log_density).__name__}")
        sample.warn_if_rounding_hurts("log_density")
        try:
            scores = jax.vmap(partial(_score, log_density))(tree)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "log_density must be written with jax.numpy; otherwise pass its gradients as scores="
            ) from error
    elif callable(scores):
        raise TypeError(
            "scores holds a gradient for every draw: for a function of one draw, pass jax.vmap(function)(x)"
        )
    gradients, other = _read("scores", scores)
    if jax.tree.map(np.size, other) != jax.tree.map(np.size, tree) or len(gradients) != len(points):
        shapes = [jax.tree.map(np.shape, own) for own in (tree, other)]
        raise ValueError(f"scores needs the structure and the shapes of x, {shapes[0]}, but has {shapes[1]}")
    if gradients.is_concrete and (gaps := gradients.gaps()).any():
        row, column = np.argwhere(gaps)[0]
        raise ValueError(
            f"the score is not finite at draw {row}, in {points.names[column]} ({gaps.any(axis=1).sum():,} draws in "
            "all). The draw may lie outside the target's support, or the log-density may have no gradient there."
        )
    both = gathered(axis_name, *read_paired({"x": points, "scores": gradients}, minimum=1).samples)
    return Draws(both[0], both[1], points.names, points.mesh)


def _score(log_density: Callable[[Any], Any], draw: Any) -> Any:
    def as_number(draw: Any) -> Any:
        if np.size(value := log_density(draw)) != 1:
            raise ValueError(f"log_density must return one number for one draw, but gives {np.shape(value)}: sum it")
        return jnp.reshape(value, ())

    # Outside the support a gradient is often 0, which would pass for a flat target.
    value, gradient = jax.value_and_grad(as_number)(draw)
    return jax.tree.map(partial(nan_unless, jnp.isfinite(value)), gradient)


def _is_one_array(node: Any) -> bool:
    """A list of numbers, or of more rows than one of them is long. Other lists hold parameters."""
    if not (isinstance(node, list) and node):
        return False
    are_rows = all(hasattr(own, "shape") and own.shape == node[0].shape for own in node)
    return all(np.isscalar(own) or isinstance(own, list) for own in node) or (
        are_rows and node[0].shape[:1] < (len(node),)
    )


def _read(name: str, data: Any) -> tuple[Variable, Any]:
    """All leaves side by side, and the pytree with arrays of floats in place of lists, columns and tables."""
    data = columns_by_name(data) if nw.dependencies.is_into_dataframe(data) else data
    found, structure = jax.tree.flatten_with_path(data, _is_one_array)
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in found]
    leaves = [read_variable(f"{name} {path}".strip(), leaf) for path, (_, leaf) in zip(paths, found, strict=True)]
    if len({len(leaf) for leaf in leaves}) != 1:
        shapes = {path: leaf.shape for path, leaf in zip(paths, leaves, strict=True)}
        raise ValueError(f"every array in {name} needs one row for each draw, but the shapes are {shapes}")
    for leaf in (leaf for leaf in leaves if leaf.label_columns):
        raise TypeError(f"{leaf.name} holds labels, and a Stein discrepancy needs numbers with a smooth density")
    each = zip(paths, leaves, strict=True)
    names = [(path or "x") + str(list(at)) * bool(at) for path, leaf in each for at in np.ndindex(leaf.shape[1:])]
    whole = replace(side_by_side(name, dict(enumerate(leaves))), column_names=tuple(names))
    return whole, jax.tree.unflatten(structure, map(_as_floats, leaves))


def _as_floats(leaf: Variable) -> Any:
    parts = [block.values for block in leaf.blocks]
    values = library_of(*parts).hstack(parts).reshape(leaf.shape)
    return values if values.dtype in (np.float32, np.float64) else values.astype(float)
