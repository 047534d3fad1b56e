"""The kernel Stein discrepancy: how far draws are from a density that is known only up to a factor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.centred import FEWEST_ROWS, Estimator
from kdepjax._inputs.options import check_choice
from kdepjax._inputs.sample import Sample, all_finite
from kdepjax._judging.draws import read_draws
from kdepjax._numerics.arithmetic import einsum, nan_unless, positive_or_one, safe_sqrt
from kdepjax._numerics.batching import batched_map, map_over
from kdepjax._runtime import core
from kdepjax.kernels import Delta, Distance, Kernel
from kdepjax.kernels._bandwidth import median_distance
from kdepjax.kernels._base import fit_kernel
from kdepjax.kernels._defaults import resolve_kernel
from kdepjax.kernels._radial import Radial, with_changed_rules

_BLOCK = 2**19  # pairs at once
_NEARLY_0 = 1e-7  # a squared distance at which a kernel with a root in it still has its derivatives


class Standardised(NamedTuple):
    """Columns of variance 1, with the scores in the same units. The units are held fixed under `grad`."""

    points: Array
    scores: Array
    median: Array  # of the distances

    @classmethod
    def of(cls, points: Sample, scores: Sample) -> "Standardised":
        centred = points.centred_numbers()
        fixed = jax.lax.stop_gradient(centred)
        size = positive_or_one(jnp.abs(fixed).max(axis=0))
        unit = size * positive_or_one(safe_sqrt(jnp.var(fixed / size, axis=0)))
        median = median_distance(Sample.of(fixed / unit), None)
        return cls(centred / unit, nan_unless(all_finite([points, scores]), scores.values * unit), median)

    def group_sums(self, widths: np.ndarray, size: int) -> Array:
        """Σ hᵢⱼ over i ≠ j between runs of `size` rows, for each bandwidth in medians: shape (widths, runs, runs).

        The kernel is √q, with q = 1/(1 + gD) for the squared distance D and g = 1/bandwidth².
        """
        (n, d), rates = self.points.shape, (widths.astype(self.median.dtype) * self.median) ** -2
        n_runs = -(-n // size)
        per_step = min(max(_BLOCK // (n * size), 1), n_runs)
        n_steps, places = -(-n_runs // per_step), jnp.arange(n_runs * size, dtype=jnp.int32)
        # Within a run the columns lie far apart, so that its sum adds whole vectors.
        places = places.reshape(n_runs, size).T.ravel()
        x, s = (values[jnp.minimum(places, n - 1)] for values in self[:2])
        norms, products = jnp.sum(x * x, axis=1), jnp.sum(s * x, axis=1)

        def of_step(step: Array) -> Array:
            rows = step * per_step * size + jnp.arange(per_step * size, dtype=jnp.int32)
            a, t = (values[jnp.minimum(rows, n - 1)] for values in self[:2])
            squared = jnp.maximum(jnp.sum(a * a, axis=1)[:, None] + norms - 2 * einsum("id,jd->ij", a, x), 0)
            cross = (jnp.sum(t * a, axis=1) + d)[:, None] + products
            cross -= einsum("id,jd->ij", jnp.hstack([t, a]), jnp.hstack([x, s]))
            agreement, is_used = (
                einsum("id,jd->ij", t, s),
                (rows[:, None] != places) & (rows < n)[:, None] & (places < n),
            )

            def summed(rate: Array) -> Array:
                root = jax.lax.rsqrt(1 + rate * squared)
                scaled = rate * root * root
                h = jnp.where(is_used, root * (agreement + scaled * (cross - 3 * scaled * squared)), 0)
                return einsum("k,rkc->rc", jnp.ones(size * size, h.dtype), h.reshape(per_step, size * size, n_runs))

            return jax.lax.map(summed, rates)

        return jnp.moveaxis(map_over(of_step, n_steps), 1, 0).reshape(len(widths), -1, n_runs)[:, :n_runs]


def stein_discrepancy(
    x: Any,
    *,
    log_density: Callable[[Any], Any] | None = None,
    scores: Any = None,
    kernel: Kernel | None = None,
    estimator: Estimator = "unbiased",
) -> Array:
    """The squared kernel Stein discrepancy: the mean of h(xᵢ, xⱼ), which is 0 if the draws follow the density.

    With the score s = ∇ log p, h(a, b) = s(a)·s(b) k + s(a)·∇_b k + s(b)·∇_a k + ∇_a·∇_b k. It is differentiable in the
    draws and in whatever `log_density` depends on, so it also fits a model whose normalising constant is unknown.

    Args:
        x: an array of shape (n, ...), or a pytree of such arrays, as samplers return.
        log_density: a JAX function of one draw, in the structure of x. It need not be normalised.
        scores: in place of that, its gradient at every draw, in the structure of x.
        kernel: a smooth one, on all columns side by side. By default it is 1/√(1 + r²) on standardised columns, with r
            in median distances. Scales that come from the draws are held fixed under `grad`.
        estimator: "unbiased" leaves out i = j, and may be negative; "biased" does not.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.random.default_rng(0).normal(size=500)
        >>> print([f"{abs(kd.stein_discrepancy(x, scores=mean - x)):.1f}" for mean in (0, 1)])
        ['0.0', '0.7']
    """
    check_choice("estimator", estimator, FEWEST_ROWS)
    points, gradients, names = read_draws(x, log_density, scores, 2)
    if kernel is None:
        return _by_default(points, gradients, estimator)
    kernel = resolve_kernel("kernel", kernel, [points], names)
    _refuse_rough(kernel)
    return _by_derivatives(kernel, points, gradients, estimator)


def _refuse_rough(kernel: Kernel) -> None:
    if isinstance(kernel, Distance | Delta) or (isinstance(kernel, Radial) and not kernel._is_smooth):
        raise ValueError(f"a Stein discrepancy needs a kernel with two derivatives, such as Gaussian; got {kernel!r}")
    for part in jax.tree.leaves(kernel._attributes(), lambda node: isinstance(node, Kernel)):
        if isinstance(part, Kernel):
            _refuse_rough(part)


@core(static="estimator")
def _by_default(points: Sample, scores: Sample, estimator: Estimator) -> Array:
    draws, n = Standardised.of(points, scores), len(points)
    total = draws.group_sums(np.ones(1), -(-n // 512)).sum()
    if estimator == "unbiased":
        return total / n / (n - 1)
    return (total + jnp.sum(draws.scores**2) + n * points.width / draws.median**2) / n / n


@core(static="estimator")
def _by_derivatives(kernel: Kernel, points: Sample, scores: Sample, estimator: Estimator) -> Array:
    kernel = with_changed_rules(kernel, fit_kernel(kernel, points), jax.lax.stop_gradient)
    is_radial, n = isinstance(kernel, Radial) and type(kernel)._entries is Radial._entries, len(points)
    x = points.centred_numbers() if is_radial else points.values

    def k(a: Array, b: Array) -> Array:
        if is_radial:
            return jnp.exp(kernel._log_profile(jnp.sum(((a - b) / kernel.bandwidth) ** 2) + _NEARLY_0))
        return kernel.evaluate(a, b)

    def h(a: Array, s: Array, b: Array, t: Array) -> Array:
        def on_first(b: Array) -> Array:
            value, slope = jax.value_and_grad(k)(a, b)
            return s * value + slope

        return jnp.sum(t * on_first(b)) + jnp.trace(jax.jacfwd(on_first)(b))

    def of_row(at: Array) -> Array:
        values = jax.vmap(h, (None, None, 0, 0))(x[at], scores.values[at], x, scores.values)
        return jnp.sum(jnp.where((jnp.arange(n) == at) & (estimator == "unbiased"), 0, values))

    total = batched_map(of_row, jnp.arange(n), item_size=n * points.width**2).sum()
    return nan_unless(all_finite([points, scores]), total / n / (n - (estimator == "unbiased")))
