"""Hands checked samples back to users' own functions, in the form that they were given."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jax import Array

from kdepjax._inputs.labels import Labels
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.types import Data
from kdepjax._inputs.variable import as_array, leaves_by_path, native, read_variable
from kdepjax._numerics.host import is_concrete
from kdepjax._numerics.orders import take
from kdepjax._numerics.pytree import Pytree

Leaves = tuple[tuple[tuple[Any, ...], tuple[int, ...]], ...]  # the path and the row's shape of each array in a dict
Form = bool | Leaves  # how data was given: whether with one axis, or else as a dict


class UserFunction(Pytree):
    """A function whose last arguments are data. As a pytree, it compiles once per function object."""

    def __init__(
        self, name: str, function: Callable[..., Any], samples: Sequence[Sample], originals: Sequence[Data]
    ) -> None:
        self.function = as_callable(name, function)
        self.takes_samples = getattr(function, "takes_samples", False)
        self.forms = tuple(map(form_of, originals))
        for sample in () if self.takes_samples else samples:
            sample.warn_if_rounding_hurts(f"the {name}")

    def __call__(self, *arguments: Any) -> Array:
        others, samples = arguments[: -len(self.forms)], arguments[-len(self.forms) :]
        data = samples if self.takes_samples else map(as_given, samples, self.forms)
        return jnp.asarray(self.function(*others, *data)).astype(samples[0].dtype)


def takes_samples(function: Any) -> Any:
    """Marks one of the package's own functions, which can be given samples at their full precision."""
    function.takes_samples = True
    return function


def as_callable(name: str, function: Any) -> Any:
    """The function in a form that `jit` can use as a cache key, unless it is a pytree of its own."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    return _Snapshot(function) if jax.tree_util.all_leaves([function]) else function


class _Snapshot:
    """A function with the outer variables that it reads. After one is rebound, its compiled code is not used again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.read = list(_outer_values(function, depth=3))  # kept alive, so that their ids stay theirs
        self.key = tuple((type(v), v) if isinstance(v, int | float | str) else id(v) for v in self.read)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and self.key == other.key


def _outer_values(value: Any, depth: int) -> Iterator[Any]:
    inner: list[Any] = []
    if isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords, *value.keywords.values()]
        yield len(value.args)
    else:
        yield value
    if inspect.isfunction(value) and (value.__module__ or "").partition(".")[0] not in ("kdepjax", "jax"):
        with suppress(ValueError):  # a variable that is not bound yet
            variables = inspect.getclosurevars(value)
            inner = [*variables.nonlocals.values(), *variables.globals.values()]
    for item in inner if depth or isinstance(value, partial) else ():
        yield from _outer_values(item, max(depth - 1, 0))


def form_of(data: Data) -> Form:
    if not isinstance(data, Mapping):
        return is_flat(data)
    leaves = leaves_by_path(data, is_sorted=True)
    return tuple((path, read_variable("data", leaf).shape[1:]) for path, leaf in leaves.items())


def as_given(sample: Sample, form: Form) -> Any:
    if isinstance(form, tuple):
        return _as_dict(sample, form)
    if sample.label_columns and sample.number_columns:
        return sample
    rows = sample.for_user()[:, 0] if form else sample.for_user()
    return Labels(rows, None) if sample.label_columns else rows


def _as_dict(sample: Sample, leaves: Leaves) -> dict[Any, Any]:
    data: dict[Any, Any] = {}
    start = 0
    for path, shape in leaves:
        own = sample.columns(range(start, start + math.prod(shape)))._replace(row_shape=shape or (1,))
        inner = reduce(lambda outer, key: outer.setdefault(key, {}), path[:-1], data)
        inner[path[-1]], start = as_given(own, not shape), start + own.width
    return data


def take_rows(data: Data, sample: Sample, rows: Array) -> Data:
    """Some rows of the user's data: of the same type if the rows are known, and else from its checked `sample`."""
    if isinstance(data, Labels | Sample):
        return jax.tree.map(jnp.asarray, data)[rows] if not is_concrete(rows) else data[np.asarray(rows)]
    if not is_concrete(rows):
        sample.warn_if_rounding_hurts("traced code")
        return as_given(jax.tree.map(jnp.asarray, sample)[rows], form_of(data))
    if isinstance(data, Mapping):
        return {key: take_rows(leaf, sample, rows) for key, leaf in data.items()}
    if hasattr(data, "iloc"):  # pandas allows repeated names, which narwhals refuses
        return data.iloc[np.asarray(rows)]
    table = nw.from_native(native(data), eager_only=True, allow_series=True, pass_through=True)
    if isinstance(table, nw.DataFrame | nw.Series):
        return table[np.asarray(rows)].to_native()
    if isinstance(data, jax.Array):
        return take(data, rows)
    return as_array("data", data)[np.asarray(rows)]


def is_flat(data: Data) -> bool:
    data = data.codes if isinstance(data, Labels) else data
    return not isinstance(data, Sample | Mapping) and len(getattr(data, "shape", None) or np.shape(data[:1])) == 1
