"""An exact test for a series of a few events, on which no score can grow beyond the root of their number."""

from typing import Any

import jax
import numpy as np

from kdepjax._inputs.reading import Reading
from kdepjax._numerics.host import library_of, to_host
from kdepjax._tests.conditional.test import ConditionalResult

_MOST_EVENTS = 12  # with more, the conditional test itself can go below 0.001
_ROWS_PER_EVENT = 8
_MOST_COLUMNS = 64
_SHARE = 0.1  # of the level
_REMARKABLE = 0.05  # if what is given stands out at the events with this p-value, it may explain them


def with_rare_events(result: ConditionalResult, reading: Reading) -> ConditionalResult:
    """Joins in whether y is among its highest or lowest values at the events of x, if z says nothing about those."""
    if max(sample.width for sample in reading.samples) > _MOST_COLUMNS:
        return result
    (x, y, z), found = (to_host(sample.parts[0]).T for sample in reading.samples), to_host(result.pvalue)
    xp, n = library_of(x, y, z, found), x.shape[1]
    x, y, z = (values if xp is np else jax.lax.stop_gradient(values) for values in (x, y, z))
    events = x != xp.sort(x, axis=1)[:, n // 2, None]
    are_rare = events.any(axis=1) & (events.sum(axis=1) <= min(_MOST_EVENTS, n // _ROWS_PER_EVENT))
    if xp is np and not are_rare.any():
        return result
    pvalues = xp.where(are_rare[:, None], _coincidences(events, xp.vstack([y, z])), 1)
    can_test = are_rare.any() & (
        pvalues[:, len(y) :].min() * len(z) > _REMARKABLE / are_rare.sum().clip(1).astype(x.dtype)
    )
    of_events = pvalues[:, : len(y)].min() * len(y) * are_rare.sum().astype(x.dtype)
    joined = xp.clip(xp.minimum(found / (1 - _SHARE), of_events / _SHARE), np.finfo(found.dtype).tiny, 1)
    pvalue = xp.where(can_test, joined, found).astype(found.dtype)
    pvalue, statistic = jax.device_put([pvalue, abs(xp.log(pvalue))], None if xp is not np else result.pvalue.sharding)
    return result._replace(pvalue=pvalue, statistic=statistic)


def _coincidences(events: Any, values: Any) -> Any:
    """Shape (series of events, columns). That j of k events fall on the r highest of n values has a chance of at most
    C(k, j)·C(r, j)/C(n, j). Bonferroni's rule joins every j, and the lowest values too.
    """
    xp, n = library_of(events, values), events.shape[1]
    places, orders = xp.argsort(~events, axis=1)[:, :_MOST_EVENTS], np.arange(min(_MOST_EVENTS, n), dtype=values.dtype)
    count = events.sum(axis=1, keepdims=True).astype(values.dtype)
    both = xp.stack([values, -values])
    ranks = xp.sum(both[:, :, None, None] >= both[:, :, places, None], axis=-1, dtype=values.dtype)
    ranks = xp.sort(xp.where(orders < count, ranks, n), axis=-1)
    # Along the last axis run the j factors of each chance.
    factors = (ranks[..., None] - orders) / (n - orders) * (count[..., None] - orders) / (orders + 1)
    chances = xp.prod(xp.where(orders <= orders[:, None], factors, 1), axis=-1)
    return xp.minimum(2 * count * xp.where(orders < count, chances, 1).min(axis=(0, 3)).T, 1)
