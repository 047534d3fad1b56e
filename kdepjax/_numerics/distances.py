"""Squared distances on a block of pairs: by a matrix product where that is accurate, and by differences elsewhere."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import epsilon_of
from kdepjax._numerics.derivatives import differentiated_as
from kdepjax._numerics.orders import scrambled
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import rarely

Ends = Callable[[Array], tuple[Array, Array]]

# A product is off by about a rounding of ‖a‖² + ‖b‖². These bound the ratio of that to r² + resolution. The first keeps
# four digits of the closest pairs, and a lower one would often be exceeded by chance. The second keeps five.
_MOST_CANCELLATION, _MOST_IF_SMOOTH = 2.0**10, 2.0**8
_COLUMNS_AT_ONCE = 4  # when a block is computed again. More would compile longer, for a path that few calls take


class Points(Pytree):
    """Rows, with what their distances need. Those are fastest if the rows are centred.

    Attributes:
        resolution: what must be accurate is r² plus this. A kernel that is smooth at r = 0 has 1, in its own units.
            Infinity trusts the matrix product.
    """

    _static = ("resolution",)
    _norms: Array | None = None

    def __init__(self, rows: Array, resolution: float = 0.0) -> None:
        self.rows, self.resolution = rows, resolution
        if resolution == math.inf:
            return
        fixed, self._norms = jax.lax.stop_gradient(rows), jnp.sum(rows * rows, axis=1)
        if resolution == 0:  # equal rows are as close as can be, and yet lose nothing. This tells them from the others
            self._marks = jnp.sum(fixed * np.cos(1.0 + scrambled(rows.shape[1])).astype(rows.dtype), axis=1)
        else:
            self._marks = jnp.arange(len(rows), dtype=jnp.int32)
            self._is_far = jnp.max(jax.lax.stop_gradient(self._norms)) > _MOST_IF_SMOOTH / 4 * resolution

    @property
    def norms(self) -> Array:
        return jnp.sum(self.rows * self.rows, axis=1) if self._norms is None else self._norms

    def by_differences(self, ends: Ends) -> Array:
        return _squared_differences(*ends(self.rows))

    def by_products(self, ends: Ends, products: Array) -> Array:
        """‖a‖² + ‖b‖² − 2a·b, unless that loses too many digits on a pair of the block."""
        of_ends = ends(self.norms)
        norms = jnp.add(*of_ends)
        squared = norms - 2 * products
        fixed, of_ends, products, norms, value = jax.lax.stop_gradient((self, of_ends, products, norms, squared))
        # Equal rows come out as rounding noise, which a root would magnify.
        value = jnp.where(value <= 16 * epsilon_of(value) * norms, 0, value)
        if self.resolution < math.inf:
            is_lost = fixed._loses_digits(ends, of_ends, products)
            value = jnp.where(is_lost, fixed._again_if(is_lost, ends, jnp.zeros_like(value)), value)
        return differentiated_as(value, squared)

    def _loses_digits(self, ends: Ends, of_ends: tuple[Array, Array], products: Array) -> Array:
        share = (1 - 1 / (_MOST_IF_SMOOTH if self.resolution else _MOST_CANCELLATION)) / 2

        def on_any_pair(resolution: Array | float) -> Array:
            excess = products - (jnp.add(*of_ends) * share + resolution / 2)
            return jnp.any(jnp.where((excess > 0) & jnp.not_equal(*ends(self._marks)), excess, 0).sum(axis=-2) > 0)

        if not self.resolution:
            return on_any_pair(0.0)
        # One step if any row is far, and else none. It reads the loop's state, or XLA would move it out of the loop.
        start = (self._is_far * self.resolution).astype(products.dtype), jnp.zeros((), bool)
        with rarely():
            return loops.while_loop(lambda at: at[0] > 0, lambda at: (0 * at[0], on_any_pair(at[0])), start)[1]

    def _again_if(self, condition: Array, ends: Ends, block: Array) -> Array:
        """In a loop, since one of no steps costs nothing under vmap either, where `cond` would run both branches."""
        width = self.rows.shape[1]

        def add_columns(state: tuple[Array, Array]) -> tuple[Array, Array]:
            start, total = state
            few = jax.lax.dynamic_slice_in_dim(self.rows, start, _COLUMNS_AT_ONCE, 1, allow_negative_indices=False)
            few = jnp.where(np.arange(_COLUMNS_AT_ONCE) + width - _COLUMNS_AT_ONCE < start, 0, few)  # it slid back
            return start + _COLUMNS_AT_ONCE, total + _squared_differences(*ends(few))

        with rarely():
            return loops.while_loop(
                lambda at: condition & (at[0] < width), add_columns, (jnp.zeros((), jnp.int32), block)
            )[1]


def _squared_differences(left: Array, right: Array) -> Array:
    """Of ends with their columns first. Written out column by column, which XLA fuses with its use and vectorises."""
    squares = [jax.lax.square(a - b) for a, b in zip(jnp.unstack(left), jnp.unstack(right), strict=True)]
    return reduce(operator.add, squares) if squares else jnp.sum(left - right, axis=0)
