"""Exponential averages of the features of a stream, and the threshold at which they raise an alarm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._drift.baseline import Baseline
from kdepjax._drift.features import padded
from kdepjax._drift.tuning import TUNED
from kdepjax._numerics.arithmetic import einsum, rows_at
from kdepjax._numerics.orders import hashed_rows
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core

_BUFFER = 2**17  # the values that a plain call hands over at once
_STEP = 64  # the rows whose averages are held at once
_N_SPEEDS = 4  # of the averages
_MOST_STEPS, _SIMULATED_VALUES = 2048, 2**27  # of one simulated stream, and of the features of all of them
_N_OFFSETS = 1024


class State(NamedTuple):
    averages: Any  # (speeds, features)
    n_rows: Any  # since the last reset
    row: Any  # of the first alarm, or −1
    moved: Any  # for each encoded column, whether that alarm names it


class Detector(Pytree):
    """`sizes` has shape (speeds, 1), and `centres` and `spreads` have shape (speeds, components)."""

    def __init__(
        self, baseline: Baseline, key: Array, run_length: float, periods: np.ndarray | None, period_length: float
    ) -> None:
        """The threshold is found on streams that are resampled from the reference, each with an error of its own."""
        # The rarer a false alarm must be, the less one odd row may count.
        shortest = max(2 * np.log10(run_length / 10), TUNED.shortest_average)
        # A longer average would mostly see the reference's own error.
        longest = np.clip(min(float(baseline.count) / 3, run_length / 2), 2 * shortest, TUNED.longest_average)
        self.sizes = np.geomspace(shortest, longest, _N_SPEEDS, dtype=np.float32)[:, None]
        n_steps = int(min(2 ** np.ceil(np.log2(4 * run_length)), _MOST_STEPS))
        n_streams = int(np.clip(_SIMULATED_VALUES // (n_steps * max(len(baseline.means), 256)), 64, 1024))
        epochs = (np.arange(n_steps) // period_length).astype(np.int32)
        scores = np.asarray(_simulated(baseline, self.sizes, key, periods, epochs, n_streams))
        low, high = np.quantile(scores[:: n_steps // 256 + 1], TUNED.tails, axis=(0, 1)).astype(np.float32)
        self.spreads = np.maximum(high - low, 1)
        # One spread makes a score ten times rarer, so this shares the false alarms out by the components' weights.
        self.centres = low - self.spreads * np.log10(TUNED.component_weights, dtype=np.float32)
        largest = np.array([np.max((score - self.centres) / self.spreads, axis=(1, 2)) for score in scores])
        lengths, margins = np.transpose(TUNED.margins)
        margin = np.interp(np.log(run_length), np.log(lengths), margins)
        self.threshold = np.array(_threshold(largest, margin * run_length), np.float32)


def fresh_state(baseline: Baseline) -> State:
    averages, moved = np.zeros((_N_SPEEDS, len(baseline.means)), np.float32), np.zeros(baseline.pool.shape[1], bool)
    return State(averages, np.array(0, np.int32), np.array(-1, np.int32), moved)


def _averaged(averages: Array, deviations: Array, sizes: Any) -> Array:
    return averages + 2 / (sizes + 1) * (deviations[..., None, :] - averages)


@core(static="n_streams", evaluates=False)
def _simulated(baseline: Baseline, sizes: Any, key: Array, periods: Any, epochs: Any, n_streams: int) -> Array:
    """Shape (steps, streams, speeds, components). Each epoch is shifted by a random mixture of the `periods`."""
    noise, shape = baseline.noise(), (len(epochs), n_streams)
    errors = einsum("bp,pf->bf", baseline.mean_weights(key, 0, n_streams, baseline.count), noise)
    if periods is not None:
        mixtures = jax.random.normal(key, (_N_OFFSETS, len(periods)), noise.dtype) / len(periods) ** 0.5
        offsets = einsum("ok,kf->of", mixtures, periods)

    def step(averages: Array, drawn: tuple[Array, Array]) -> tuple[Array, Array]:
        deviations = rows_at(noise, drawn[0]) - errors + (0 if periods is None else rows_at(offsets, drawn[1]))
        averages = _averaged(averages, deviations, sizes)
        return averages, baseline.features.components(baseline.squares(averages, sizes))

    drawn = baseline.draw(key, 1, shape), hashed_rows(key, 2, shape, _N_OFFSETS)[epochs]
    return jax.lax.scan(step, jnp.zeros((n_streams, len(sizes), noise.shape[1]), noise.dtype), drawn)[1]


def _threshold(statistics: np.ndarray, run_length: float) -> float:
    """For shape (steps, streams). A run length is the rows that came before any alarm, over the number of alarms."""
    records = np.maximum.accumulate(statistics, axis=0)
    ordered, ends = np.sort(records, axis=None), np.sort(records[-1])
    tried = np.linspace(ordered[0], ends[-TUNED.fewest_alarms - 1], 512)
    n_alarms = np.maximum(len(ends) - np.searchsorted(ends, tried, "right"), 1)
    lengths = np.log(np.searchsorted(ordered, tried, "right") / n_alarms + 1)
    wanted = np.log(run_length)
    if wanted <= lengths[-1]:
        return max(np.interp(wanted, lengths, tried), 1e-3 * (ordered[0] == ordered[-1]) + ordered[0])
    # The logarithm of the run length rises about in a line. A constant reference has no slope, and is given one.
    slope = max((tried[-1] - np.interp(lengths[-1] - 2, lengths, tried)) / 2, 0.3)
    return tried[-1] + slope * (wanted - lengths[-1])


def advanced(baseline: Baseline, detector: Detector, state: State, rows: Any, skips_gaps: bool) -> tuple[State, Any]:
    """The state after some encoded rows, and each one's statistic. On the host, every call has one shape."""
    if isinstance(rows, np.ndarray) and not isinstance(state.n_rows, jax.core.Tracer):
        size, step = _STEP * int(np.clip(_BUFFER // (_STEP * rows.shape[1]), 1, 128)), _STEP
    else:
        step = min(len(rows), _STEP) or 1
        size = -(-len(rows) // step) * step or 1
    parts = []
    for start in range(0, len(rows) or 1, size):
        buffered = rows[start : start + size]
        state, statistics = _advanced(
            baseline, detector, state, padded(buffered, size), np.int32(len(buffered)), step, skips_gaps
        )
        parts.append(statistics)
    if isinstance(parts[0], jax.core.Tracer):
        return state, jnp.concatenate(parts)[: len(rows)]
    return state, jax.device_put(np.concatenate(parts)[: len(rows)])


@core(static="step skips_gaps", evaluates=False)
def _advanced(
    baseline: Baseline, detector: Detector, state: State, rows: Any, count: Any, step: int, skips_gaps: bool
) -> tuple[State, Array]:
    """Only the first `count` rows are real."""
    features, sizes = baseline.features, detector.sizes

    def take_row(averages: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        averages = jnp.where(row[1], _averaged(averages, row[0], sizes), averages)
        return averages, averages

    def take_step(index: Array, carried: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        averages, alarm_row, at_alarm, statistics = carried
        chunk, places = (
            jax.lax.dynamic_slice_in_dim(rows, index * step, step),
            index * step + jnp.arange(step, dtype="i4"),
        )
        is_used = (places < count) & ~(skips_gaps & jnp.isnan(chunk).any(axis=1))
        averages, history = jax.lax.scan(take_row, averages, (features(chunk) - baseline.means, is_used))
        squares = jax.lax.optimization_barrier(baseline.squares(history, sizes))
        scores = ((features.components(squares) - detector.centres) / detector.spreads).max(axis=(1, 2))
        largest = jnp.where(is_used, scores, jnp.nan)
        first = jnp.argmax(largest > detector.threshold)
        is_new = (alarm_row < 0) & (largest[first] > detector.threshold)
        alarm_row = jnp.where(is_new, state.n_rows + places[first], alarm_row)
        at_alarm = jnp.where(is_new, squares[first].max(axis=0), at_alarm)
        return averages, alarm_row, at_alarm, jax.lax.dynamic_update_slice_in_dim(statistics, largest, index * step, 0)

    start = state.averages, state.row, jnp.zeros_like(baseline.means), jnp.zeros(len(rows), rows.dtype)
    averages, row, at_alarm, statistics = jax.lax.fori_loop(np.int32(0), -(-count // step), take_step, start)
    moved = jnp.where(row != state.row, features.moved(at_alarm), state.moved)
    return State(averages, state.n_rows + count, row, moved), statistics
