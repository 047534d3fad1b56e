"""The MMD between a joint distribution and the product of its marginals, in two cases that HSIC does not cover.

`dhsic` takes any number of variables under a product of kernels, and follows Pfister et al. (2018). Its sums are in
`_gram/products.py`.

`joint_mmd2` takes two variables under a kernel that need not be a product. The kernel mean of the product of the
marginals is then the mean over all shuffles of y. With m for the kernel mean of the pairs, and m′ and m″ for those of
two independent shuffles, ⟨m − m′, m − m″⟩ has the wanted squared distance as its expectation. This estimator is our
own.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.arguments import is_list, kernels_for, warn_if_slow, with_rank
from kdepjax._gram.matrix import STORED_ROWS, LowRank
from kdepjax._gram.products import Factor, constant_part, varying_parts
from kdepjax._gram.regularised import refuse_if_flat
from kdepjax._inputs.options import as_count, as_key
from kdepjax._inputs.reading import Reading, numbered, read_paired
from kdepjax._inputs.sample import Sample, join_columns, stack_samples
from kdepjax._inputs.types import Data, Key, NanPolicy
from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import einsum, nan_unless
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, random_order
from kdepjax._numerics.pairs import Tile
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._base import fit_kernel
from kdepjax.kernels._defaults import resolve_kernel
from kdepjax.kernels._features import FeatureKernel

Kernels = Kernel | Sequence[Kernel | None] | None


def dhsic(
    *variables: Data,
    kernels: Kernels = None,
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """dHSIC = mean Π Kᵐ + Π mean Kᵐ − 2·mean_i Π mean_j Kᵐ_ij, over the variables m (Pfister et al. 2018).

    In the limit it is 0 exactly if the variables are mutually independent. For two, it is HSIC.

    Args:
        variables: two or more, each of shape (n,) or (n, ...).
        kernels: one for all variables, or one for each. The defaults are those of `hsic`.
        rank, key: as in `hsic`. The time per row grows as rank^d.

    References:
        Pfister, Bühlmann, Schölkopf and Peters (2018). Kernel-based tests for joint independence. Journal of the Royal
            Statistical Society B 80.

    Example:
        >>> import kdepjax as kd
        >>> a, b = [0, 0, 1, 1], [0, 1, 0, 1]
        >>> print(f"{kd.dhsic(a, b, [0, 1, 1, 0], kernels=kd.kernels.Delta()):.3f}")
        0.125
    """
    checked, reading = read_variables_with_kernels(variables, kernels, nan_policy)
    if kernels is not None:
        refuse_flat_factors(checked, reading)
    warn_if_slow(checked := with_rank(checked, rank, key, centred=False), reading.samples)
    return _dhsic(checked, reading.samples)


def joint_mmd2(
    x: Data,
    y: Data,
    *,
    kernel: Kernel | None,
    key: Key,
    n_shuffles: int = 8,
    rank: int | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """MMD² between the pairs (x_i, y_i) and all pairs (x_i, y_j), under any kernel on x's columns followed by y's.

    That would take n⁴ time. This is the mean of ⟨m − m′, m − m″⟩, for the kernel means m of the pairs and m′ and m″ of
    two shuffles. Over keys it averages to the exact value, which under a product kernel is the biased HSIC.

    Args:
        x, y: paired observations, of shape (n,) or (n, ...).
        kernel: an unset bandwidth is fitted to the pairs. None is the product of `hsic`'s defaults.
        n_shuffles: at least 2. The shuffles' noise, which can make the value negative, falls with the root of this.
        rank: as in `hsic`.

    References:
        Gretton, Borgwardt, Rasch, Schölkopf and Smola (2012). A kernel two-sample test. JMLR 13.
        Gretton, Bousquet, Smola and Schölkopf (2005). Measuring statistical dependence with Hilbert-Schmidt norms.
            Algorithmic Learning Theory.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x, k = np.linspace(-1, 1, 200), kd.kernels.Gaussian(0.5)
        >>> value = kd.joint_mmd2(x, x, kernel=k.on(0) * k.on(1), key=0)
        >>> print(f"{value:.2f} {kd.hsic(x, x, kernel_x=k, kernel_y=k):.2f}")
        0.11 0.11
    """
    samples, names = read_paired({"x": x, "y": y}, minimum=2, nan_policy=nan_policy)
    joint_names = tuple(name for s, columns in zip(samples, names, strict=True) for name in columns or [None] * s.width)
    if kernel is None:
        of_x, of_y = (resolve_kernel("kernel", None, [sample], None) for sample in samples)
        kernel = of_x.on(slice(samples[0].width)) * of_y.on(slice(samples[0].width, None))
    kernel = resolve_kernel("kernel", kernel, [join_columns(*samples)], joint_names if any(names) else None)
    key, n_shuffles = as_key(key, "joint_mmd2"), as_count("n_shuffles", n_shuffles, 2)
    warn_if_slow(kernels := with_rank([kernel], rank, key), samples, sweeps=8 * n_shuffles)
    return _joint_mmd2(kernels[0], samples, key, n_shuffles)


def read_variables_with_kernels(
    variables: Sequence[Data], kernels: Any, nan_policy: NanPolicy
) -> tuple[list[Kernel], Reading]:
    """Any number of paired variables, with a checked kernel for each."""
    reading, count = read_paired(numbered(variables), minimum=2, nan_policy=nan_policy), len(variables)
    kernels = kernels if is_list(kernels) else [kernels] * count
    if len(kernels) != count:
        raise ValueError(f"kernels must hold one kernel for each of the {count} variables, got {len(kernels)}")
    return kernels_for(reading, ["kernels"] * count, kernels), reading


def refuse_flat_factors(kernels: list[Kernel], reading: Reading) -> None:
    """A `Factor` takes its kernel's own values less their mean, so rounding must not have swamped their differences."""
    for variable, kernel, sample in zip(reading.variables, kernels, reading.samples, strict=True):
        refuse_if_flat(variable.name, kernel, sample)


def to_dhsic(factors: Sequence[Factor], varying: Array) -> Array:
    """dHSIC in the kernels' own units, from what `varying_parts` gives."""
    return jnp.maximum(varying + constant_part(factors), 0) * math.prod(factor.size for factor in factors)


@core
def _dhsic(kernels: list[Kernel], samples: list[Sample]) -> Array:
    factors = [Factor(fit_kernel(kernel, sample), sample) for kernel, sample in zip(kernels, samples, strict=True)]
    return to_dhsic(factors, varying_parts(factors))


@core(static="n_shuffles")
def _joint_mmd2(kernel: Kernel, samples: list[Sample], key: Array, n_shuffles: int) -> Array:
    """The mean of ⟨m − m′, m − m″⟩ over a ring of shuffles: from features on many rows, and else from all pairs."""
    (x, y), n = samples, len(samples[0])
    pairs = join_columns(x, y)
    kernel = fit_kernel(kernel, pairs)
    signs = jnp.repeat(jnp.array([1, -1], x.dtype), n) / n

    @jax.checkpoint
    def with_next(index: Array) -> Array:
        """⟨m − m′, m − m″⟩ for this shuffle and the next. The last one is paired with the first."""
        first, second = (join_columns(x, y[random_order(nth_key(key, i % n_shuffles), n)]) for i in (index, index + 1))
        if isinstance(kernel, FeatureKernel) and n > STORED_ROWS:
            (mean,), (of_first,), (of_second,) = (
                LowRank.of_kernel(kernel, sample).means() for sample in (pairs, first, second)
            )
            return jnp.sum((mean - of_first) * (mean - of_second))
        # In this stack the first 2n rows give m′ − m under the signs, and the last 2n give m − m″.
        entries = kernel._entries(stack_samples([first, pairs, second]), for_centring=True)

        def witness(row: Array) -> Array:
            """m − m″ at one row of the stack."""
            return einsum("j,j->", entries(Tile(row[None], slice(n, None)))[0], signs)

        return -einsum("i,i->", batched_map(witness, jnp.arange(2 * n), item_size=8 * n), signs)

    value = loops.for_each(with_next, jnp.arange(n_shuffles)).mean()
    return nan_unless(pairs.is_finite(), jnp.where(x.is_constant() | y.is_constant(), 0, value))
