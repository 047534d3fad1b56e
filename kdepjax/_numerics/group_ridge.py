"""Ridge regression with one penalty per group of features, tuned on the marginal likelihood."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide

_LEAST_NOISE = 1e-4  # of a target's variance
_LARGEST_SIGNAL = 2e4  # over the noise, per feature: keeps the factorisation sound in float32


class Fit(NamedTuple):
    values: Array  # (n, k)
    leverage: Array  # (n,)
    degrees_of_freedom: Array  # the leverages' sum, at no cost per row


class GroupRidge(NamedTuple):
    """A regression by its sums of products. After those, tuning costs nothing per row."""

    features: Array  # (p, n)
    products: Array  # (p, p)
    groups: np.ndarray  # (p,)
    variances: Array  # each feature's prior variance, over the noise's

    @classmethod
    def of(cls, features: Array, groups: np.ndarray) -> "GroupRidge":
        empty = cls(features[:0], jnp.zeros((0, 0), features.dtype), groups[:0], jnp.zeros(0, features.dtype))
        return empty.extended(features, groups)

    def extended(self, features: Array, groups: np.ndarray) -> "GroupRidge":
        """With more groups, each of which starts out explaining a third of the noise's variance."""
        cross, own = einsum("pn,qn->pq", self.features, features), einsum("pn,qn->pq", features, features)
        group_norms = einsum("pq,q->p", _same_group(groups, features), jnp.diag(own))
        return GroupRidge(
            jnp.vstack([self.features, features]),
            jnp.block([[self.products, cross], [cross.T, own]]),
            np.append(self.groups, groups + self.groups.max(initial=-1) + 1),
            jnp.append(self.variances, features.shape[1] / 3 / positive_or_one(group_norms)),
        )

    def tuned(self, targets: Array, importance: Array, n_free: Array, steps: int) -> "GroupRidge":
        """After some of MacKay's fixed-point steps. The targets, (n, k), share the penalties by their `importance`."""
        projections, totals = einsum("pn,nk->pk", self.features, targets), jnp.sum(targets**2, axis=0)
        same_group = _same_group(self.groups, targets)
        largest = _LARGEST_SIGNAL / positive_or_one(jnp.max(same_group * jnp.diag(self.products), axis=1))
        importance = safe_divide(importance * (totals > 0), jnp.sum(importance * (totals > 0)))

        def step(_: Array, variances: Array) -> Array:
            whitener, scales = self._whitener(variances), jnp.sqrt(variances)[:, None]
            whitened = einsum("qp,pk->qk", whitener, scales * projections)
            coefficients = einsum("qp,qk->pk", whitener, whitened)
            used = jnp.maximum(1 - jnp.sum(whitener**2, axis=0), 0)  # each feature's degrees of freedom
            noise = jnp.maximum(totals - jnp.sum(whitened**2, axis=0), _LEAST_NOISE * totals) / n_free
            signal = jnp.sum(importance * safe_divide(coefficients**2, noise), axis=1)
            ratio = einsum("pq,q->p", same_group, signal) / (einsum("pq,q->p", same_group, used) + 1e-3)
            # The floor lets a group that has been switched off come back.
            return jnp.clip(variances * ratio, 1e-6 * largest, largest)

        return self._replace(variances=jax.lax.fori_loop(0, steps, step, self.variances))

    def fit(self, targets: Array, boldness: float = 1.0) -> Fit:
        """With the penalties divided by `boldness`. What a caller does not use, XLA does not compute."""
        variances = boldness * self.variances
        whitener = self._whitener(variances)
        scaled = whitener * jnp.sqrt(variances)
        whitened = einsum("qp,pk->qk", scaled, einsum("pn,nk->pk", self.features, targets))
        values = einsum("kp,pn->nk", einsum("qk,qp->kp", whitened, scaled), self.features)
        leverage = jnp.sum(einsum("qp,pn->qn", scaled, self.features) ** 2, axis=0)
        return Fit(values, leverage, len(variances) - jnp.sum(whitener**2))

    def _whitener(self, variances: Array) -> Array:
        """L⁻¹, for LLᵀ = I + SΦᵀΦS with S the prior deviations."""
        scales, identity = jnp.sqrt(variances), jnp.eye(len(variances), dtype=variances.dtype)
        factor = jnp.linalg.cholesky(identity + self.products * jnp.outer(scales, scales), symmetrize_input=False)
        return solve_triangular(factor, identity, lower=True)


def _same_group(groups: np.ndarray, like: Array) -> Array:
    return jnp.asarray(groups[:, None] == groups, like.dtype)
