"""Ranks conditioning sets by an additive model, at no cost per row, so that only the promising ones need a test."""

import numpy as np

from kdepjax._tables.column_pairs import columns_of
from kdepjax._tables.column_tests import Query
from kdepjax._tables.table import Table

_TARGETS = 3  # features of x and of y
_PLAUSIBLE = 27.877  # χ² with _TARGETS² degrees of freedom exceeds this once in 1,000 times
_MOST_TRIED = 3
_ALWAYS_TRIED_SIZE = 2
_BATCH = 256


class Screen:
    def __init__(self, table: Table) -> None:
        features = np.asarray(columns_of(table.sample, table.present, table.gaps_are_values).features, np.float64)
        _, self.rank, self.n = features.shape
        flat = features.reshape(-1, self.n)
        norms = np.linalg.norm(features, axis=2, keepdims=True)
        flat = flat / np.where(norms > 1e-3 * norms[:, :1], norms, np.inf).reshape(-1, 1)
        self.correlations = flat @ flat.T + 1e-6 * np.eye(len(flat))
        self.last_tried: dict[tuple[int, int], float] = {}

    def shortlist(self, queries: list[Query]) -> list[Query]:
        """Of the sets of one size for one edge, the best few that look separating; or else the best, if it is new."""
        batches = (queries[start : start + _BATCH] for start in range(0, len(queries), _BATCH))
        statistics, edge = np.concatenate(list(map(self._statistics, batches))), queries[0][:2]
        best = np.argsort(statistics.round(3), kind="stable")[:_MOST_TRIED]
        explains_more = statistics[best[0]] < self.last_tried.get(edge, np.inf) / 2
        chosen = best[statistics[best] < _PLAUSIBLE]
        if not len(chosen) and (explains_more or len(queries[0].given) <= _ALWAYS_TRIED_SIZE):
            chosen = best[:1]
        if len(chosen):
            self.last_tried[edge] = statistics[best[0]]
        return [queries[at] for at in chosen]

    def _statistics(self, queries: list[Query]) -> np.ndarray:
        """n times the squared canonical correlations of what the given columns leave of x's and y's features."""
        columns = np.array([(*query.given, query.x, query.y) for query in queries])[..., None] * self.rank
        parts = columns[:, :-2] + np.arange(self.rank), columns[:, -2:] + np.arange(_TARGETS)
        at = np.hstack([part.reshape(len(queries), -1) for part in parts])
        of_y = np.linalg.cholesky(self.correlations[at[:, :, None], at[:, None]])[:, -_TARGETS:, -2 * _TARGETS :]
        on_x = of_y[:, :, :_TARGETS]
        return self.n * np.sum(on_x * np.linalg.solve(of_y @ of_y.mT, on_x), axis=(1, 2))
