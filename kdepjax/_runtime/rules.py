"""The table from JAX's primitives to NumPy functions, and the conversions between their arrays.

A jaxpr is a list of *equations*, each of which applies one primitive, such as "add", to some operands. A *rule* takes
an equation and its parameters as keywords, and returns a NumPy function of the operands that does the same as XLA.
The rules stand in the other files of this folder, such as `elementwise.py`.

To add one, put `@rule("name")` on such a function. It must name every parameter, and call `require` to turn down a
value that it does not know. An equation with an unknown parameter or value goes to JAX, which costs time but is never
wrong.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

# Parameters that ask for nothing when they have one of these values.
_NEUTRAL = {
    "accuracy": (None, jax.lax.AccuracyMode.HIGHEST),
    "algorithm": (None,),
    "compiler_options_kvs": ((),),
    "num_streams": (1,),
    "out_dtype": (None,),
    "out_sharding": (None,),
    "sharding": (None,),
    "subset_by_index": (None,),
}

# An array of Threefry keys is held as one 64-bit integer per key, so that it is sliced and gathered like any other.
KEY_DTYPE = np.dtype(np.uint64)
_KEY_NAME = "key<fry>"
_FLOAT16 = "e"  # NumPy's code for it

Function = Callable[..., Any]


class Rule(NamedTuple):
    """One entry of the table.

    Attributes:
        build: takes an equation and its parameters, and returns the function of the operands, or a `Costed` one.
        parameters: the names of those that `build` knows. `required` holds those that it has no default for.
        returns_list: the function returns a list of results, as the primitive does, and not a single array.
    """

    build: Callable[..., Any]
    parameters: frozenset[str]
    required: frozenset[str]
    nanoseconds: float  # per element, beyond what compiled code takes
    calls: int  # of NumPy, roughly
    is_elementwise: bool
    returns_list: bool


class Costed(NamedTuple):
    """What a rule returns if its cost does not follow from the size of its arrays."""

    function: Function
    seconds: float
    inner_steps: int = 0  # the equations in a loop's body, which add to the time of compiling


RULES: dict[str, Rule] = {}


def rule(
    name: str, *, nanoseconds: float = 0.0, calls: int = 1, is_elementwise: bool = False, returns_list: bool = False
) -> Function:
    """Registers a rule for the named primitive. The default cost is that of a view."""

    def register(build: Function) -> Function:
        _, *parameters = inspect.signature(build).parameters.values()
        required = frozenset(parameter.name for parameter in parameters if parameter.default is parameter.empty)
        known = frozenset(parameter.name for parameter in parameters)
        RULES[name] = Rule(build, known, required, nanoseconds, calls, is_elementwise, returns_list)
        return build

    return register


def active_parameters(equation: JaxprEqn) -> dict[str, Any]:
    """The parameters that ask for something."""
    return {name: value for name, value in equation.params.items() if value not in _NEUTRAL.get(name, ())}


def require(is_known: object) -> None:
    """Turns the equation down, so that it goes to JAX, unless the condition holds."""
    if not is_known:
        raise NotImplementedError


def is_key(aval: Any) -> bool:
    """Whether this abstract value, which is a shape and a dtype, is an array of Threefry keys."""
    return not isinstance(aval.dtype, np.dtype) and str(aval.dtype) == _KEY_NAME


def dtype_of(variable: Var | Literal) -> np.dtype:
    """The dtype in which NumPy holds a variable of a jaxpr."""
    dtype = getattr(variable.aval, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc" and dtype.char != _FLOAT16:
        # A jaxpr that was traced in an `enable_x64` block may hold 64-bit types that are no longer allowed.
        require(dtype.itemsize < 8 or dtype == jax.dtypes.canonicalize_dtype(dtype))
        return dtype
    require(str(dtype) == _KEY_NAME)
    return KEY_DTYPE


def shape_of(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def size_of(variable: Var | Literal) -> int:
    return math.prod(shape_of(variable))


def to_numpy(value: Any, variable: Any) -> np.ndarray:
    """An argument or a constant, rounded as JAX would round it on entry."""
    dtype = dtype_of(variable)
    if dtype is not variable.aval.dtype and is_key(variable.aval):
        return np.ascontiguousarray(jax.random.key_data(value)).view(KEY_DTYPE)[..., 0]
    return np.asarray(value).astype(dtype, copy=False)


def to_jax(values: list[Any], avals: list[Any]) -> list[jax.Array]:
    """The values as JAX arrays of the types `avals`, made without compiling anything.

    They are copied, since one may be a view of the user's array.
    """

    def plain(value: Any, aval: Any) -> Any:
        if is_key(aval):
            return np.array(value, order="C")[..., None].view(np.uint32)
        # A Python number is the only weakly typed value that JAX takes without compiling.
        return value.item() if aval.weak_type and not aval.shape else np.array(value, order="C")

    arrays = jax.device_put(list(map(plain, values, avals)))
    return [
        jax.random.wrap_key_data(array, impl="threefry2x32") if is_key(aval) else array
        for array, aval in zip(arrays, avals, strict=True)
    ]


def without_denormals(values: Any) -> Any:
    """The values with subnormal numbers set to 0. XLA does that, and code that guards against 0 relies on it."""
    if isinstance(values, list | tuple):
        return list(map(without_denormals, values))
    if values.dtype.kind != "f":
        return values
    return values * (np.abs(values) >= np.finfo(values.dtype).tiny)  # a product keeps the sign, and NaN
