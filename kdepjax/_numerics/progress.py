"""Progress bars, driven from the host between compiled batches."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from tqdm import tqdm

from kdepjax._numerics.arithmetic import concatenated

_STEPS_PER_UPDATE = 10


def progress_bar(total: int, description: str, progress: bool | None, *, concrete: bool = True) -> Any:
    """A tqdm bar. For `progress=None` it shows only at a terminal or in a notebook; under a trace, never."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, desc=description, disable=not (progress and concrete), leave=False)


def advance_in_view(advance: Callable[[Any, int], Any], state: Any, steps: int, bar: Any) -> tuple[Any, Array]:
    """`advance(state, steps) -> (state, history)`: in one go, or in stretches if a bar shows."""
    histories, stretch = [], steps if bar.disable else _STEPS_PER_UPDATE
    for done in range(0, steps, stretch):
        state, history = advance(state, min(stretch, steps - done))
        histories.append(jax.block_until_ready(history))
        bar.update(len(history))
    return state, concatenated(histories)
