"""The arguments of the methods that solve with a Gram matrix: operators, regressions, HSCONIC and KCI.

All of them need (K + nεI)⁻¹ for the Gram matrix K of some variable. `read_variables` turns the user's data and kernels
into `Variables`. A core calls its `fitted` to set the bandwidths, and then takes each variable's `gram` or `basis`:
exact, or at a rank by Nyström's method. The other functions refuse what rounding or memory cannot hold.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from kdepjax._gram.arguments import kernels_for, unmasked
from kdepjax._gram.centred import Centred
from kdepjax._gram.factors import Factored, Thin, Whole
from kdepjax._gram.masks import fitted_to_rows
from kdepjax._gram.matrix import Gram
from kdepjax._inputs.options import as_count, as_key, log_of_positive
from kdepjax._inputs.reading import Reading, read_conditional, read_paired
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.sampling import Keywords
from kdepjax._inputs.types import Data, NanPolicy
from kdepjax._numerics.arithmetic import nan_unless
from kdepjax._numerics.host import is_concrete
from kdepjax._numerics.orders import ROW_STREAMS, nth_key, scrambled
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime.dispatch import core
from kdepjax._scores.classes import without_repeats
from kdepjax.kernels._base import Kernel, fit_kernel
from kdepjax.kernels._composite import paired_with
from kdepjax.kernels._dot_product import Linear
from kdepjax.kernels._nystrom import DENSE_ROWS, Basis, draw_landmarks, gram_between

TARGET_LANDMARKS = 64  # the rows that stand for a variable in `as_targets`, and in the check for a flat kernel


class Variables(Pytree):
    """x, y and perhaps z, in that order. Methods name a variable by its index, from 0 for x.

    Attributes:
        rank: the number of Nyström landmarks, which `key` draws; or None for exact Gram matrices.
        default_z: whether there is a z for which the user gave no kernel.
        weights: the rows' sampling weights, if they have any.
    """

    weights: Any = None

    def __init__(
        self, kernels: list[Kernel], samples: list[Sample], rank: int | None, key: Any, default_z: bool
    ) -> None:
        self.kernels, self.samples, self.rank, self.key = kernels, samples, rank, key
        self.default_z = default_z

    def __len__(self) -> int:
        return len(self.samples[0])

    @property
    def dtype(self) -> Any:
        return self.samples[0].dtype

    def fitted(self, count: Array | None = None) -> "Variables":
        """Returns the variables with their kernels' bandwidths set from the rows that are in use.

        Those are the rows of positive weight. A caller with a mask has no weights: it moves the rows in use to the
        front, and passes their `count`.
        """
        # A repeated column would count twice in the default kernel's distances.
        samples = [*self.samples[:2], without_repeats(self.samples[2])] if self.default_z else self.samples
        fit = (
            partial(fit_kernel, count=count) if self.weights is None else partial(fitted_to_rows, mask=self.weights > 0)
        )
        return self._replace(kernels=list(map(fit, self.kernels, samples)), samples=samples)

    def shares(self) -> Array | None:
        """The weights over their total. They are NaN if a traced weight is negative."""
        if self.weights is None:
            return None
        weights = jnp.asarray(self.weights, self.dtype)
        return nan_unless(jnp.all(weights >= 0), weights / weights.sum())

    def has_axes(self, index: int) -> bool:
        """Whether the kernel is linear on a few numbers. The unit vectors are then an exact basis, and need no rows."""
        rows = self.samples[index]
        return type(self.kernels[index]) is Linear and not rows.label_columns and rows.width <= (self.rank or len(rows))

    def both_vary(self) -> Array:
        """0 if x or y is constant, and otherwise 1."""
        return (~jnp.any(jnp.stack([sample.is_constant() for sample in self.samples[:2]]))).astype(self.dtype)

    def paired_with_z(self, count: int) -> "Variables":
        """With x replaced by the pair (x, z) if `count` is 1, and y by (y, z) too if it is 2. At 0 nothing changes.

        A pair's kernel is the product of its two fitted kernels.
        """
        kernels, samples = list(self.kernels), list(self.samples)
        for index in range(count):
            kernels[index], samples[index] = paired_with(kernels[index], samples[index], kernels[2], samples[2])
        return self._replace(kernels=kernels, samples=samples)

    def basis(self, index: int) -> Basis:
        """An orthonormal basis of the span of the kernel functions at some landmarks, by default at all the rows.

        Each variable draws its own landmarks, since shared rows would tie x to y.
        """
        kernel, rows = self.kernels[index], self.samples[index]
        if self.has_axes(index):  # the landmarks are the unit vectors, followed by rows of zeros
            rows = rows._replace(parts=(jnp.eye(self.rank or len(rows), rows.width, dtype=rows.dtype),))
        elif self.rank:
            # The draw is by randomly pivoted Cholesky, or uniform at a high rank. Each index has its own random stream.
            rows = draw_landmarks(kernel, rows, self.rank, nth_key(self.key, ROW_STREAMS - index))
        return Basis(kernel, rows, may_turn=True)  # no result depends on how the basis is rotated

    def gram(self, index: int) -> Factored:
        """The variable's Gram matrix: whole, or as FFᵀ for its Nyström features F."""
        sample = self.samples[index]
        if self.rank is None:
            return Whole(gram_between(self.kernels[index], sample, sample))
        return Thin(self.basis(index).features(sample))

    def as_targets(self, index: int) -> Array:
        """A few Nyström features of a variable: enough to judge how well a regression predicts it.

        The landmarks are the first rows in `scrambled`, a fixed order with no pattern, so no key is needed.
        """
        sample = self.samples[index]
        landmarks = sample[jnp.asarray(scrambled(len(sample))[:TARGET_LANDMARKS])]
        return Basis(self.kernels[index], landmarks).features(sample)


_MOST_FEATURES = 2**29  # over all rows: 2 GB in float32, of which a solve holds a few copies


def read_variables(
    data: Mapping[str, tuple[Data, Any]],
    rank: Any,
    key: Any,
    nan_policy: NanPolicy,
    minimum: int = 2,
    centred: str = "xyz",
    weights: Data = None,
) -> tuple[Variables, Reading]:
    """Checks `{name: (data, kernel)}` for x, y and perhaps z, and the rank.

    Args:
        minimum: the fewest rows that the method needs.
        centred: the letters of the variables whose Gram matrices the caller will centre. A kernel that is nearly
            constant on such a variable is refused, since centring would leave only rounding errors.
        weights: sampling weights, which only the methods without a z take.
    """
    variables, reading = read_unranked(data, nan_policy, minimum, centred, weights=weights)
    return ranked(variables, rank, key), reading


def read_unranked(
    data: Mapping[str, tuple[Data, Any]],
    nan_policy: NanPolicy,
    minimum: int = 2,
    centred: str = "xyz",
    mask: Any = None,
    weights: Data = None,
) -> tuple[Variables, Reading]:
    """`read_variables` before the rank is set. The methods with a z may pass a `mask` of the rows to use."""
    values, given = map(list, zip(*data.values(), strict=True))
    if has_z := len(data) == 3:
        reading = read_conditional(*values, minimum=minimum, nan_policy=nan_policy, mask=mask)
        # With no z to act on, a user's kernel for it need not fit the constant that stands in.
        given[2] = None if values[2] is None else given[2]
    else:
        named, keywords = dict(zip(data, values, strict=True)), Keywords(weights=weights)
        reading = read_paired(named, minimum=minimum, nan_policy=nan_policy, keywords=keywords)
    kernels = kernels_for(reading, [f"kernel_{name}" for name in data], given)
    for at, name in enumerate(data):
        if given[at] is not None and name in centred and len(sample := unmasked(reading.samples[at], reading.masks[0])):
            refuse_if_flat(name, kernels[at], sample)
    variables = Variables(kernels, reading.samples, rank=None, key=None, default_z=has_z and given[2] is None)
    return variables._replace(weights=reading.sampling.weights), reading


def ranked(variables: Variables, rank: Any, key: Any) -> Variables:
    """Returns the variables with the rank and its key, or raises if the matrices would not fit into memory."""
    if rank is not None:
        n, rank = len(variables), min(as_count("rank", rank), len(variables))
        if rank > (limit := min(DENSE_ROWS, _MOST_FEATURES // n)):
            raise ValueError(
                f"this call stores n × rank features, so on {n:,} rows rank has a limit of {limit:,}; got {rank:,}"
            )
        return variables._replace(rank=rank, key=as_key(key, "rank="))
    refuse_large(len(variables))
    return variables._replace(key=as_key(key))


def refuse_large(n: int, remedy: str = "Pass rank= and a key to use that many features instead.") -> None:
    if n > DENSE_ROWS:
        raise ValueError(f"this call factorises n × n matrices, up to a limit of {DENSE_ROWS} rows; got {n}. {remedy}")


def checked_epsilon(epsilon: Any, dtype: Any) -> Any:
    """The ridge ε in this dtype, so that a value of another type does not compile again.

    If it is not positive, a concrete one raises an error and a traced one becomes NaN.
    """
    logarithm = log_of_positive("epsilon", epsilon)
    if is_concrete(epsilon):
        return dtype.type(epsilon)
    return nan_unless(~jnp.isnan(logarithm), jnp.asarray(epsilon, dtype))


def refuse_unresolved(epsilon: Any, least: Array) -> None:
    """Raises if the ridge ε is below `least`, where rounding in K would swamp the solve. A traced call gives NaN."""
    if is_concrete(epsilon) and is_concrete(least) and float(epsilon) < float(least):
        raise ValueError(
            f"epsilon={float(epsilon):.3g} is too small for {least.dtype} on this data, where it must be at least "
            f"{1.05 * float(least):.2g}. Raise it"
            + (", or enable jax_enable_x64." if least.dtype == jnp.float32 else ".")
        )


def refuse_if_flat(name: str, kernel: Kernel, sample: Sample) -> None:
    """Raises if differences of the kernel's values on this sample would be mostly rounding errors."""
    is_flat = _is_flat(kernel, sample[scrambled(len(sample))[:TARGET_LANDMARKS]])
    if is_concrete(is_flat) and is_flat:
        raise ValueError(
            f"{kernel!r} varies too little over {name} for {sample.dtype} to resolve. "
            f"Centre {name}, take a narrower kernel, or enable jax_enable_x64."
        )


@core
def _is_flat(kernel: Kernel, rows: Sample) -> Array:
    """Whether centring the Gram matrix would leave mostly rounding error."""
    fitted = fit_kernel(kernel, rows)
    gram = Whole(gram_between(fitted, rows, rows))
    # The variance of the rows' features is `mean_excess`, the mean of K's diagonal less that of the rest. It is found
    # here without cancellation. `least_epsilon` is the plain matrix's rounding error over 0.5%, the relative error that
    # a solve may have. That rounding error is machine epsilon times the mean of the diagonal.
    variance = Centred(Gram.of(fitted, rows).stored(), estimator="biased").mean_excess
    return (variance > 0) & (variance < 2 * gram.least_epsilon())
