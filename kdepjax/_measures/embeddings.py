"""Kernel means, and the witness functions that show where two distributions differ.

The kernel mean of a sample is μ = Σᵢ wᵢ k(·, xᵢ). The witness of MMD is μₓ − μᵧ, whose norm is the MMD (Gretton et al.
2012). That of HSIC is the same difference between the joint distribution and the product of its margins. With `rank=`,
a mean is projected on the kernel functions of some landmarks (Nyström's method). The kernel mean of a `Normal` has a
closed form, in `operators/_normal.py`, and `mmd.py` shares the functions here that prepare it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.arguments import read_two_samples, read_with_kernels, with_rank
from kdepjax._gram.matrix import LowRank
from kdepjax._gram.regularised import refuse_if_flat
from kdepjax._inputs.cautions import unchecked
from kdepjax._inputs.reading import read_paired
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.types import Data, Key, Names, NanPolicy
from kdepjax._inputs.variable import Role, read_variable
from kdepjax._numerics.arithmetic import einsum, nan_unless
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.host import is_concrete
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._base import fit_kernel
from kdepjax.kernels._defaults import resolve_kernel
from kdepjax.kernels._features import Approximated, Nystrom
from kdepjax.operators import RKHSFunction
from kdepjax.operators._function import kernel_rows
from kdepjax.operators._normal import Normal, NormalTerm


def mean_embedding(
    x: Data | Normal,
    *,
    kernel: Kernel | None,
    weights: Data = None,
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> RKHSFunction:
    """The kernel mean Σ_i weights_i · k(·, x_i).

    Args:
        x: shape (n,) or (n, ...). Or a `Normal`, whose mean or covariance says how many columns there are.
        kernel: an unset bandwidth is fitted to x. To compare embeddings, give them one fitted kernel.
        weights: shape (n,), used as they are. By default 1/n each.
        rank, key: project it on the kernel functions of this many rows, so that each later use costs that many terms.

    References:
        Smola, Gretton, Song and Schölkopf (2007). A Hilbert space embedding for distributions. Algorithmic Learning
        Theory.

    Example:
        >>> import kdepjax as kd
        >>> share = kd.mean_embedding(["a", "b", "a", "a"], kernel=kd.kernels.Delta())
        >>> print(share(["a", "b", "c", "a"]))
        [0.75 0.25 0.   0.75]
    """
    if isinstance(x, Normal):
        refuse_for_normal(weights=weights, rank=rank)
        return normal_embedding(x, kernel, width=x._width or 1)
    arguments = (
        {"x": x} if weights is None else {"x": x, "weights": read_variable("weights", weights).acting_as(Role.WEIGHTS)}
    )
    (sample, *given), names = read_paired(arguments, minimum=1, nan_policy=nan_policy)
    if given and (given[0].width != 1 or given[0].label_columns):
        raise ValueError(f"weights must be one number per row, of shape {(len(sample),)}")
    (kernel,) = with_rank([resolve_kernel("kernel", kernel, [sample], names[0])], rank, key, centred=False)
    return _embed(kernel, sample, given[0].parts[0][:, 0] if given else None)._replace(_column_names=names[0])


def normal_embedding(normal: Normal, kernel: Kernel | None, width: int) -> RKHSFunction:
    """The kernel mean of a normal distribution in `width` columns."""
    # Parameters that are arrays or traced set the dtype. Plain numbers have no say in it.
    dtypes = [np.result_type(own) for own in (normal.mean, normal.covariance) if np.ndim(own) or not is_concrete(own)]
    term = normal._as_term(width, jax.dtypes.canonicalize_dtype(np.result_type(*dtypes or [np.dtype(float)])))
    names = normal._names or None
    return _normal_embedding(kernel_for_normal(kernel, term.mean, names), term)._replace(_column_names=names)


def kernel_for_normal(kernel: Kernel | None, sample: Sample, names: Names) -> Kernel:
    """The checked kernel, with no warning about the data's scales, since the bandwidth comes from the Normal."""
    with unchecked():
        return resolve_kernel("kernel", kernel, [sample], names)


def refuse_for_normal(**options: object) -> None:
    """Raises an error if any of these options is not None."""
    for name in (name for name, value in options.items() if value is not None):
        raise ValueError(f"{name} has no meaning for a Normal, whose kernel mean is exact: leave it out")


@core
def _normal_embedding(kernel: Kernel, term: NormalTerm) -> RKHSFunction:
    """The function E k(·, Y) for a normal Y, which `term` describes.

    An `RKHSFunction` is Σᵢ wᵢ k(·, xᵢ) plus such terms. Here its one row is the normal's mean, with a weight of 0.
    """
    return RKHSFunction(term.fitted(kernel), term.mean, jnp.zeros(1, term.mean.dtype))._replace(_normals=(term,))


def mmd_witness(
    x: Data,
    y: Data,
    *,
    kernel: Kernel | None = None,
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> RKHSFunction:
    """f = mean_i k(·, x_i) − mean_j k(·, y_j): positive where x has more mass. Its squared norm is the biased MMD².

    The arguments are those of `mmd2`, with x and y of shapes (m, ...) and (n, ...).

    References:
        Gretton, Borgwardt, Rasch, Schölkopf and Smola (2012). A kernel two-sample test. JMLR 13.

    Example:
        >>> import kdepjax as kd
        >>> witness = kd.mmd_witness([0.0, 0.1, 0.2], [2.0, 2.1])
        >>> print(witness([0.0, 2.0]) > 0)
        [ True False]
    """
    checked, data = read_two_samples(x, y, kernel, nan_policy)
    if kernel is not None:  # the default one is fitted to the rows, and so is never flat
        refuse_if_flat("x and y", checked, stack_samples(data.samples))
    (kernel,) = with_rank([checked], rank, key, centred=False)
    return _mmd_witness(kernel, data.samples)._replace(_column_names=data.column_names[0])


class HSICWitness(Pytree):
    """What `hsic_witness` returns: call it on paired points. `kernel_x` and `kernel_y` are the fitted kernels."""

    def __init__(self, mean_x: RKHSFunction, mean_y: RKHSFunction) -> None:
        self._mean_x = mean_x
        self._mean_y = mean_y

    @property
    def kernel_x(self) -> Kernel:
        return self._mean_x.kernel

    @property
    def kernel_y(self) -> Kernel:
        return self._mean_y.kernel

    def __call__(self, x_points: Data, y_points: Data) -> Array:
        x, y = self._mean_x._read("x_points", x_points), self._mean_y._read("y_points", y_points)
        if len(x) != len(y):
            raise ValueError(f"the points are pairs, but have shapes {x.values.shape} and {y.values.shape}")
        return _evaluate_hsic_witness(self, x, y)

    def __repr__(self) -> str:
        return f"HSICWitness(kernel_x={self.kernel_x!r}, kernel_y={self.kernel_y!r})"


def hsic_witness(
    x: Data,
    y: Data,
    *,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> HSICWitness:
    """f(a, b) = mean_i[k(x_i, a) l(y_i, b)] − mean_i k(x_i, a) · mean_i l(y_i, b).

    It is positive at pairs that are more common than under independence. The arguments are those of `hsic`. The result
    takes x and y points with m rows each, and returns shape (m,).

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 50)
        >>> print(kd.hsic_witness(x, x)([1.0, 1.0], [1.0, -1.0]) > 0)
        [ True False]
    """
    kernels, data = read_with_kernels({"x": x, "y": y}, (kernel_x, kernel_y), "biased", nan_policy)
    means = zip(with_rank(kernels, rank, key, centred=False), data.samples, data.column_names, strict=True)
    return HSICWitness(
        *(_sum_of_terms(k, sample, weights=None)._replace(_column_names=names) for k, sample, names in means)
    )


@core(static="kind")
def _embed(kernel: Kernel, sample: Sample, weights: Array | None, kind: str = "mean") -> RKHSFunction:
    """Σᵢ wᵢ k(·, xᵢ), projected on the landmarks' kernel functions if `rank=` asked for that.

    A projection hides the rows' weights. So it keeps their sum, and its `kind`, "mean" or "witness", for the plots.
    """
    f = _sum_of_terms(kernel, sample, weights)
    # `rank=` wraps a kernel in `Approximated`, which becomes a `Nystrom` when it is fitted. A `Nystrom` kernel that the
    # user passed is not projected.
    if not isinstance(f.kernel, Nystrom) or not isinstance(kernel, Approximated):
        return f
    # The coordinates are Σᵢ wᵢ φ(xᵢ) for the Nyström features φ, summed over blocks of rows; `used` is 0 on a block's
    # padding. `basis.weights` turns them into weights on the landmarks' kernel functions.
    features, basis = LowRank.of_kernel(f.kernel, sample), f.kernel._basis()
    coordinates = features.sum(lambda rows, used: einsum("rn,n->r", features.at(rows), used[0] * f.weights[rows]))
    projected = RKHSFunction(basis.kernel, basis.landmarks, basis.weights(coordinates))
    return projected._replace(_projected_from=kind, _given_mass=f._mass())


@core
def _sum_of_terms(kernel: Kernel, sample: Sample, weights: Array | None) -> RKHSFunction:
    """Σᵢ wᵢ k(·, xᵢ) with a term for every row, under the kernel fitted to them. The weights are by default 1/n."""
    weights = jnp.full(len(sample), 1 / len(sample), sample.dtype) if weights is None else weights
    return RKHSFunction(fit_kernel(kernel, sample), sample, nan_unless(sample.is_finite(), weights))


@core
def _mmd_witness(kernel: Kernel, samples: list[Sample]) -> RKHSFunction:
    x, y = samples
    weights = jnp.concatenate([jnp.full(len(x), 1 / len(x), x.dtype), jnp.full(len(y), -1 / len(y), x.dtype)])
    return _embed(kernel, stack_samples(samples), weights, kind="witness")


@core
def _evaluate_hsic_witness(witness: HSICWitness, x: Sample, y: Sample) -> Array:
    """For each pair of points (a, b), the covariance of k(xᵢ, a) and l(yᵢ, b) over the witness's rows i."""
    f, g = witness._mean_x, witness._mean_y
    row_x, row_y = kernel_rows(f.kernel, f._sample, x), kernel_rows(g.kernel, g._sample, y)

    def covariance(point: Array) -> Array:
        a, b = row_x(point[None])[0], row_y(point[None])[0]
        return jnp.mean((a - jnp.sum(f.weights * a)) * (b - jnp.sum(g.weights * b)))

    return batched_map(covariance, jnp.arange(len(x)), item_size=2 * len(f._sample))
