"""Step functions found in the data, for the jumps that smooth features cannot follow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._numerics.arithmetic import safe_divide

_FEWEST_ROWS = 10  # on either side, or steps would single out rare events


class SortedColumns(NamedTuple):
    columns: Array  # (d, n)
    order: Array
    ordered: Array

    @classmethod
    def of(cls, columns: Array) -> "SortedColumns":
        ordered, order = jax.lax.sort([columns, jax.lax.broadcasted_iota(jnp.int32, columns.shape, 1)], num_keys=1)
        return cls(columns, order, ordered)

    def best_steps(self, target: Array, within: Array | None = None) -> tuple[Array, Array]:
        """For each column, the step that explains most of the target on the rows `within`, and how much it explains."""
        weights = jnp.ones_like(target) if within is None else within.astype(target.dtype)
        total = weights.sum()
        centred = weights * (target - safe_divide(jnp.sum(weights * target), total))
        counts, sums = jnp.cumsum(weights[self.order], axis=1), jnp.cumsum(centred[self.order], axis=1)
        can_split = self.ordered < jnp.roll(self.ordered, -1, axis=1)
        can_split &= jnp.minimum(counts, total - counts) >= min(_FEWEST_ROWS, len(target) // 10)
        gains = jnp.where(can_split, safe_divide(sums**2 * total, counts * (total - counts)), 0)
        cuts = jnp.take_along_axis(self.ordered, jnp.argmax(gains, axis=1)[:, None], axis=1)
        return (self.columns > cuts) & (gains.max(axis=1, keepdims=True) > 0), gains.max(axis=1)

    def tree(self, target: Array, depth: int) -> Array:
        """The splits of a regression tree, each as a contrast within its node: shape (2^depth − 1, n)."""
        n_nodes = 2**depth - 1

        def split(nodes: Array, node: Array) -> tuple[Array, Array]:
            within = nodes == node
            steps, gains = self.best_steps(target, within)
            above = steps[jnp.argmax(gains)]
            share = safe_divide(jnp.sum(above & within, dtype=target.dtype), jnp.sum(within, dtype=target.dtype))
            children = jnp.where(within, 2 * node + 1 + above.astype(jnp.int32), nodes)
            return children, jnp.where(within, above.astype(target.dtype) - share, 0)

        return jax.lax.scan(split, jnp.zeros(len(target), jnp.int32), jnp.arange(n_nodes, dtype=jnp.int32))[1]
