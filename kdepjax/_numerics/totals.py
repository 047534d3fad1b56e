"""The total of a matrix over two samples, with its gradient from the same pass."""

import operator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kdepjax._numerics.derivatives import has_change
from kdepjax._numerics.devices import splitting_mesh, splitting_over
from kdepjax._numerics.pairs import Entries
from kdepjax._numerics.strips import WHOLE_ROWS, Strip, sweep, sweep_rows
from kdepjax._runtime import usual_promotion


def two_sample_total(entries: Entries, sources: tuple[Any, Any], m: int, n: int) -> Array:
    """Σ_{i≠j} M_ij over n rows, of which the first m are one sample. The recipe must close over no traced value.

    `sources` has, for each sample, all that the entries among its own rows are computed from. A sample whose sources
    are not differentiated costs no derivative.
    """
    return _total(entries, sources, m, n, splitting_mesh())


@partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _total(entries: Entries, sources: tuple[Any, Any], m: int, n: int, mesh: Mesh | None) -> Array:
    if n > WHOLE_ROWS:
        return _among(entries, range(n), n)
    of_x = sweep_rows(lambda strip: _with_mirror(strip, entries(strip), range(m)), range(m), n)
    return of_x + _among(entries, range(m, n), n)


def _total_jvp(m: int, n: int, mesh: Mesh | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """By symmetry, a row's gradient is twice that of its own row of the matrix.

    So only the rows that move are visited, and nothing flows to a strip's columns. This is plain JAX, so that it can
    be differentiated again.
    """
    entries, (changes, (of_x, of_y)) = primals[0], tangents
    moving, still = (range(m), range(m, n)) if has_change(of_x) else (range(m, n), range(m))
    if has_change(of_x) == has_change(of_y):
        moving, still = range(n), range(0)
    leaves, structure = jax.tree.flatten(entries)
    # All floats, whether they move or not: a later derivative in another one must find no one-sided rule left.
    floats = {at: leaf for at, leaf in enumerate(leaves) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)}
    moved = {at: change for at, change in enumerate(jax.tree.leaves(changes)) if at in floats and has_change(change)}

    def of_strip(strip: Strip) -> tuple[Array, dict[int, Array]]:
        def block_of(floats: dict[int, Any]) -> Array:
            recipe = jax.tree.unflatten(structure, [floats.get(at, leaf) for at, leaf in enumerate(leaves)])
            return recipe(replace(strip, is_one_sided=True))

        block, pull_back = jax.vjp(block_of, floats)
        (slopes,) = pull_back(strip.counted(jnp.ones_like(block)))
        return _with_mirror(strip, block, moving), {at: slopes[at] for at in moved}

    with splitting_over(mesh), usual_promotion():
        total, slopes = sweep_rows(of_strip, moving, n)
        change = reduce(operator.add, (jnp.sum(slopes[at] * moved[at]) for at in moved), jnp.zeros_like(total))
        return total + _among(entries, still, n) if still else total, change


_total.defjvp(_total_jvp, symbolic_zeros=True)


def _among(entries: Entries, rows: range, n: int) -> Array:
    return sweep(lambda strip: strip.total(strip.counted(entries(strip))), n, among=rows)


def _with_mirror(strip: Strip, block: Array, rows: range) -> Array:
    """The strip's total, where an entry outside the columns of these rows counts for its mirror image too."""
    times = np.full(strip.n, 2, block.dtype)
    times[rows.start : rows.stop] = 1
    return strip.total(strip.counted(block), jnp.asarray(times))
