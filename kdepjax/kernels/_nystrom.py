"""The Nyström method: landmarks, and the orthonormal basis that their kernel functions span.

For landmarks Z with k(Z, Z) = LLᵀ, a row a has the features L⁻¹k(Z, a). Their inner products are
k(a, Z)·k(Z, Z)⁻¹·k(Z, b), which approximates the kernel (Williams and Seeger 2001). `Basis` computes them, and
`draw_landmarks` chooses Z by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber 2022). `gram_between` gives
the kernel matrix between any two samples, here and for the operators.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import (
    cast_floats,
    einsum,
    epsilon_of,
    nan_unless,
    positive_or_one,
    weighted_sums,
    with_part,
)
from kdepjax._numerics.derivatives import is_differentiated
from kdepjax._numerics.linalg import cholesky, solve_lower, square_root
from kdepjax._numerics.orders import nth_key, some_rows
from kdepjax._numerics.pairs import Matched, Tile
from kdepjax._numerics.pytree import Pytree
from kdepjax.kernels._base import Kernel

DENSE_ROWS = 8000  # the most for which an n × n matrix is factorised
# A gradient in the rows is off by about rounding over the jitter, so under `grad` this share of the digits is given up
# for more jitter, if the basis `may_turn`. In float32 that cuts the error from 10% to under 1%, and moves eigenvalues
# by 10⁻⁵ at most.
_GRADIENT_DIGITS = 0.2
_CANDIDATES = 2048  # rows among which landmarks are chosen, so that choosing costs nothing per further row


class Basis(Pytree):
    """The functions L⁻¹k(landmarks, ·), with LLᵀ the landmarks' Gram matrix: orthonormal, but for a jitter.

    A row's coordinates in it are its Nyström features. With every row as a landmark, they reproduce the kernel.
    """

    def __init__(self, kernel: Kernel, landmarks: Sample, may_turn: bool = False) -> None:
        """`may_turn` says that a rotation of the basis would serve as well, which allows a more accurate derivative."""
        self.kernel = kernel
        self.landmarks = landmarks
        gram = gram_between(kernel, landmarks, landmarks)
        # The jitter is added to the diagonal so that the factorisation succeeds. It is the least that rounding allows.
        jitter = 2 * epsilon_of(gram) * positive_or_one(jnp.maximum(jnp.trace(gram), 16 * jnp.diag(gram).max()))
        if may_turn:
            jitter *= 1 + is_differentiated(gram[0, 0]) * (epsilon_of(gram) ** -_GRADIENT_DIGITS)
        # By Cholesky, since eigh has NaN gradients at repeated eigenvalues. `square_root` gives the same L, but its
        # derivative need not stay triangular.
        self.factor = (square_root if may_turn else cholesky)(gram + jitter * jnp.eye(len(gram), dtype=gram.dtype))

    def features(self, sample: Sample) -> Array:
        """Shape (n, landmarks)."""
        return self.coordinates(gram_between(self.kernel, self.landmarks, sample)).T

    def feature_map(self) -> Partial:
        """`features`, transposed, for many blocks of rows: a product with L⁻¹ is far faster than a solve."""
        return Partial(Basis._whitened, self, self.coordinates(jnp.eye(len(self.factor))))

    def _whitened(self, whitener: Array, sample: Sample) -> Array:
        return einsum("ab,bn->an", whitener, gram_between(self.kernel, self.landmarks, sample))

    def coordinates(self, values: Array) -> Array:
        """The coordinates in this basis of the functions that take these values at the landmarks."""
        return solve_lower(self.factor, values.astype(self.factor.dtype))

    def weights(self, coordinates: Array) -> Array:
        """The weights on the landmarks' kernel functions that give the functions with these coordinates."""
        return solve_lower(self.factor, coordinates, transposed=True)


def draw_landmarks(kernel: Kernel, sample: Sample, rank: int, key: Array) -> Sample:
    """`rank` rows by randomly pivoted Cholesky, from among a random subset of candidates.

    Each is drawn in proportion to its residual: the part of k(a, a) that the earlier ones leave unexplained. Uniform
    draws would repeat the bulk, and miss a small cluster or class. They are used only if the rank is above a quarter
    of `_CANDIDATES`, or takes every row.
    """
    if 4 * rank > _CANDIDATES or rank == len(sample):
        return sample[some_rows(key, len(sample), rank)]
    rows = some_rows(key, len(sample), min(32 * rank, _CANDIDATES))
    entries = jax.lax.stop_gradient(kernel)._entries(jax.lax.stop_gradient(sample[rows]), for_centring=False)
    diagonal = entries(Matched())  # k(a, a) for each candidate
    floor = 1e-4 * positive_or_one(diagonal.mean())  # below it, rounding would choose

    # Each row has an exponential lifetime, which runs down at the rate of its residual. The first to end is drawn,
    # and then gets an infinite one, so that it is not drawn again. `factor` is the Cholesky factor so far.
    def draw(state: tuple[Array, Array, Array], step: Array) -> tuple[tuple[Array, Array, Array], Array]:
        factor, residuals, lives = state
        waits = lives / residuals
        pivot = jnp.argmin(waits)
        column = entries(Tile(pivot[None]))[0] - weighted_sums(factor, factor[pivot])
        column = jnp.where(residuals[pivot] > floor, column / jnp.sqrt(residuals[pivot]), 0)
        lives = (residuals * (waits - waits[pivot])).at[pivot].set(jnp.inf)
        factor = with_part(factor, column[:, None], 0, step)
        return (factor, jnp.maximum(residuals - column**2, floor), lives), pivot

    lives = jax.random.exponential(nth_key(key, 1), diagonal.shape, jnp.float32).astype(sample.dtype)
    start = jnp.zeros((len(rows), rank), sample.dtype), jnp.maximum(diagonal, floor), lives
    return sample[rows[loops.scan(draw, start, jnp.arange(rank))[1]]]


def gram_between(kernel: Kernel, first: Sample, second: Sample) -> Array:
    """The matrix k(first_i, second_j). Column j is NaN if second_j is not finite, and all are if `first` is not."""
    both, n = stack_samples([first, second]), len(first)
    entries = cast_floats(kernel, both.dtype)._entries(both, for_centring=False)
    # `parts[0]` holds a sample's values, (n, d). A `Tile` pairs each of its first rows with each of its second.
    finite = first.is_finite() & jnp.all(jnp.isfinite(second.parts[0]), axis=1)
    return nan_unless(finite, entries(Tile(slice(n), slice(n, None))))
