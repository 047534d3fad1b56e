"""One step of an optax optimiser."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array


def descend(optimizer: Any, loss: Callable[[Any], Array], params: Any, state: Any) -> tuple[Array, Any, Any]:
    """The loss at `params`, then the next parameters and the optimiser's next state."""
    import optax  # slow to import, and needed by few

    value, gradient = jax.value_and_grad(loss)(params)
    # Line searches such as L-BFGS's need the extra arguments.
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradient, state, params, value=value, grad=gradient, value_fn=loss
    )
    return value, optax.apply_updates(params, updates), state
