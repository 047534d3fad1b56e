"""A jaxpr as a flat list of NumPy calls, with an estimate of what running it costs.

Every value has a *slot*, which is its place in one list, and a *step* computes one slot from some others. `_Flattened`
makes the steps. `Program` drops those that are unused, computes small constants once, and runs the rest.

`RULES` maps a primitive's name to a rule, whose `build` gives a NumPy function of the operands. A rule applies if it
knows all the equation's `active_parameters`, which are those not at a neutral value such as None. It may still decline
through `require`, which raises `NotImplementedError`, and the equation then goes to JAX. A `Costed` holds a step's
function, the seconds that it takes beyond compiled code, and `inner_steps`, the number of equations in its body.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from kdepjax._runtime.process import Fork, keep_freed_memory
from kdepjax._runtime.rules import (
    RULES,
    Costed,
    Function,
    active_parameters,
    dtype_of,
    require,
    shape_of,
    size_of,
    to_jax,
    to_numpy,
    without_denormals,
)
from kdepjax._runtime.threefry import has_default_layout

# The costs were fitted on two CPU cores. Only their ratios matter, and they are constants so that every run of a
# script makes the same choices.
SECONDS_PER_CALL = 1.5e-6  # of NumPy, on small arrays
SECONDS_PER_COMPILED_STEP = 4e-3
SECONDS_PER_COMPILATION = 0.03
_LARGEST_ARRAY = 2**25  # elements. XLA fuses most larger ones away, and NumPy would have to store them
_LARGEST_FOR_ONE_THREAD = 2**19  # elements
_BUFFER = 1024  # elements. NumPy copies rows that are shorter than this, which triples the time of an outer difference
_SMALL_ARRAY = 1024  # elements. Up to here a constant is computed once and kept, and a value is not freed early
_FEWEST_READS = 8  # of each element of a broadcast operand, for a contiguous copy of it to cost less than it saves

_OF_JIT = "in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh name keep_unused inline"
# Primitives that only call a jaxpr: the parameter that holds it, and those that do not change its value.
_CALLS = {
    "jit": ("jaxpr", _OF_JIT),
    "remat2": ("jaxpr", "prevent_cse differentiated policy"),
    "closed_call": ("call_jaxpr", ""),
    "custom_jvp_call": ("call_jaxpr", "jvp_jaxpr_fun num_consts symbolic_zeros"),
    "custom_vjp_call": ("call_jaxpr", "fwd_jaxpr_thunk bwd num_consts out_trees symbolic_zeros"),
    "custom_vmap_call": ("call", "rule in_tree out_tree"),
}
_CALL_PARAMETERS = {name: frozenset([holder, *others.split()]) for name, (holder, others) in _CALLS.items()}
_IDENTITIES = {"stop_gradient", "optimization_barrier", "copy"}


class _Instruction(NamedTuple):
    build: Callable[[], Costed]  # called only if the step's value is used
    operands: tuple[int, ...]
    result: int


class Program:
    """Call it on NumPy arrays, inside `evaluating()`. A jaxpr with effects or rare dtypes raises `NotImplementedError`.

    Attributes:
        seconds: how much longer a call takes than a call of the compiled jaxpr.
        n_steps: the equations that are left once repeated and unused ones are gone, those in loops included.
        has_small_algebra: whether its arrays are large enough for BLAS to start threads, and too small to gain by them.
    """

    def __init__(self, jaxpr: Any) -> None:
        require(not jaxpr.effects)
        flat = _Flattened(jaxpr)
        self._inputs, self._outputs, self._constants = flat.inputs, flat.outputs, [None] * len(flat.shapes)
        for slot, value in flat.constants.items():
            self._constants[slot] = value
        self._steps: list[tuple[Function, Function, int, list[int]]] = []
        self.seconds, self.n_steps = 0.0, 0
        self.has_small_algebra = _SMALL_ARRAY < max(flat.sizes, default=0) <= _LARGEST_FOR_ONE_THREAD
        unshared: set[int] = set()  # slots with memory of their own, which no view has been taken of
        for step, last_used in _used_steps(flat.steps, flat.outputs):
            function, seconds, inner_steps = step.build()
            self.n_steps += 1 + inner_steps
            size = flat.sizes[step.result]
            if size <= _SMALL_ARRAY and seconds < 100 * SECONDS_PER_CALL:
                operands = [self._constants[slot] for slot in step.operands]
                if all(operand is not None for operand in operands):
                    self._constants[step.result] = function(*operands)
                    continue
            self.seconds += math.inf if size > _LARGEST_ARRAY else seconds
            # A ufunc makes a fresh array, or overwrites an operand that nothing reads again. Any other function may
            # return a view of its operands, which must then not be overwritten.
            if not isinstance(function, np.ufunc):
                unshared.difference_update(step.operands)
            elif size > _SMALL_ARRAY:
                spare = [s for s in last_used & unshared if flat.layouts[s] == flat.layouts[step.result]]
                function = _in_place(function, step.operands.index(spare[0])) if spare else function
                unshared.add(step.result)
            freed = [slot for slot in last_used if flat.sizes[slot] > _SMALL_ARRAY]
            self._steps.append((function, _getter(step.operands), step.result, freed))

    def __call__(self, *arguments: Any) -> list[Any]:
        values: list[Any] = self._constants.copy()
        values[: len(self._inputs)] = arguments
        underflows = np.geterrcall().seen  # type: ignore[union-attr]
        for function, operands, result, freed in self._steps:
            values[result] = function(*operands(values))
            if underflows:  # XLA sets subnormal numbers to 0, and code that guards against 0 relies on that
                values[result] = without_denormals(values[result])
                underflows.clear()
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._outputs]

    @property
    def compile_seconds(self) -> float:
        return SECONDS_PER_COMPILATION + SECONDS_PER_COMPILED_STEP * self.n_steps


class _Underflows:
    def __init__(self) -> None:
        self.seen: list[str] = []

    def __call__(self, kind: str, flag: int) -> None:
        self.seen.append(kind)


@contextmanager
def evaluating() -> Iterator[None]:
    """Silences NumPy's warnings, since XLA has none, and lets programs see which step underflowed."""
    keep_freed_memory()  # stops glibc from returning each step's memory to the system
    with np.errstate(all="ignore", under="call", call=_Underflows()):
        np.setbufsize(_BUFFER)  # it too is restored at the end of the block
        yield


def in_jax(equation: JaxprEqn) -> Function:
    """The equation alone, as a function that returns a list. It compiles on first use, and is freed with a program."""
    primitive, avals = equation.primitive, [variable.aval for variable in equation.invars]
    compiled = jax.jit(partial(primitive.bind, **primitive.get_bind_params(equation.params)))

    def run(*operands: Any) -> Any:
        Fork.refuse_to_compile()  # raises in a process forked after JAX started, where compiled code would hang
        with equation.ctx.manager:
            results = compiled(*to_jax(list(operands), avals))
        return list(map(to_numpy, jax.tree.leaves(results), equation.outvars))

    return run


class _Flattened:
    """Calls are inlined, and each value gets one slot, which equal equations share.

    A broadcast is put off for as long as only elementwise equations read it, since NumPy broadcasts those itself.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.shapes: list[tuple[int, ...]] = []
        self.sizes: list[int] = []
        self.layouts: dict[int, tuple[Any, ...]] = {}  # the shape and dtype of each elementwise result
        self.constants: dict[int, Any] = {}
        self.steps: list[_Instruction] = []
        self._seen: dict[Any, Any] = {}
        self._compact: dict[int, int] = {}  # from the slot of a broadcast to that of its source, ready to broadcast
        self.inputs = [self._slot(shape_of(variable)) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.outputs = self._inline(jaxpr, self.inputs)

    def _inline(self, closed: Any, operands: Sequence[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[variable] = self._constant(to_numpy(value, variable))

        def read(variables: Sequence[Any]) -> list[int]:
            return [self._constant(to_numpy(v.val, v)) if isinstance(v, Literal) else slots[v] for v in variables]

        for equation in jaxpr.eqns:
            slots.update(zip(equation.outvars, self._add(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _add(self, equation: JaxprEqn, operands: list[int]) -> list[int]:
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES and not params:
            return operands
        if (
            name in _CALLS
            and _CALLS[name][0] in params
            and active_parameters(equation).keys() <= _CALL_PARAMETERS[name]
        ):
            return self._inline(params[_CALLS[name][0]], operands)
        is_known = (
            name in RULES and RULES[name].required <= active_parameters(equation).keys() <= RULES[name].parameters
        )
        dtypes = list(map(dtype_of, equation.outvars))
        if is_known and name == "convert_element_type" and dtype_of(equation.invars[0]) == dtypes[0]:
            return operands
        # Equal random equations give other numbers under another `jax_threefry_partitionable`, so the key holds that.
        layout = name.startswith("random_") and has_default_layout(equation)
        key = (equation.primitive, layout, *operands, *params.values())
        if (results := self._seen.get(key)) is None:
            results = self._seen[key] = self._new(equation, operands, is_known)
        return results

    def _new(self, equation: JaxprEqn, operands: list[int], is_known: bool) -> list[int]:
        name, shapes = equation.primitive.name, list(map(shape_of, equation.outvars))
        if is_known and name == "broadcast_in_dim" and len(operands) == 1:
            return [self._broadcast(self._aligned(operands[0], equation), shapes[0])]
        if is_known and RULES[name].is_elementwise:
            operands = [self._compact.get(slot, slot) for slot in operands]
            common = _common_shape([self.shapes[slot] for slot in operands])
            operands = [self._contiguous(slot, math.prod(common)) for slot in operands]
            result = self._step(partial(_by_rule, equation, math.prod(common)), operands, common)
            self.layouts[result] = common, dtype_of(equation.outvars[0])
            return [self._broadcast(result, shapes[0])]
        size = max(map(size_of, [*equation.invars, *equation.outvars]), default=0)
        build = partial(_by_rule, equation, size) if is_known else partial(_by_jax, equation)
        if len(shapes) == 1:
            return [self._step(build, operands, shapes[0])]
        # Several results share one slot as a list, whose "shape" is their total size. A further step picks out each.
        together = self._step(build, operands, (sum(map(math.prod, shapes)),))
        return [self._step(partial(_view, itemgetter(at)), [together], shape) for at, shape in enumerate(shapes)]

    def _aligned(self, slot: int, equation: JaxprEqn) -> int:
        """The operand of a broadcast, with an axis of length 1 for each that it lacks."""
        slot, axes = self._compact.get(slot, slot), list(equation.params["broadcast_dimensions"])
        shape = self.shapes[slot]
        if not shape:
            return slot
        by_axis = dict(zip(axes, shape, strict=True))
        aligned = tuple(by_axis.get(axis, 1) for axis in range(len(equation.params["shape"])))
        if aligned == shape and axes == sorted(axes):
            return slot
        order = sorted(range(len(axes)), key=axes.__getitem__)
        return self._step(partial(_view, lambda values: values.transpose(order).reshape(aligned)), [slot], aligned)

    def _contiguous(self, slot: int, size_of_result: int) -> int:
        """An operand that is read many times, without gaps in its memory. NumPy vectorises only over such operands."""
        if size_of_result <= _SMALL_ARRAY or not 1 < self.sizes[slot] <= size_of_result // _FEWEST_READS:
            return slot
        return self._step(partial(_view, np.ascontiguousarray), [slot], self.shapes[slot])

    def _broadcast(self, slot: int, shape: tuple[int, ...]) -> int:
        if self.shapes[slot] == shape:
            return slot
        is_small = math.prod(shape) <= _SMALL_ARRAY  # filling a small array is quicker than making a view
        result = self._step(partial(_view, partial(np.full, shape) if is_small else _viewed(shape)), [slot], shape)
        self._compact[result] = slot
        return result

    def _step(self, build: Callable[[], Costed], operands: Sequence[int], shape: tuple[int, ...]) -> int:
        self.steps.append(_Instruction(build, tuple(operands), self._slot(shape)))
        return self.steps[-1].result

    def _constant(self, value: np.ndarray) -> int:
        # Equal small constants share a slot. A large one is keyed by the next slot's number, and so gets its own.
        key = (value.dtype, value.shape, value.tobytes()) if value.size <= _SMALL_ARRAY else len(self.shapes)
        if (slot := self._seen.get(key)) is None:
            slot = self._seen[key] = self._slot(value.shape)
            self.constants[slot] = value.copy()  # the user may change an array that their function has read
        return slot

    def _slot(self, shape: tuple[int, ...]) -> int:
        self.shapes.append(shape)
        self.sizes.append(math.prod(shape))
        return len(self.shapes) - 1


def _by_rule(equation: JaxprEqn, size: int) -> Costed:
    rule = RULES[equation.primitive.name]
    try:
        require(rule.returns_list or len(equation.outvars) == 1)
        built = rule.build(equation, **active_parameters(equation))
    except NotImplementedError:
        return _by_jax(equation)
    if not isinstance(built, Costed):
        built = Costed(built, rule.calls * SECONDS_PER_CALL + 1e-9 * rule.nanoseconds * size)
    return _unpacked(built, equation) if rule.returns_list else built


def _by_jax(equation: JaxprEqn) -> Costed:
    # A tenth of its compilation is charged to each call, which still tips a program with many such equations to XLA.
    return _unpacked(Costed(in_jax(equation), SECONDS_PER_COMPILATION / 10), equation)


def _unpacked(listing: Costed, equation: JaxprEqn) -> Costed:
    """A function that returns a list, made to return a single result as it is."""
    if len(equation.outvars) != 1:
        return listing
    return listing._replace(function=lambda *operands: listing.function(*operands)[0])


def _view(function: Function) -> Costed:
    """A step that only rearranges or picks values. Its −1 cancels its own count in `n_steps`."""
    return Costed(function, SECONDS_PER_CALL, inner_steps=-1)


def _in_place(ufunc: np.ufunc, overwritten: int) -> Function:
    """The ufunc, writing into one of its operands, since fresh memory would cost as much as the arithmetic."""
    return lambda *operands: ufunc(*operands, out=operands[overwritten])


def _viewed(shape: tuple[int, ...]) -> Function:
    return lambda values: np.broadcast_to(values, shape)


def _common_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The shape to which these broadcast. All but the scalars' have the same rank, and an empty axis stays empty."""
    ranked = [shape for shape in shapes if shape]
    return tuple(min(sizes) and max(sizes) for sizes in zip(*ranked, strict=True))


def _used_steps(steps: list[_Instruction], outputs: list[int]) -> list[tuple[_Instruction, set[int]]]:
    """The steps that the outputs need, each with the slots that no later one reads."""
    needed, used = set(outputs), []
    for step in reversed(steps):
        if step.result in needed:
            used.append((step, set(step.operands) - needed))
            needed.update(step.operands)
    return used[::-1]


def _getter(slots: tuple[int, ...]) -> Function:
    """From the list of all values to the sequence of those in the slots."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
