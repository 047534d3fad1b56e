"""One column of host data, of any dtype, as numbers or label codes."""

import datetime
import decimal
import hashlib
import numbers
import re
from collections import defaultdict
from typing import Any, NamedTuple

import jax.numpy as jnp
import narwhals as nw
import numpy as np

from kdepjax._inputs.cautions import caution
from kdepjax._numerics.host import library_of

_NUMBER_AS_TEXT = re.compile(r"\s*[-+−]?[$€£]?\s*[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)?\s*[%$€£]?\s*")
_WITH_UNIT_OR_DATE = re.compile(r"\s*([-+−]?[\d.,]+\s?[^\d\s]{1,5}|\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}([ T].*)?)\s*")
_FEW_CLASSES = 12  # so few doses or dates may well be meant as labels
_SHORT_CODE = 3  # in codes of up to so many letters, as in genotypes, capitals matter


class Columns(NamedTuple):
    """Columns of one dtype. `values` has shape (n, k); `missing` marks gaps that `values` cannot show as NaN."""

    values: Any
    are_labels: bool = False
    missing: np.ndarray | None = None
    times: str = ""  # "dates" or "durations", if the values are those in seconds

    def select(self, index: Any) -> "Columns":
        return self._replace(values=self.values[index], missing=None if self.missing is None else self.missing[index])

    def gaps(self) -> np.ndarray:
        return ~np.isfinite(self.values) | (False if self.missing is None else self.missing)


def read_series(series: nw.Series, place: str) -> Columns:
    missing = np.array(series.is_null().to_numpy(), bool)
    # Without its gaps, a nullable integer column converts exactly.
    present = series.drop_nulls()
    if series.dtype == nw.Datetime and getattr(series.dtype, "time_zone", None):
        present = present.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    values = present.to_numpy()
    if values.ndim != 1:
        raise TypeError(f"{place} holds arrays ({series.dtype}); pass them as one array of shape (n, d)")
    categorical = series.dtype in (nw.Categorical, nw.Enum) or (series.dtype == nw.String and not len(values))
    return _with_gaps(_read_labels(values) if categorical else read_column(values, place), missing)


def read_column(values: np.ndarray, place: str) -> Columns:
    """Reads an array of shape (n,). `place` names it in messages."""
    if isinstance(values, np.ma.MaskedArray):
        return _with_gaps(read_column(values.compressed(), place), np.ma.getmaskarray(values))
    kind = values.dtype.kind
    if kind in "biuf":
        return Columns(values[:, None])
    if kind in "Mm":
        if kind == "M":
            values = values - np.datetime64(0, "s")
        return Columns((values / np.timedelta64(1, "s"))[:, None], times="dates" if kind == "M" else "durations")
    if kind not in "OUST":
        raise TypeError(f"{place} has dtype {values.dtype}; only real numbers, dates and labels are supported")
    items = values.tolist()
    missing = np.array([_is_missing(item) for item in items], bool)
    return _with_gaps(
        _read_objects([item for item, gap in zip(items, missing, strict=True) if not gap], place), missing
    )


def _is_missing(item: Any) -> bool:
    if item is None or item is np.ma.masked or type(item).__name__ in ("NAType", "NaTType"):
        return True
    may_be_nan = isinstance(item, float | np.floating | decimal.Decimal | np.datetime64 | np.timedelta64)
    return may_be_nan and bool(item != item)


def _with_gaps(present: Columns, missing: np.ndarray) -> Columns:
    if not missing.any():
        return present
    values, gaps = np.zeros((len(missing), 1), present.values.dtype), missing[:, None].copy()
    values[~missing] = present.values
    if present.missing is not None:
        gaps[~missing] = present.missing
    return present._replace(values=values, missing=gaps)


def _read_objects(items: list[Any], place: str) -> Columns:
    types = set(map(type, items))

    def all_are(*classes: type) -> bool:
        return all(issubclass(found, classes) for found in types)

    if items and all_are(datetime.timedelta, np.timedelta64):  # first, since NumPy's durations count as integers
        return Columns(np.array([_in_seconds(item) for item in items])[:, None], times="durations")
    if any(issubclass(found, np.timedelta64) for found in types):
        raise TypeError(f"{place} holds durations beside other values: convert them all to one kind")
    if items and all(found.__name__ == "Period" for found in types):
        return _read_objects([item.start_time for item in items], place)
    if all_are(numbers.Integral, np.bool_):
        whole = np.array(items)
        return Columns((whole if whole.dtype.kind in "biu" else whole.astype(float))[:, None])
    if all_are(numbers.Real, decimal.Decimal, np.bool_):
        return Columns(np.array(items, float)[:, None])
    if all_are(datetime.date, np.datetime64):
        return read_column(np.array([_without_zone(item) for item in items], "datetime64[us]"), place)
    if not all_are(str, bytes, numbers.Real, np.bool_):
        names = ", ".join(sorted(found.__name__ for found in types))
        raise TypeError(f"{place} holds values of type {names}; only real numbers, dates and labels are supported")
    _warn_of_unlikely_labels(items, place)
    return _read_labels(np.array(items, object))


def _in_seconds(duration: Any) -> float:
    return duration / np.timedelta64(1, "s") if isinstance(duration, np.timedelta64) else duration.total_seconds()


def _without_zone(moment: Any) -> Any:
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(moment, "tzinfo", None) else moment


def _warn_of_unlikely_labels(items: list[Any], place: str) -> None:
    distinct = [str(item) for item in dict.fromkeys(items)]
    numeric = [text for text in distinct if _NUMBER_AS_TEXT.fullmatch(text)]
    measured = [text for text in distinct if _WITH_UNIT_OR_DATE.fullmatch(text)] if len(distinct) > _FEW_CLASSES else []
    spellings = defaultdict(list)
    for text in distinct:
        spellings[text.strip().casefold() if len(text.strip()) > _SHORT_CODE else text.strip()].append(text)
    if 2 * len(numeric) > len(distinct):
        caution(
            f"{place} holds numbers as text, such as {numeric[0]!r}, and is read as labels. "
            "Convert it to numbers, or to a categorical if labels are meant."
        )
    elif 2 * len(measured) > len(distinct):
        caution(
            f"{place} holds dates or measurements as text, such as {measured[0]!r}, and is read as labels. "
            "Convert it to dates or numbers, or to a categorical if labels are meant."
        )
    elif alike := next((texts for texts in spellings.values() if len(texts) > 1), None):
        caution(f"{place} holds {alike[0]!r} and {alike[1]!r}, which are read as two classes. Spell them alike.")


def _read_labels(values: np.ndarray) -> Columns:
    """Codes are hashes, so that samples that are read apart agree on them with no shared vocabulary."""
    items = (read_column(values, "").values[:, 0] if values.dtype.kind in "Mm" else values).tolist()
    codes = {item: label_code(item) for item in set(items)}
    return Columns(np.array([codes[item] for item in items], np.int64)[:, None], are_labels=True)


def as_labels(columns: Columns) -> Columns:
    """Numbers as labels. Codes must be whole, so other numbers are replaced by their ranks."""
    values = columns.values
    if columns.are_labels or not jnp.issubdtype(values.dtype, jnp.floating):
        return columns._replace(are_labels=True)
    library = library_of(values)
    ranks = library.stack([library.searchsorted(library.sort(column), column) for column in values.T], axis=1)
    return Columns(library.where(library.isfinite(values), ranks.astype(values.dtype), np.nan), True, columns.missing)


def label_code(label: Any) -> int:
    if isinstance(label, int | float) and abs(label) < 2**63 and label == int(label):
        return int(label)
    text = label if isinstance(label, bytes) else str(label).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=6).digest())
