"""A weighted sum of kernel functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kdepjax._inputs.blank_rows import without_blanks
from kdepjax._inputs.options import as_number
from kdepjax._inputs.reading import read_paired, read_points
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.types import Data, Names
from kdepjax._inputs.variable import read_variable
from kdepjax._numerics.arithmetic import cast_floats, einsum, nan_unless, safe_sqrt
from kdepjax._numerics.batching import BATCH_ELEMENTS, map_axis
from kdepjax._numerics.host import is_concrete, library_of, to_host
from kdepjax._numerics.pairs import Tile
from kdepjax._numerics.pytree import Pytree, layout_of
from kdepjax._runtime import core
from kdepjax.kernels._base import Kernel, fit_kernel
from kdepjax.kernels._defaults import resolve_kernel

_IN_CACHE = 2**18  # kernel values. Blocks of this size stay in the processor's cache, and run three times as fast
_FEWEST_POINTS = 32  # in a block, for which it pays to read the sample


class RKHSFunction(Pytree):
    """f = Σ_i weights_i · k(·, x_i), for `points` x of shape (n, ...) and `weights` of shape (n,).

    `mean_embedding` and `mmd_witness` return such functions.

    `f(points)` has shape (len(points),). `f + g`, `f - g`, `c * f`, `f.inner(g)` and `f.norm()` need one `f.kernel`.

    Example:
        >>> import kdepjax as kd
        >>> f = kd.mean_embedding([1.0, 3.0], kernel=kd.kernels.Linear())
        >>> print((2 * f)([1.0, 10.0]), f.norm())
        [ 4. 40.] 2.0
    """

    __array_ufunc__ = None  # makes NumPy leave `number * f` to __rmul__
    _projected_from: str | None = None  # "mean" or "witness", if `rank=` replaced the rows by landmarks

    def __init__(self, kernel: Kernel, points: Data, weights: ArrayLike, column_names: Names = None) -> None:
        sample = points
        if not isinstance(points, Sample):
            data = {"points": without_blanks(read_variable("points", points)), "weights": weights}
            (sample, numbers), (column_names, _) = read_paired(data, minimum=1)
            if numbers.width != 1 or numbers.label_columns:
                raise ValueError(
                    f"weights must be one number for each point; got labels, or the shape {np.shape(weights)}"
                )
            kernel = _fitted(resolve_kernel("kernel", kernel, [sample], column_names), sample)
            weights = jax.device_put(numbers.parts[0][:, 0])
        self.kernel = kernel
        self.weights: Any = weights
        self._sample = sample
        self._column_names = column_names

    def __call__(self, points: Data) -> Array:
        return evaluate(self.kernel, self._sample, self.weights, self._read("points", points))

    def __add__(self, other: "RKHSFunction") -> "RKHSFunction":
        if not isinstance(other, RKHSFunction):
            return NotImplemented
        return self._extended(check_same_kernel(self.kernel, other.kernel), self._rows_of(other), other.weights)

    def __sub__(self, other: "RKHSFunction") -> "RKHSFunction":
        return self + -other

    def __neg__(self) -> "RKHSFunction":
        return self * -1

    def __mul__(self, factor: ArrayLike) -> "RKHSFunction":
        if isinstance(factor, RKHSFunction) or np.ndim(factor):
            raise TypeError("an RKHS function can only be multiplied by one number")
        return self._replace(weights=scaled(self.weights, as_number(factor)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "RKHSFunction":
        return self * (1 / divisor)

    def inner(self, other: "RKHSFunction") -> Array:
        """⟨f, g⟩ = Σ_ij f.weights_i · g.weights_j · k(x_i, y_j)."""
        return self._inner(check_same_kernel(self.kernel, other.kernel), self._rows_of(other), other.weights)

    def norm(self) -> Array:
        """√⟨f, f⟩."""
        return _root(self.inner(self))

    def __repr__(self) -> str:
        return f"RKHSFunction(kernel={self.kernel!r}, {np.shape(self.weights)[-1]} terms)"

    @core
    def _extended(self, shares_space: Any, rows: Sample, weights: Array) -> "RKHSFunction":
        weights = nan_unless(shares_space, jnp.concatenate([self.weights, weights]))
        return self._replace(_sample=stack_samples([self._sample, rows]), weights=weights)

    @core
    def _inner(self, shares_space: Any, rows: Sample, weights: Array) -> Array:
        values = evaluate(self.kernel, self._sample, self.weights, rows)
        return nan_unless(shares_space, einsum("i,i->", values, weights.astype(values.dtype)))

    def _read(self, name: str, points: Data, columns: bool = False) -> Sample:
        """`columns` says that the weights have a column for each of several functions."""
        if np.ndim(self.weights) > 1 + columns:
            raise ValueError("this is a batch of functions from vmap: use it under jax.vmap too")
        sample = read_points(name, points, self._sample, self._column_names)
        self.kernel._checked([sample], self._column_names)
        return sample

    def _rows_of(self, other: "RKHSFunction") -> Sample:
        mine, theirs = self._column_names, other._column_names
        if mine and theirs and mine != theirs and set(mine) == set(theirs):
            return self._read(
                "the other function's data", to_host(other._sample).columns([theirs.index(n) for n in mine])
            )
        return self._read("the other function's data", other._sample)


def check_same_kernel(first: Kernel, second: Kernel) -> Any:
    """Raises if the kernels are known to differ. If that depends on traced values, returns the condition."""
    same: Any = layout_of(first) == layout_of(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True) if same else ():
        a, b = to_host([jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in (a, b)])
        same = same & library_of(a, b).allclose(a, b, rtol=1e-6, atol=1e-6, equal_nan=True)
    if is_concrete(same) and not same:
        raise ValueError(
            f"cannot mix different kernels, {first!r} and {second!r}. "
            "Fit one kernel first, as in kernel.fit(pooled_rows), and use it for both."
        )
    return same


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


@core
def scaled(values: Array, factor: ArrayLike) -> Array:
    return values * jnp.asarray(factor, values.dtype)


_root = core(safe_sqrt)
_fitted = core(fit_kernel)


def kernel_rows(kernel: Kernel, sample: Sample, points: Sample) -> Callable[[Array], Array]:
    """The function from some places j to the matrix k(points_j, sample_i)."""
    both, n = stack_samples([sample, points]), len(sample)
    entries = cast_floats(kernel, both.dtype)._entries(both, for_centring=False)
    finite = jnp.all(jnp.isfinite(points.parts[0]), axis=1)
    return lambda places: nan_unless(finite[places, None], entries(Tile(n + places, slice(n))))


@core
def evaluate(kernel: Kernel, sample: Sample, weights: Array, points: Sample) -> Array:
    rows = kernel_rows(kernel, sample, points)
    at_places = jax.checkpoint(lambda places: einsum("ji,i...->j...", rows(places), weights))
    block = max(_IN_CACHE // len(sample), min(_FEWEST_POINTS, BATCH_ELEMENTS // len(sample)), 1)
    return map_axis(at_places, [jnp.arange(len(points))], axis=0, item_size=max(BATCH_ELEMENTS // block, 1))
