"""Rules for random numbers: Threefry-2x32 (Salmon et al. 2011), used as JAX uses it, so that both draw the same."""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from kdepjax._runtime.elementwise import inverse_erf
from kdepjax._runtime.rules import KEY_DTYPE, Function, dtype_of, is_key, require, rule, shape_of

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_CALLS = 130  # of NumPy, in one `_hashed`


def _halves(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The high and the low 32 bits."""
    return (numbers >> 32).astype(np.uint32), numbers.astype(np.uint32)


def _key(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.stack([first, second], axis=-1).view(KEY_DTYPE)[..., 0]


def _words(keys: np.ndarray) -> np.ndarray:
    return np.array(keys, order="C")[..., None].view(np.uint32)


def _hashed(keys: np.ndarray, counters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two words for each key and 64-bit counter, which broadcast together."""
    first, second = np.moveaxis(_words(keys), -1, 0)
    schedule = first, second, first ^ second ^ _PARITY
    high, low = _halves(counters)
    a, b = high + first, low + second
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << rotation | b >> (32 - rotation)) ^ a
        a += schedule[group % 3]
        b += schedule[(group + 1) % 3] + np.uint32(group)
    return a, b


def _counted(keys: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The words of each key for the counters 0, 1, …, laid out in `shape`."""
    counters = np.arange(math.prod(shape), dtype=np.uint64).reshape(shape)
    return _hashed(keys.reshape(keys.shape + (1,) * len(shape)), counters)


def _split(keys: np.ndarray, count: int) -> np.ndarray:
    """Shape (count, *keys.shape)."""
    return np.moveaxis(_key(*_counted(keys, (count,))), -1, 0)


def _bits(keys: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    a, b = _counted(keys, shape)
    return a.astype(dtype) << 32 | b if dtype.itemsize == 8 else (a ^ b).astype(dtype, copy=False)


def _require_default_layout(equation: JaxprEqn) -> None:
    """JAX's older layout of the counters gives other numbers."""
    with equation.ctx.manager:
        require(jax.config.jax_threefry_partitionable)  # type: ignore[attr-defined]


@rule("random_seed", calls=8)
def _random_seed(equation: JaxprEqn, impl: Any) -> Function:
    unsigned = f"u{dtype_of(equation.invars[0]).itemsize}"
    require(unsigned in ("u4", "u8"))
    return lambda seeds: _key(*_halves(seeds.view(unsigned).astype(np.uint64)))


@rule("random_wrap", calls=2)
def _random_wrap(equation: JaxprEqn, impl: Any) -> Function:
    return lambda words: np.ascontiguousarray(words).view(KEY_DTYPE)[..., 0]


@rule("random_unwrap", calls=2)
def _random_unwrap(equation: JaxprEqn) -> Function:
    return _words


@rule("random_fold_in", nanoseconds=30, calls=_CALLS)
def _random_fold_in(equation: JaxprEqn) -> Function:
    return lambda keys, numbers: _key(*_hashed(keys, numbers.astype(np.uint32).astype(np.uint64)))


@rule("random_split", nanoseconds=30, calls=_CALLS)
def _random_split(equation: JaxprEqn, shape: tuple[int, ...]) -> Function:
    _require_default_layout(equation)
    return lambda keys: _key(*_counted(keys, shape))


@rule("random_bits", nanoseconds=30, calls=_CALLS)
def _random_bits(equation: JaxprEqn, bit_width: int, shape: tuple[int, ...]) -> Function:
    _require_default_layout(equation)
    return lambda keys: _bits(keys, shape, dtype_of(equation.outvars[0]))


@rule("random_gamma", nanoseconds=300, calls=30 * _CALLS)
def _random_gamma(equation: JaxprEqn, log_space: bool) -> Function:
    _require_default_layout(equation)
    require(is_key(equation.invars[0].aval))
    per_key = math.prod(shape_of(equation.invars[1])[len(shape_of(equation.invars[0])) :])

    def gamma(keys: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        alpha = shapes.ravel()
        keys, boost_keys = _split(_split(keys.ravel(), per_key).T.ravel(), 2)
        # A shape below 1 is raised by 1, and a power of a uniform draw makes up for it.
        draws = _marsaglia_tsang(keys, np.where(alpha < 1, alpha + 1, alpha))
        log_boost = np.where(alpha < 1, np.log1p(-_uniform(boost_keys, alpha.dtype)) / alpha, 0)
        return (np.log(draws) + log_boost if log_space else draws * np.exp(log_boost)).reshape(shapes.shape)

    return gamma


def _marsaglia_tsang(keys: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Gamma draws for shapes of at least 1, as d·(1 + c·x)³ for the first normal x that is accepted."""
    if not len(keys):
        return alpha
    d = alpha - 1 / 3
    keys, normal_keys, uniform_keys = _split(keys, 3)
    c = 1 / (3 * np.sqrt(d))
    x, u = _normal_above(normal_keys, c), _uniform(uniform_keys, alpha.dtype)
    cube = (1 + c * x) ** 3
    refused = (u >= 1 - 0.0331 * x**4) & (np.log(u) >= x**2 / 2 + d * (1 - cube + np.log(cube)))
    draws = d * cube
    draws[refused] = _marsaglia_tsang(keys[refused], alpha[refused])
    return draws


def _normal_above(keys: np.ndarray, c: np.ndarray) -> np.ndarray:
    """For each key, the first normal draw above −1/c."""
    keys, own = _split(keys, 2)
    least = np.nextafter(c.dtype.type(-1), c.dtype.type(0))
    x = math.sqrt(2) * inverse_erf(np.maximum(_uniform(own, c.dtype) * (1 - least) + least, least))
    if (refused := 1 + c * x <= 0).any():
        x[refused] = _normal_above(keys[refused], c[refused])
    return x


def _uniform(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """One draw in [0, 1) for each key, from as many leading bits as the dtype has digits."""
    digits = np.finfo(dtype).nmant
    return (_bits(keys, (), np.dtype(f"u{dtype.itemsize}")) >> (8 * dtype.itemsize - digits)).astype(dtype) / 2**digits
