"""NumPy rules for the primitives that work element by element.

A *rule* takes an equation of a jaxpr and its parameters as keywords, and returns a NumPy function of the operands that
does the same as XLA. If a `require` fails or a parameter is not named, the equation goes to JAX. For the choice of when
to compile, a rule's cost is its `nanoseconds` per element beyond compiled code, plus a fixed time for each of its
`calls` of NumPy.

A primitive without parameters needs only a line in `_PLAIN`. The others have rules of their own below it, as have those
on which NumPy and XLA differ, such as integer division. The operands may still have to be broadcast together.
"""

import math
from functools import partial, reduce
from statistics import NormalDist

import jax
import numpy as np
import scipy
from jax.extend.core import JaxprEqn

from kdepjax._runtime.rules import Function, dtype_of, require, rule, size_of, without_denormals

_MOST_CHOICES = 32  # that `np.choose` takes
_FEWEST_TO_PATCH, _MOST_PATCHED = 2**14, 0.1  # elements, and the share of them, for which patching a copy is quicker
_FEWEST_AS_BYTES = 2**12  # booleans, for viewing them as bytes to cost less than it saves

elementwise = partial(rule, is_elementwise=True)


def _in_float64(function: Function) -> Function:
    """The function, computed in float64 and rounded to the dtype of its first operand.

    Subnormal results are set to 0 here, since these functions do not report an underflow.
    """
    return lambda *operands: without_denormals(
        np.asarray(function(*(operand.astype(float) for operand in operands)), operands[0].dtype)
    )


@_in_float64
def inverse_erf(x: np.ndarray) -> np.ndarray:
    """erf⁻¹(x) = Φ⁻¹((1 + x)/2)/√2, where Φ is the normal distribution function. Near 0 it is a Taylor series."""
    tails = (1 - np.abs(x)) / 2  # the lower tail has the precision
    normal_quantile = np.frompyfunc(NormalDist().inv_cdf, 1, 1)
    quantiles = np.asarray(normal_quantile(np.where(tails > 0, tails, 0.5)), float)
    at_or_beyond_one = np.where(tails == 0, np.inf, np.nan)
    far = np.copysign(np.where(tails > 0, quantiles / math.sqrt(2), at_or_beyond_one), x)
    near = math.sqrt(math.pi) / 2 * (x + math.pi / 12 * x**3)
    return np.where(np.abs(x) < 1e-4, near, far)


def _shift_right_logical(values: np.ndarray, by: np.ndarray) -> np.ndarray:
    unsigned = f"u{values.dtype.itemsize}"
    return np.right_shift(values.view(unsigned), by.view(unsigned)).view(values.dtype)


def _complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    """Complex numbers from their parts. `real + 1j * imaginary` would turn an infinite one into a NaN."""
    side_by_side = np.stack(np.broadcast_arrays(real, imaginary), axis=-1)
    return side_by_side.view(f"c{2 * real.dtype.itemsize}")[..., 0]


# The primitives are grouped by their cost in nanoseconds per element. Each has its NumPy function, and the kinds of
# dtype on which that does what XLA does: b for boolean, i and u for signed and unsigned integers, f for float, c for
# complex.
_PLAIN: dict[float, dict[str, tuple[Function, str]]] = {
    0.3: {
        "eq": (np.equal, "biufc"),
        "ne": (np.not_equal, "biufc"),
        "lt": (np.less, "biuf"),
        "le": (np.less_equal, "biuf"),
        "gt": (np.greater, "biuf"),
        "ge": (np.greater_equal, "biuf"),
        "xor": (np.bitwise_xor, "biu"),
        "not": (np.invert, "biu"),
        "is_finite": (np.isfinite, "f"),
        "real": (np.real, "c"),
        "imag": (np.imag, "c"),
    },
    0.45: {
        "add": (np.add, "iufc"),
        "add_any": (np.add, "iufc"),
        "sub": (np.subtract, "iufc"),
        "mul": (np.multiply, "iufc"),
        "neg": (np.negative, "iufc"),
        "abs": (np.abs, "ifc"),
        "square": (np.square, "iufc"),
        "max": (np.maximum, "biuf"),
        "min": (np.minimum, "biuf"),
        "floor": (np.floor, "f"),
        "ceil": (np.ceil, "f"),
        "sqrt": (np.sqrt, "f"),
        "shift_left": (np.left_shift, "iu"),
        "shift_right_arithmetic": (np.right_shift, "i"),
        "shift_right_logical": (_shift_right_logical, "iu"),
    },
    1: {
        "exp": (np.exp, "f"),
        "expm1": (np.expm1, "f"),
        "log": (np.log, "f"),
        "log1p": (np.log1p, "f"),
        "cbrt": (np.cbrt, "f"),
        "sin": (np.sin, "f"),
        "cos": (np.cos, "f"),
        "tan": (np.tan, "f"),
        "atan2": (np.arctan2, "f"),
        "sinh": (np.sinh, "f"),
        "cosh": (np.cosh, "f"),
        "tanh": (np.tanh, "f"),
        "asinh": (np.arcsinh, "f"),
        "rsqrt": (lambda x: 1 / np.sqrt(x), "f"),
        "logistic": (lambda x: 1 / (1 + np.exp(-x)), "f"),
        "sign": (lambda x: np.copysign(np.sign(x), x) if x.dtype.kind == "f" else np.sign(x), "iuf"),
        "clamp": (lambda low, x, high: np.minimum(np.maximum(x, low), high), "iuf"),
        "complex": (_complex, "f"),
    },
    # Statistical tests need these at only a few points, so Python's own functions cost far less than importing SciPy's.
    150: {
        "erf_inv": (inverse_erf, "f"),
        "erf": (_in_float64(np.frompyfunc(math.erf, 1, 1)), "f"),
        "erfc": (_in_float64(np.frompyfunc(math.erfc, 1, 1)), "f"),
        "igammac": (_in_float64(lambda shape, x: scipy.special.gammaincc(shape, x)), "f"),
    },
}


def _plain(function: Function, kinds: str, equation: JaxprEqn) -> Function:
    require(dtype_of(equation.invars[0]).kind in kinds)
    return function


for _nanoseconds, _functions in _PLAIN.items():
    for _name, (_function, _kinds) in _functions.items():
        elementwise(_name, nanoseconds=_nanoseconds)(partial(_plain, _function, _kinds))


def _bitwise(ufunc: np.ufunc, equation: JaxprEqn) -> Function:
    """On booleans NumPy takes twenty times as long as on bytes, if an operand is a column that must be broadcast."""
    if dtype_of(equation.invars[0]).kind != "b" or size_of(equation.outvars[0]) < _FEWEST_AS_BYTES:
        return ufunc
    return lambda a, b: ufunc(a.view(np.uint8), b.view(np.uint8)).view(bool)


elementwise("and", nanoseconds=0.3)(partial(_bitwise, np.bitwise_and))
elementwise("or", nanoseconds=0.3)(partial(_bitwise, np.bitwise_or))


@elementwise("div", nanoseconds=0.8)
def _div(equation: JaxprEqn) -> Function:
    def towards_zero(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """XLA truncates where NumPy floors, and a division by 0 sets all bits."""
        return np.where(b == 0, ~b.dtype.type(0), (a - np.fmod(a, b)) // b)

    return np.divide if dtype_of(equation.invars[0]).kind in "fc" else towards_zero


@elementwise("rem", nanoseconds=5, calls=3)
def _rem(equation: JaxprEqn) -> Function:
    kind = dtype_of(equation.invars[0]).kind
    if kind == "u":  # NumPy divides many times faster than it takes a remainder, and a division by 0 gives 0
        return lambda a, b: a - a // b * b
    return np.fmod if kind == "f" else lambda a, b: _select(b == 0, np.fmod(a, b), a)


@elementwise("pow", nanoseconds=3)
def _pow(equation: JaxprEqn) -> Function:
    dtype = dtype_of(equation.outvars[0])
    require(dtype.kind == "f")
    # Through an array of exponents: NumPy would take a single 0.5 for a root, which differs at −∞.
    return lambda x, y: np.power(x, np.array(np.broadcast_to(y, np.broadcast(x, y).shape), dtype))


@elementwise("integer_pow", nanoseconds=0.45)
def _integer_pow(equation: JaxprEqn, y: int) -> Function:
    def power(x: np.ndarray, y: int) -> np.ndarray:
        """By squaring, as XLA does it."""
        if y < 0:
            return 1 / power(x, -y)
        if y < 2:
            return x if y == 1 else np.ones_like(x)
        return x * power(x, y - 1) if y % 2 else power(np.square(x), y // 2)

    return np.square if y == 2 else partial(power, y=y)


@elementwise("polynomial", nanoseconds=8, calls=16)
def _polynomial(equation: JaxprEqn, unroll: int | None = None) -> Function:
    def horner(x: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
        return reduce(lambda total, coefficient: total * x + coefficient, coefficients[::-1])

    require(len(equation.invars) > 2)  # x and at least two coefficients, the constant first
    return horner


@elementwise("round", nanoseconds=1)
def _round(equation: JaxprEqn, rounding_method: jax.lax.RoundingMethod) -> Function:
    require(rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    return np.rint


@elementwise("conj", nanoseconds=1)
def _conj(equation: JaxprEqn, input_dtype: np.dtype) -> Function:
    require(input_dtype == dtype_of(equation.outvars[0]))
    return np.conj


def _select(which: np.ndarray, no: np.ndarray, yes: np.ndarray) -> np.ndarray:
    """`np.where(which, yes, no)`, but quicker where the choice only guards against a rare case, as most do.

    If that case never occurs, the usual operand is returned. If it seldom does, a copy of that operand is patched.
    """
    n_yes = np.count_nonzero(which)
    is_mostly_yes = 2 * n_yes > which.size
    usual, rare, n_rare = (yes, no, which.size - n_yes) if is_mostly_yes else (no, yes, n_yes)
    if which.shape in (usual.shape, ()) and rare.shape in (usual.shape, ()) and not n_rare:
        return usual
    if which.size < _FEWEST_TO_PATCH or n_rare > _MOST_PATCHED * which.size:
        return np.where(which, yes, no)
    patched = np.array(np.broadcast_to(usual, np.broadcast_shapes(which.shape, no.shape, yes.shape)), order="C")
    np.copyto(patched, rare, where=~which if is_mostly_yes else which)
    return patched


@elementwise("select_n", nanoseconds=1, calls=2)
def _select_n(equation: JaxprEqn) -> Function:
    if len(equation.invars) == 3 and dtype_of(equation.invars[0]).kind == "b":
        return _select
    require(len(equation.invars) <= _MOST_CHOICES)
    return lambda which, *cases: np.choose(which, cases, mode="clip")


@elementwise("convert_element_type", nanoseconds=0.6)
def _convert(equation: JaxprEqn, new_dtype: np.dtype, weak_type: bool) -> Function:
    kind = dtype_of(equation.invars[0]).kind
    require(kind != "c" or new_dtype.kind == "c")
    if kind != "f" or new_dtype.kind not in "iu":
        return lambda x: x.astype(new_dtype)
    low, high = (new_dtype.type(end) for end in (np.iinfo(new_dtype).min, np.iinfo(new_dtype).max))

    def saturating(x: np.ndarray) -> np.ndarray:
        """From floats to integers as XLA converts them: NaN becomes 0, and values out of range the nearest end."""
        inside = np.where(np.isnan(x), 0, x).astype(new_dtype)
        return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))

    return saturating
