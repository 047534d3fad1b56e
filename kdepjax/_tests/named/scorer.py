"""A network f(x, y) that tells true pairs from shuffled ones: its input, its layers and its training."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import einsum
from kdepjax._numerics.descent import descend
from kdepjax._numerics.orders import START_STREAM, nth_key
from kdepjax._numerics.pytree import Pytree
from kdepjax._numerics.sorting import median_and_spread
from kdepjax._runtime import core
from kdepjax._scores.classes import classes

_ROWS_FOR_SCALE = 2048
_HIDDEN, _FEATURES = 64, 16
_BATCH_ROWS = 64
_CHECKING_ROWS = 256
_STEPS_PER_CHECK = 5


class Encoding(Pytree):
    """Numbers in units of their spread, with outliers pulled in; then each label column's commonest classes, one-hot.

    `like` is one row of the sample that it was fitted to.
    """

    def __init__(self, sample: Sample, n_classes: int) -> None:
        self.like = sample[:1]
        numbers = sample.columns(sample.number_columns)[:_ROWS_FOR_SCALE]
        medians = jax.vmap(lambda column: median_and_spread(column, jnp.ones(len(column), bool)), 1)
        self.origin = medians(numbers.parts[0])[0]
        self.centre, self.spread = medians(numbers.less(self.origin))
        self.vocabularies = [_commonest(sample.columns([column]), n_classes) for column in sample.label_columns]

    def __call__(self, sample: Sample) -> Array:
        """Shape (n, features)."""
        scaled = (sample.columns(sample.number_columns).less(self.origin) - self.centre) / self.spread
        blocks = [jnp.clip(2 * jnp.arcsinh(scaled / 3), -6, 6)]
        for column, (codes, is_used) in zip(sample.label_columns, self.vocabularies, strict=True):
            blocks.append(2 * ((sample.columns([column]).for_user() == codes) & is_used).astype(sample.dtype))
        return jnp.hstack(blocks)

    @core
    def knows(self, sample: Sample) -> Array:
        """For each row, whether all its labels have a place."""
        return jnp.count_nonzero(self(sample)[:, len(sample.number_columns) :], axis=1) == len(sample.label_columns)


def _commonest(column: Sample, count: int) -> tuple[Array, Array]:
    is_class = classes(column) == np.arange(count)[:, None]
    return column.for_user()[jnp.argmax(is_class, axis=1), 0], is_class.any(axis=1)


def init_towers(key: Array, x: Array, y: Array) -> Any:
    """Two networks, whose features meet in an inner product. So n passes give n² pairs to learn from."""

    def tower(key: Array, row: Array, last_scale: float) -> list[tuple[Array, Array]]:
        shapes = [(len(row), _HIDDEN), (_HIDDEN, _HIDDEN), (_HIDDEN, _FEATURES)]
        layers = []
        for layer_key, (rows, columns), scale in zip(
            jax.random.split(key, 3), shapes, (1.5, 1.5, last_scale), strict=True
        ):
            # Drawn in float32, so that a key gives the same start at any precision.
            draws = jax.random.normal(layer_key, (rows + 1, columns), jnp.float32).astype(row.dtype) * scale
            layers.append((draws[1:] / math.sqrt(rows), draws[0] / 3))
        return layers

    key_x, key_y = jax.random.split(key)
    return tower(key_x, x, 0.5), tower(key_y, y, 0.0)  # f starts at 0, so that whatever it holds was learned


def apply_towers(params: Any, x: Array, y: Array) -> Array:
    def features(layers: list[tuple[Array, Array]], row: Array) -> Array:
        for index, (weights, bias) in enumerate(layers):
            row = einsum("i,io->o", jax.nn.relu(row) if index else row, weights) + bias
        return row

    return einsum("f,f->", features(params[0], x), features(params[1], y))


class Scorer(Pytree):
    _static = ("apply",)

    def __init__(self, apply: Any, params: Any) -> None:
        self.apply, self.params = apply, params

    def __call__(self, x: Array, y: Array) -> Array:
        score = jnp.asarray(self.apply(self.params, x, y))
        if score.size != 1:
            raise ValueError(f"the model must return one number for a row of x and a row of y, got shape {score.shape}")
        return score.reshape(()).astype(x.dtype)

    def matrix(self, x: Array, y: Array) -> Array:
        """f(x_i, y_j)."""
        return jax.vmap(jax.vmap(self, (None, 0)), (0, None))(x, y)

    def loss(self, x: Array, y: Array) -> Array:
        """The logistic loss, with both classes weighted alike. Its minimum is at f = log p(x, y)/(p(x)p(y))."""
        scores = self.matrix(x, y)
        shuffled = jnp.mean(jax.nn.softplus(scores), where=~jnp.eye(len(x), dtype=bool))
        return jnp.mean(jax.nn.softplus(-jnp.diag(scores))) + shuffled


class TrainingState(NamedTuple):
    step: Array
    scorer: Scorer
    optimizer_state: Any
    best: Scorer
    best_loss: Array


class Training(Pytree):
    """Descent on most of the rows. The others pick the best step, since a network soon learns a few rows by heart."""

    _static = ("init", "apply", "optimizer")

    def __init__(self, init: Any, apply: Any, optimizer: Any, x: Array, y: Array, key: Array) -> None:
        self.init, self.apply, self.optimizer, self.key = init, apply, optimizer, key
        self.x, self.y, self.cut = x, y, min(max(len(x) // 5, 2), _CHECKING_ROWS)

    @property
    def checking(self) -> tuple[Array, Array]:
        return self.x[: self.cut], self.y[: self.cut]

    @property
    def learning(self) -> tuple[Array, Array]:
        return self.x[self.cut :], self.y[self.cut :]

    @core
    def begin(self) -> TrainingState:
        x, y = self.learning
        scorer = Scorer(self.apply, self.init(nth_key(self.key, START_STREAM), x[0], y[0]))
        return TrainingState(
            jnp.int32(0), scorer, self.optimizer.init(scorer.params), scorer, jnp.array(jnp.inf, x.dtype)
        )

    @core(static="steps")
    def advance(self, state: TrainingState, steps: int) -> tuple[TrainingState, Array]:
        return loops.scan(lambda state, _: self._step(state), state, length=steps)

    def _step(self, state: TrainingState) -> tuple[TrainingState, Array]:
        x, y = self.learning
        if len(x) > _BATCH_ROWS:
            rows = jax.random.randint(nth_key(self.key, state.step), (_BATCH_ROWS,), 0, len(x), jnp.int32)
            x, y = x[rows], y[rows]
        loss, params, optimizer_state = descend(
            self.optimizer,
            lambda params: Scorer(self.apply, params).loss(x, y),
            state.scorer.params,
            state.optimizer_state,
        )
        scorer = Scorer(self.apply, params)
        is_due = state.step % _STEPS_PER_CHECK == 0
        checked = loops.cond(is_due, lambda: scorer.loss(*self.checking), lambda: state.best_loss)
        best = jax.tree.map(partial(jnp.where, checked < state.best_loss), scorer, state.best)
        return TrainingState(state.step + 1, scorer, optimizer_state, best, jnp.fmin(checked, state.best_loss)), loss
