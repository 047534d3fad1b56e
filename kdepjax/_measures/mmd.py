"""The maximum mean discrepancy (MMD): the distance between two distributions' kernel means.

MMD² = E k(x, x′) + E k(y, y′) − 2 E k(x, y). The "biased" estimator is the V-statistic of Gretton et al. (2012), the
"unbiased" one their U-statistic, and the "linear" one their mean over disjoint pairs. `mmd2` reads the arguments, and
takes one of three paths:

- `contrast_of` gives the V- and U-statistics, and serves the energy distance too. `_gram/mmd_sums.py` does its sums.
- `_linear_mmd2` gives the linear estimator. The linear-time test and `selection/` share its `linear_terms`.
- `_against_normal` takes a `Normal` for a sample. The two terms that involve it then have closed forms.

With weights, let wᵢ be row i's share of its sample's weight. The V-statistic is Σ ±wᵢwⱼKᵢⱼ over the pooled rows, with
the minus for pairs across the samples. The U-statistic leaves out i = j, and divides the other terms within a sample by
its 1 − Σ wᵢ². Under `Distance` it is that of minus half the distances, as in the energy distance's own formula.

A core cannot raise an error, so it gives NaN for bad data. `sampling.marked` does that for invalid weights. A Gram
matrix's `scale` is NaN for data that is not finite, 0 for constant data, and otherwise 1. `spread(core, devices, ...)`
calls a core on the devices.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kdepjax._gram.arguments import devices_for, read_two_samples, warn_if_slow, with_rank
from kdepjax._gram.centred import Estimator
from kdepjax._gram.hsic_sums import unless_constant
from kdepjax._gram.masks import drop_masked, pooled_mask, rows_that_count
from kdepjax._gram.matrix import Gram
from kdepjax._gram.mmd_sums import Contrast
from kdepjax._inputs.gathering import gathered, gathered_samples, shared_key
from kdepjax._inputs.options import as_key, check_choice
from kdepjax._inputs.reading import Reading, read_paired
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.sampling import Keywords, Sampling
from kdepjax._inputs.types import Data, Key, NanPolicy
from kdepjax._measures.embeddings import kernel_for_normal, normal_embedding, refuse_for_normal
from kdepjax._numerics import totals
from kdepjax._numerics.arithmetic import nan_unless, safe_divide, share_of_pairs
from kdepjax._numerics.devices import AxisName, Devices, choose_devices, spread
from kdepjax._numerics.host import is_concrete
from kdepjax._numerics.orders import ROW_STREAMS, nth_key, random_order, unmasked_first
from kdepjax._numerics.pairs import Entries, InnerProducts, Matched
from kdepjax._runtime import core
from kdepjax.kernels import Kernel, Linear, Polynomial
from kdepjax.kernels._base import fit_kernel
from kdepjax.kernels._features import Approximated, contains, runs_users_code, runs_users_code_on_pairs
from kdepjax.kernels._radial import with_changed_rules
from kdepjax.operators._normal import Normal, NormalTerm

MMDEstimator = Literal["biased", "unbiased", "linear"]


# Without a key, the linear estimator checks that the rows are in random order. These are limits, in standard errors, on
# how far the kernel between neighbours may differ from that between distant rows. Above the first it raises an error,
# which chance does in one call of 10,000 at most. Under a trace it can only give NaN, which would end a long
# optimisation, so that takes the second.
_ORDERED, _SURELY_ORDERED = 4, 6


def mmd2(
    x: Data,
    y: Data,
    *,
    kernel: Kernel | None = None,
    estimator: MMDEstimator = "biased",
    key: Key | None = None,
    mask_x: Any = None,
    mask_y: Any = None,
    weights: Data = None,
    rank: int | None = None,
    mesh: Mesh | None = None,
    axis_name: AxisName = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """MMD² = mean K_xx + mean K_yy − 2 mean K_xy: the squared distance between two samples' kernel means.

    Args:
        x, y: two samples, of shapes (m, ...) and (n, ...). Either may be a `Normal`, under Gaussian kernels and their
            sums. A median bandwidth then comes from the Normal alone.
        kernel: by default Gaussian with the pooled rows' median bandwidth, and Delta for labels. Under `grad` a
            bandwidth that is set by a rule is held fixed, since a loss could otherwise fall by widening its kernel.
        estimator: "biased"; "unbiased", which leaves out the diagonals of K_xx and K_yy and may be negative; or
            "linear", the mean of k(x₁, x₂) + k(y₁, y₂) − k(x₁, y₂) − k(x₂, y₁) over consecutive pairs of rows,
            which takes O(n) time and uses min(m, n) rows of each sample.
        key: shuffles the rows before the linear estimator pairs them. Without one, rows that resemble their
            neighbours, as sorted ones do, are an error, or give NaN under a trace.
        mask_x, mask_y: booleans of shapes (m,) and (n,), true for the rows to use. They may be traced.
        weights: a pair with one for each row of x and of y, as in `hsic`. Either may be None. Under a `Linear` kernel,
            the weighted "unbiased" estimate grows noisier with the rows' distance from 0, so centre them first.
        rank, mesh, axis_name: as in `hsic`. `rank` needs the key. With `axis_name`, a sample that every device holds
            whole counts once.
        nan_policy: for missing or infinite values: "raise", "omit" their rows, or read them as values, "indicator".

    Notes:
        To differentiate through a median bandwidth, pass `kernel.fit(jnp.concatenate([x, y]))`. The terms of a sum of
        kernels share one computation of the distances. In float32, a value below about 10⁻⁸ of the kernel's size cannot
        be told from 0, though its gradient can. With `rank`, a tiny sample that lies far from a huge one may be missed.

    References:
        Gretton, Borgwardt, Rasch, Schölkopf and Smola (2012). A kernel two-sample test. JMLR 13.

    Example:
        >>> import kdepjax as kd
        >>> print(f"{kd.mmd2([0.0, 2.0], [3.0, 4.0, 5.0], kernel=kd.kernels.Linear()):.2f}")
        9.00
    """
    check_choice("estimator", estimator, ("biased", "unbiased", "linear"))
    if isinstance(x, Normal) or isinstance(y, Normal):
        refuse_for_normal(**{"rank=": rank, "estimator='linear'": estimator == "linear" or None})
        return _against_normal([x, y], kernel, estimator, [mask_x, mask_y], weights, mesh, axis_name, nan_policy)
    x, y, masks, weights = gathered_samples(axis_name, x, y, (mask_x, mask_y), weights)
    kernel, data = read_two_samples(x, y, kernel, nan_policy, masks, weights)
    key = shared_key(axis_name, key)
    if estimator == "linear":
        refuse_options_of_linear(rank=rank, mesh=mesh, weights=weights)
        value, likeness = spread(
            _linear_mmd2, choose_devices(None, axis_name), kernel, data.samples, data.masks, as_key(key)
        )
        if is_concrete(likeness) and float(likeness) > _ORDERED:
            raise ValueError(
                "the linear estimator pairs neighbouring rows, and these are not in random order: "
                "pass a key to shuffle them"
            )
        return value
    (kernel,) = with_rank([kernel], rank, key)
    return contrast_of(kernel, data, devices_for(data, kernel, mesh, axis_name), estimator)


def _against_normal(
    pair: list[Data],
    kernel: Kernel | None,
    estimator: str,
    masks: list[Any],
    weights: Data,
    mesh: Mesh | None,
    axis_name: AxisName,
    nan_policy: NanPolicy,
) -> Array:
    """`mmd2` where at least one of the `pair`, x and y, is a `Normal`. `masks` holds theirs in the same order."""
    at = int(isinstance(pair[1], Normal))  # the Normal's place, which is 1 if both are. `rows` is then the other one
    normal, rows, mask = pair[at], pair[1 - at], masks[1 - at]
    if isinstance(weights, tuple | list) and len(weights) == 2:
        refuse_for_normal(weights=weights[at])
        weights = weights[1 - at]
    refuse_for_normal(**{f"mask_{'xy'[at]}": masks[at]})
    if isinstance(rows, Normal):
        refuse_for_normal(weights=weights, mask_x=mask)
        # MMD² is the squared norm of the difference of the two kernel means. `_width` is a Normal's number of columns,
        # or None if its parameters are single numbers.
        second = normal_embedding(normal, kernel, width := normal._width or rows._width or 1)
        difference = normal_embedding(rows, second.kernel, width) - second
        return difference.inner(difference)

    rows, mask, weights = gathered(axis_name, rows, mask, weights)
    name, keywords = "yx"[at], Keywords(weights=weights)
    data = read_paired({name: rows}, minimum=2, nan_policy=nan_policy, mask=mask, keywords=keywords)
    (sample,), (names,) = data
    if sample.label_columns:
        raise TypeError(f"{data.variables[0].place(sample.label_columns[0])} holds labels, and a Normal is of numbers")
    if estimator == "unbiased" and weights is not None:
        _check_enough_rows(data, name)
    if isinstance(rows, Mapping) and list(rows) != sorted(rows, key=str) and normal._width and not normal._names:
        raise ValueError(
            f"a dict's columns are read in the order of their names, {names}, and the Normal has no names to match: "
            "give it dicts too, as in Normal({name: mean, ...})"
        )
    kernel, term = kernel_for_normal(kernel, sample, names), normal._as_term(sample.width, sample.dtype, names)
    warn_if_slow(kernel, [sample])
    arguments = kernel, sample, data.sampling, data.masks[0], term
    return spread(_mmd2_to_normal, devices_for(data, kernel, mesh, axis_name), *arguments, estimator=estimator)


@core(static="estimator")
def _mmd2_to_normal(
    kernel: Kernel, sample: Sample, sampling: Sampling, mask: Array | None, normal: NormalTerm, estimator: Estimator
) -> Array:
    """E k(x, x′) − 2 E k(x, Y) + E k(Y, Y′) for a normal Y. Only the first term needs a sum over pairs of rows.

    `normal.at` gives E k(xᵢ, Y) for each row, and `normal.inner` gives E k(Y, Y′).
    """
    kernel, n = normal.fitted(kernel), len(sample)
    _, to_sum = rows_that_count([sample], mask, sampling.weights)
    rows, shares, is_enough = _shares(sample, to_sum, sampling.weights)
    of_normal = normal.inner(kernel, normal)
    # The three means nearly cancel, so each is summed less the third, which keeps the digits of float32.
    offset = jax.lax.stop_gradient(of_normal)
    entries = Entries.pointwise(jnp.subtract, kernel._entries(rows, for_centring=False), offset)
    # `totals.total` sums over i ≠ j. `InnerProducts` gives wᵢwⱼ, `Matched()` the diagonal, and `share_of_pairs`
    # 1 − Σ wᵢ².
    if to_sum is None:
        of_pairs = totals.total(entries, n) / n / n
    else:
        of_pairs = totals.total(Entries.pointwise(jnp.multiply, InnerProducts(shares[:, None]), entries), n)
    if estimator == "biased":
        within = of_pairs + jnp.sum(shares**2 * entries(Matched()))
    else:
        within = of_pairs / share_of_pairs(shares)
    value = within - 2 * jnp.sum(shares * (normal.at(kernel, rows) - offset)) + (of_normal - offset)
    return sampling.marked(nan_unless(is_enough & rows.is_finite(), value))


def contrast_of(kernel: Kernel, data: Reading, devices: Devices, estimator: Estimator, factor: float = 1.0) -> Array:
    """The biased or unbiased MMD² of two samples that have been read, times a factor."""
    if estimator == "unbiased" and data.sampling.weights is not None:
        _check_enough_rows(data, "xy")
    warn_if_slow(kernel, data.samples, pooled=True)
    arguments = kernel, data.samples, data.sampling, data.masks
    return spread(_compiled_mmd2, devices, *arguments, estimator=estimator, factor=factor)


def _check_enough_rows(data: Reading, names: str) -> None:
    """Refuses a sample with fewer than 2 rows of positive weight, unless traced. `names` has a letter for each."""
    if not all(map(is_concrete, (data.sampling.weights, *data.masks))):
        return
    each = zip(names, np.split(data.sampling.weights, data.sizes[:-1]), data.masks, strict=True)
    for name, weights, mask in each:
        if (count := np.sum(weights > 0, where=True if mask is None else mask)) < 2:
            raise ValueError(
                f"the unbiased estimator needs at least 2 rows of {name} with a positive weight, got {count}"
            )


def refuse_options_of_linear(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}= needs the 'biased' or 'unbiased' estimator, not 'linear'")


def _pool(samples: list[Sample], masks: Sequence[Any]) -> tuple[Sample, Array | None]:
    """The pooled rows, and their count if any are masked."""
    (pooled,), count = drop_masked([stack_samples(samples)], pooled_mask(samples, masks))
    return pooled, count


@core(static="estimator factor")
def _compiled_mmd2(
    kernel: Kernel,
    samples: list[Sample],
    sampling: Sampling,
    masks: list[Any],
    estimator: Estimator,
    factor: float = 1.0,
) -> Array:
    """The core of `contrast_of`. It fits the kernel to the pooled rows, and sums over their Gram matrix."""
    m, all_weights = len(samples[0]), sampling.weights
    weights = [None, None] if all_weights is None else [all_weights[:m], all_weights[m:]]
    # These masks mark the rows that set the bandwidth, and those that are summed. Both leave out rows of weight 0,
    # except that the sum keeps them if the weights are being differentiated.
    to_fit, to_sum = zip(*map(rows_that_count, ([sample] for sample in samples), masks, weights), strict=True)
    pooled, count = _pool(samples, to_fit)
    kernel = _with_held_bandwidths(kernel, pooled, count)
    used, shares, are_enough = zip(*map(_shares, samples, to_sum, weights), strict=True)
    contrast = Contrast(shares, estimator, are_equal=all_weights is None)
    # Terms f(i) + f(j) cancel in all but the weighted U-statistic. There too a distance kernel omits those of its
    # arbitrary origin, but a dot product may not, since it would take its centre from a few of the rows.
    for_centring = contrast.centres or not contains(kernel, Linear | Polynomial)
    gram = Gram.of(kernel, stack_samples(used), for_centring=for_centring)
    # These list all that each sample's own entries depend on, so that a gradient can skip a sample that is held fixed.
    # A user's network may close over traced values that no list would show, so it gets empty ones and none is skipped.
    of_x, of_y = (() if runs_users_code(kernel) else (kernel, *rows) for rows in zip(used, shares, strict=True))
    # With None, JAX differentiates the sum itself, in place of the rule that finds the gradient in the same pass.
    value = contrast.mmd2(gram, None if runs_users_code_on_pairs(kernel) else (of_x, of_y))
    return sampling.marked(unless_constant(nan_unless(are_enough[0] & are_enough[1], gram.scale), factor * value))


def _with_held_bandwidths(kernel: Kernel, pooled: Sample, count: Array | None) -> Kernel:
    """The kernel fitted to the pooled rows, with no gradient through a bandwidth that a rule has set."""
    if isinstance(kernel, Approximated):  # under rank=, its features are fitted after the inner kernel's bandwidth
        return fit_kernel(kernel._replace(kernel=_with_held_bandwidths(kernel.kernel, pooled, count)), pooled, count)
    return with_changed_rules(kernel, fit_kernel(kernel, pooled, count), jax.lax.stop_gradient)


def _shares(sample: Sample, mask: Any, weights: Array | None) -> tuple[Sample, Array, Any]:
    """The rows with those that the mask keeps first, each one's share of the weight, and whether they are enough.

    The mask also leaves out rows of weight 0, unless the weights are being differentiated. It is None only if there are
    no weights either.
    """
    if mask is None:
        return sample, equal_shares(sample), True
    (sample, weights), count = drop_masked([sample, weights], mask)
    assert count is not None
    shares = jnp.where(jnp.arange(len(sample)) < count, 1 if weights is None else weights, 0).astype(sample.dtype)
    return sample, shares / shares.sum(), count >= (2 if weights is None else 1)


def equal_shares(sample: Sample) -> Array:
    return jnp.full(len(sample), 1 / len(sample), sample.dtype)


def linear_terms(gram: Gram, x_rows: Array, y_rows: Array) -> Array:
    """The linear estimator's terms, k(x₁, x₂) + k(y₁, y₂) − k(x₁, y₂) − k(x₂, y₁).

    `x_rows` and `y_rows` are row numbers in the pooled Gram matrix. Each term takes the next two of each.
    """
    end = min(len(x_rows), len(y_rows)) // 2 * 2
    x1, x2, y1, y2 = x_rows[:end:2], x_rows[1:end:2], y_rows[:end:2], y_rows[1:end:2]
    k = gram.entries()
    return gram.scale * ((k(Matched(x1, x2)) + k(Matched(y1, y2))) - (k(Matched(x1, y2)) + k(Matched(x2, y1))))


def check_linear_rows(samples: list[Sample]) -> None:
    if (fewest := min(map(len, samples))) < 4:
        raise ValueError(f"the variance of linear-time MMD needs at least 4 rows in each sample, got {fewest}")


def shuffled_rows(samples: list[Sample], key: Array | None) -> list[Array]:
    """Each sample's row numbers in a random order of its own, or in their given order if there is no key."""
    if key is None:
        return [jnp.arange(len(sample)) for sample in samples]
    # Resamples take the key's streams from 0 up, so these take negative ones, from `ROW_STREAMS` down.
    return [random_order(nth_key(key, ROW_STREAMS - index), len(sample)) for index, sample in enumerate(samples)]


@core
def _linear_mmd2(kernel: Kernel, samples: list[Sample], masks: list[Any], key: Array | None) -> tuple[Array, Array]:
    """The linear estimate, and the larger of the samples' z-scores against a random order, which is 0 with a key."""
    pooled, count = _pool(samples, masks)
    gram = Gram.of(_with_held_bandwidths(kernel, pooled, count), pooled, count)
    x_rows, y_rows = shuffled_rows(samples, key)
    # The used rows now stand first in the pool: m from x, then those from y.
    m = len(samples[0]) if masks[0] is None else jnp.sum(masks[0], dtype=jnp.int32)
    n = len(samples[1]) if count is None else count - m
    if count is not None:
        x_rows, y_rows = x_rows[unmasked_first(x_rows < m)], y_rows[unmasked_first(y_rows < n)]
    terms = linear_terms(gram, x_rows, m + y_rows)
    pairs, n_pairs = jnp.arange(len(terms)), jnp.maximum(jnp.minimum(m, n) // 2, 1)
    value = jnp.mean(terms, where=None if count is None else pairs < jnp.minimum(m, n) // 2)
    if key is not None:
        return value, jnp.zeros_like(value)

    def likeness(start: Any) -> Array:
        """|z| for the kernel between neighbours less that between distant rows, in the sample from row `start` on."""
        # The distant partner lies 3/8 of the sample ahead. A simpler fraction could match a cycle in the rows.
        k, others = gram.entries(), (pairs + 3 * n_pairs // 8) % n_pairs
        near, far = (k(Matched(start + 2 * pairs, start + 2 * partners + 1)) for partners in (pairs, others))
        excess = jax.lax.stop_gradient(jnp.where(pairs < n_pairs, near - far, 0))
        return jnp.abs(safe_divide(excess.sum(), jnp.sqrt(jnp.sum(excess**2))))

    most = jnp.maximum(likeness(0), likeness(m))
    return nan_unless(~(most > _SURELY_ORDERED), value), most
