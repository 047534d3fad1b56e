"""Ridge regression with one penalty per group of features, tuned on the marginal likelihood."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide
from kdepjax._numerics.batching import map_axis
from kdepjax._numerics.linalg import quick_whitener
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core

_LEAST_NOISE = 1e-4  # of a target's variance
_LARGEST_SIGNAL = 2e4  # over the noise, per feature: keeps the factorisation sound in float32
_STEPS = 4  # of tuning. Each costs a factorisation
MANY_ROWS = 1000  # fewer are mostly evaluated by NumPy, which a loop over blocks would slow down

Groups = list[tuple[str, int]]  # of features in turn: the kind of those that share a penalty, and how many they are


class Fit(NamedTuple):
    values: Array  # (n, k)
    used: Array  # degrees of freedom
    root: Array  # (p, p): the values are ΦᵀrootᵀrootΦy, for features Φ


class GroupRidge(Pytree):
    """A regression by its sums of products. After those, tuning costs nothing per row."""

    def __init__(self, blocks: tuple[Array, ...], products: Array, groups: Groups, variances: Array) -> None:
        self.blocks = blocks  # of features, together (p, n). Stacking them would copy them at each extension
        self.products = products  # (p, p)
        self.groups = groups
        self.variances = variances  # each feature's prior variance, over the noise's

    @classmethod
    def of(cls, features: Array, groups: Groups) -> "GroupRidge":
        return cls((), jnp.zeros((0, 0), features.dtype), [], jnp.zeros(0, features.dtype)).extended(features, groups)

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, size in self.groups for _ in range(size)]

    @property
    def same_group(self) -> Array:
        return _same_group(self.groups, self.products)

    def extended(self, features: Array, groups: Groups) -> "GroupRidge":
        """With more groups, each of which starts out explaining a third of the noise's variance."""
        blocks = (*self.blocks, features)
        cross, among = jnp.split(_times(blocks, features), [len(self.products)])
        group_norms = einsum("pq,q->p", _same_group(groups, features), jnp.diag(among))
        return GroupRidge(
            blocks,
            jnp.block([[self.products, cross], [cross.T, among]]),
            self.groups + groups,
            jnp.append(self.variances, features.shape[1] / 3 / positive_or_one(group_norms)),
        )

    def beyond(self, lines: Array) -> "GroupRidge":
        """For targets that are orthogonal to these rows of variance 1 or 0. The lines remain in its fitted values."""
        overlaps = self.times(lines)
        return self._replace(products=self.products - einsum("pk,qk->pq", overlaps, overlaps) / lines.shape[1])

    def times(self, others: Array) -> Array:
        """The features' products with each row of `others`."""
        return _times(self.blocks, others)

    def largest(self, norms: Array) -> Array:
        """The most that prior variances may be, for features with these sums of squares."""
        return _LARGEST_SIGNAL / positive_or_one(jnp.max(self.same_group * norms, axis=1))

    def tuned(self, targets: Array, importance: Array, n_free: Array) -> "GroupRidge":
        """After some of MacKay's fixed-point steps. The targets, (n, k), share the penalties by their `importance`."""
        projections, totals = self.times(targets.T), jnp.sum(targets**2, axis=0)
        same_group, largest = self.same_group, self.largest(jnp.diag(self.products))
        importance = safe_divide(importance * (totals > 0), jnp.sum(importance * (totals > 0)))

        def step(_: Array, variances: Array) -> Array:
            inverse, root, used = _whitener(self.products, variances, len(targets) > MANY_ROWS)
            whitened = einsum("qp,pk->qk", root, projections)
            coefficients = einsum("qp,qk->pk", inverse, whitened)
            noise = jnp.maximum(totals - jnp.sum(whitened**2, axis=0), _LEAST_NOISE * totals) / n_free
            signal = jnp.sum(importance * safe_divide(coefficients**2, noise), axis=1)
            ratio = einsum("pq,q->p", same_group, signal) / (einsum("pq,q->p", same_group, used) + 1e-3)
            # The floor lets a group that has been switched off come back.
            return jnp.clip(variances * ratio, 1e-6 * largest, largest)

        return self._replace(variances=loops.fori_loop(0, _STEPS, step, self.variances))

    def fit(self, targets: Array, undersmoothing: Array | float = 1.0) -> Fit:
        """With the penalties divided by `undersmoothing`."""
        _, root, used = _whitener(self.products, undersmoothing * self.variances, len(targets) > MANY_ROWS)
        coefficients = einsum("qk,qp->kp", einsum("qp,pk->qk", root, self.times(targets.T)), root)
        parts = jnp.split(coefficients, np.cumsum([len(block) for block in self.blocks[:-1]]).astype(int), axis=1)
        values = reduce(jnp.add, map(partial(einsum, "kp,pn->nk"), parts, self.blocks))
        return Fit(values, used.sum(), root)

    def leverage_of_sums(self, fit: Fit, sums: Callable[[Array], Array]) -> Array:
        """1ᵀH1 over the rows of each unit, which `sums` adds up along a first axis."""

        def leverage_of(*blocks: Array) -> Array:
            return jnp.sum(einsum("qp,pn->qn", fit.root, jnp.vstack(blocks)) ** 2, axis=0)

        return map_axis(leverage_of, [sums(block.T).T for block in self.blocks], axis=-1, item_size=len(fit.root))


@core(static="in_blocks")  # so that it is traced once for each size
def _whitener(products: Array, variances: Array, in_blocks: bool) -> tuple[Array, Array, Array]:
    """L⁻¹ and L⁻¹S, for LLᵀ = I + SΦᵀΦS with S the prior deviations; and each feature's degrees of freedom."""
    scales = jnp.sqrt(variances)
    inverse = quick_whitener(products * jnp.outer(scales, scales), 1, in_blocks)
    return inverse, inverse * scales, jnp.maximum(1 - jnp.sum(inverse**2, axis=0), 0)


def _times(blocks: tuple[Array, ...], others: Array) -> Array:
    return jnp.vstack([einsum("pn,qn->pq", block, others) for block in blocks])


def _same_group(groups: Groups, like: Array) -> Array:
    numbers = jnp.asarray(np.repeat(np.arange(len(groups), dtype=np.int32), [size for _, size in groups]))
    return (numbers[:, None] == numbers).astype(like.dtype)
