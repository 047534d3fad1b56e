"""Ridge regression with one penalty per group of features, tuned on the marginal likelihood."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide
from kdepjax._numerics.batching import map_axis
from kdepjax._numerics.linalg import whitener
from kdepjax._numerics.pytree import Pytree

_LEAST_NOISE = 1e-4  # of a target's variance
_LARGEST_SIGNAL = 2e4  # over the noise, per feature: keeps the factorisation sound in float32


class Fit(NamedTuple):
    values: Array  # (n, k)
    leverage: Array  # (n,)
    degrees_of_freedom: Array  # the leverages' sum, at no cost per row
    leverage_of_sums: Any  # 1ᵀH1 over the rows of each unit, if there are units


class GroupRidge(Pytree):
    """A regression by its sums of products. After those, tuning costs nothing per row."""

    def __init__(self, blocks: tuple[Array, ...], products: Array, groups: np.ndarray, variances: Array) -> None:
        self.blocks = blocks  # of features, together (p, n). Stacking them would copy them at each extension
        self.products = products  # (p, p)
        self.groups = tuple(groups.tolist())  # (p,)
        self.variances = variances  # each feature's prior variance, over the noise's

    @classmethod
    def of(cls, features: Array, groups: np.ndarray) -> "GroupRidge":
        empty = cls((), jnp.zeros((0, 0), features.dtype), groups[:0], jnp.zeros(0, features.dtype))
        return empty.extended(features, groups)

    def extended(self, features: Array, groups: np.ndarray) -> "GroupRidge":
        """With more groups, each of which starts out explaining a third of the noise's variance."""
        blocks = (*self.blocks, features)
        cross, among = jnp.split(_times(blocks, features), [len(self.groups)])
        group_norms = einsum("pq,q->p", _same_group(groups, features), jnp.diag(among))
        return GroupRidge(
            blocks,
            jnp.block([[self.products, cross], [cross.T, among]]),
            np.append(self.groups, groups + max(self.groups, default=-1) + 1).astype(int),
            jnp.append(self.variances, features.shape[1] / 3 / positive_or_one(group_norms)),
        )

    def tuned(self, targets: Array, importance: Array, n_free: Array, steps: int) -> "GroupRidge":
        """After some of MacKay's fixed-point steps. The targets, (n, k), share the penalties by their `importance`."""
        projections, totals = _times(self.blocks, targets.T), jnp.sum(targets**2, axis=0)
        same_group = _same_group(np.array(self.groups), targets)
        largest = _LARGEST_SIGNAL / positive_or_one(jnp.max(same_group * jnp.diag(self.products), axis=1))
        importance = safe_divide(importance * (totals > 0), jnp.sum(importance * (totals > 0)))

        def step(_: Array, variances: Array) -> Array:
            inverse, scales = self._whitener(variances), jnp.sqrt(variances)[:, None]
            whitened = einsum("qp,pk->qk", inverse, scales * projections)
            coefficients = einsum("qp,qk->pk", inverse, whitened)
            used = jnp.maximum(1 - jnp.sum(inverse**2, axis=0), 0)  # each feature's degrees of freedom
            noise = jnp.maximum(totals - jnp.sum(whitened**2, axis=0), _LEAST_NOISE * totals) / n_free
            signal = jnp.sum(importance * safe_divide(coefficients**2, noise), axis=1)
            ratio = einsum("pq,q->p", same_group, signal) / (einsum("pq,q->p", same_group, used) + 1e-3)
            # The floor lets a group that has been switched off come back.
            return jnp.clip(variances * ratio, 1e-6 * largest, largest)

        return self._replace(variances=jax.lax.fori_loop(0, steps, step, self.variances))

    def fit(self, targets: Array, undersmoothing: float = 1.0, sums: Callable[[Array], Array] | None = None) -> Fit:
        """With the penalties divided by `undersmoothing`. What a caller does not use, XLA does not compute.

        `sums` adds up the rows of each unit, along a first axis.
        """
        variances = undersmoothing * self.variances
        inverse = self._whitener(variances)
        scaled = inverse * jnp.sqrt(variances)
        whitened = einsum("qp,pk->qk", scaled, _times(self.blocks, targets.T))
        coefficients = einsum("qk,qp->kp", whitened, scaled)
        parts = jnp.split(coefficients, np.cumsum([len(block) for block in self.blocks[:-1]]).astype(int), axis=1)
        values = reduce(jnp.add, map(partial(einsum, "kp,pn->nk"), parts, self.blocks))

        def leverage_of(*blocks: Array) -> Array:
            return jnp.sum(einsum("qp,pn->qn", scaled, jnp.vstack(blocks)) ** 2, axis=0)

        leverage = map_axis(leverage_of, self.blocks, axis=-1, item_size=len(scaled))
        of_sums = None
        if sums:
            of_sums = map_axis(leverage_of, [sums(block.T).T for block in self.blocks], axis=-1, item_size=len(scaled))
        return Fit(values, leverage, len(variances) - jnp.sum(inverse**2), of_sums)

    def _whitener(self, variances: Array) -> Array:
        """L⁻¹, for LLᵀ = I + SΦᵀΦS with S the prior deviations."""
        scales = jnp.sqrt(variances)
        return whitener(self.products * jnp.outer(scales, scales), 1)


def _times(blocks: tuple[Array, ...], others: Array) -> Array:
    return jnp.vstack([einsum("pn,qn->pq", block, others) for block in blocks])


def _same_group(groups: np.ndarray, like: Array) -> Array:
    return jnp.asarray(groups[:, None] == groups, like.dtype)
