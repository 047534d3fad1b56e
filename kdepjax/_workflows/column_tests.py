"""Many conditional independence tests between the columns of one table."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from kdepjax._inference.conditional.residuals import Conditioner
from kdepjax._inference.conditional.test import (
    FEWEST_ROWS,
    conditional_independence_test,
    features_of,
    plain_side,
    residual_sides,
    verdict_on,
)
from kdepjax._inputs.labels import Labels
from kdepjax._inputs.options import as_key, warn
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.table import Table
from kdepjax._runtime import core

_PADDED_ROWS = 4000  # up to here, a program for a new width of z costs more than computing on padding


class Query(NamedTuple):
    """Is column x independent of column y, given some others?"""

    x: int
    y: int
    given: tuple[int, ...]


class ColumnTests:
    """Keys, and the order of a test's arguments, follow the columns' contents and not their places in the table."""

    def __init__(self, table: Table, key: Any, test: Callable[..., Any] | None) -> None:
        if test is not None and not callable(test):
            raise TypeError(f"test must be a function (x, y, z, *, key), such as kd.fisher_z_test; got {test!r}")
        self.table, self.test = table, None if test is conditional_independence_test else test
        self.key = as_key(key, None if self.test else "the default conditional test")
        self.fingerprints = [_fingerprint(table, column) for column in range(len(table.names))]
        self._features = lru_cache(4 * len(table.names))(self._features_of)

    def warn_of_copies(self) -> None:
        if self.test is not None and not getattr(self.test, "__module__", "").startswith("kdepjax"):
            return
        for column, fingerprint in enumerate(self.fingerprints):
            first, given = self.fingerprints.index(fingerprint), self.table.given[column]
            if first < column and np.any(given != given[0]):
                a, b = self.table.names[first], self.table.names[column]
                warn(f"columns {a!r} and {b!r} determine each other, so each hides the other's edges: drop one")

    def order(self, column: int) -> tuple[bytes, str]:
        return self.fingerprints[column], str(self.table.names[column])

    def pvalues(self, queries: Sequence[Query]) -> Iterator[tuple[Query, float]]:
        """In no particular order."""
        for query, pvalue in self._by_default_test(queries) if self.test is None else self._by_users_test(queries):
            if not 0 <= pvalue <= 1:
                raise ValueError(f"{self._describe(query)}, the p-value is {pvalue}")
            yield query, pvalue

    def _by_users_test(self, queries: Sequence[Query]) -> Iterator[tuple[Query, float]]:
        assert self.test is not None
        for query in queries:
            (x, y), given, rows = (
                sorted(query[:2], key=self.order),
                sorted(query.given, key=self.order),
                self._rows(query),
            )
            data = self._as_given([x], rows), self._as_given([y], rows), self._as_given(given, rows, flat=False)
            try:
                pvalue = _pvalue_of(self.test(*data, key=self._key_of([x, y, *given])))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{self._describe(Query(x, y, query.given))}: {error}") from error
            yield query, pvalue

    def _by_default_test(self, queries: Sequence[Query]) -> Iterator[tuple[Query, float]]:
        """Tests with the same z share its preparation, and each column's regression on it."""
        batches = defaultdict(list)
        for query in queries:
            if len(own := self._rows(query)) < FEWEST_ROWS:
                raise ValueError(
                    f"{self._describe(query)}, {FEWEST_ROWS} complete rows are needed; there are {len(own)}"
                )
            batches[frozenset(query.given), own.tobytes()].append(query)
        for (given, rows), batch in batches.items():
            columns = list({column for query in batch for column in query[:2]})
            features = [self._features(column, rows) for column in columns]
            z = self._padded(sorted(given, key=self.order), np.frombuffer(rows, int))
            if given:
                conditioner = Conditioner.of(z, self._key_of(sorted(given, key=self.order)))
                sides, scores = residual_sides(conditioner, features), conditioner.scores
            else:
                sides, scores = [plain_side(*own) for own in features], z.parts[0].T
            side_of = dict(zip(columns, sides, strict=True))
            pairs = (sorted(query[:2], key=self.order) for query in batch)
            verdicts = [verdict_on(side_of[x], side_of[y], scores) for x, y in pairs]
            yield from zip(batch, (float(verdict.pvalue) for verdict in verdicts), strict=True)

    def _features_of(self, column: int, rows: bytes) -> Any:
        return features_of(self.table.sample.columns([column])[np.frombuffer(rows, int)])

    def _padded(self, given: list[int], rows: np.ndarray) -> Sample:
        """z with its labels first, and constant columns up to one of a few widths."""
        z = self.table.sample.columns(sorted(given, key=lambda c: c not in self.table.sample.label_columns))[rows]
        width = max(len(given), 1) if len(rows) > _PADDED_ROWS and len(given) < 5 else 3 * max(-(-len(given) // 3), 1)
        return Sample([np.pad(part, ((0, 0), (0, width - z.width))) for part in z.parts], (width,), z.label_columns)

    def _rows(self, query: Query) -> np.ndarray:
        if self.table.present is None:
            return np.arange(len(self.table.sample))
        return np.flatnonzero(self.table.present[[query.x, query.y, *query.given]].all(axis=0))

    def _as_given(self, columns: list[int], rows: np.ndarray, flat: bool = True) -> Any:
        if not columns:
            return None
        sample = self.table.sample.columns(columns)
        if sample.label_columns and sample.number_columns:
            return sample[rows]
        values = [self.table.given[column][rows] for column in columns]
        if sample.label_columns:
            values = [np.unique(codes, return_inverse=True)[1] for codes in values]
        else:
            values = [own if own.dtype.kind == "f" else own.astype(float) for own in values]
        array = values[0] if flat else np.column_stack(values)
        return Labels(array, None) if sample.label_columns else array

    def _key_of(self, columns: list[int]) -> Any:
        digest = hashlib.blake2b(b"".join(self.fingerprints[column] for column in columns), digest_size=4).digest()
        return None if self.key is None else _folded_in(self.key, np.uint32(int.from_bytes(digest)))

    def _describe(self, query: Query) -> str:
        x, y, *given = (self.table.names[column] for column in (query.x, query.y, *query.given))
        return f"testing x = {x!r} against y = {y!r}" + f" given z = {given}" * bool(given)


@core
def _folded_in(key: jax.Array, number: np.uint32) -> jax.Array:
    return jax.random.fold_in(key, number)


def _pvalue_of(result: Any) -> float:
    pvalue = np.asarray(getattr(result, "pvalue", result))
    if pvalue.size != 1 or pvalue.dtype.kind not in "fiu":
        raise TypeError(f"test must return a TestResult or one p-value, got {result!r}")
    return float(pvalue.item())


def _fingerprint(table: Table, column: int) -> bytes:
    """Of the column's ranks, or of its classes by first appearance: units and names do not change it."""
    values = table.given[column] if table.present is None else table.given[column][table.present[column]]
    _, first, ranks = np.unique(values, return_index=True, return_inverse=True)
    codes = first[ranks] if column in table.sample.label_columns else ranks
    return hashlib.blake2b(codes.astype("<i8").tobytes(), digest_size=8).digest()
