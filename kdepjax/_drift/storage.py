"""A monitor's file: one .npz with its arrays, and a JSON record of how they fit together. Nothing is pickled."""

import dataclasses
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kdepjax._drift.baseline import Baseline, Periods
from kdepjax._drift.batch import Margins
from kdepjax._drift.features import RowFeatures
from kdepjax._drift.schema import Column, Schema
from kdepjax._drift.stream import Detector, State
from kdepjax._numerics.pytree import Pytree
from kdepjax._scores.features import ColumnFeatures
from kdepjax._scores.numbers import InterpolatedScores
from kdepjax.kernels._band_pass import BandPass

FORMAT, VERSION = "kdepjax.Monitor", 1
# The file knows these by name. A change to their attributes, or to what those mean, needs a new version.
_PARTS = Baseline, BandPass, Column, ColumnFeatures, Detector, InterpolatedScores, Margins, Periods, RowFeatures
CLASSES: dict[str, Any] = {own.__name__: own for own in (*_PARTS, Schema, State)}
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, NotImplementedError, RuntimeError


def save(attributes: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """The new file takes the place of an old one only once it is whole."""
    arrays: dict[str, Any] = {}
    record = {name: _record_of(value, name, arrays) for name, value in attributes.items()}
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):  # the rows in it stay as private as they were
                shutil.copymode(target, draft)
            np.savez_compressed(file, format=FORMAT, version=VERSION, record=json.dumps(record), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                is_ours = "format" in arrays and str(arrays["format"]) == FORMAT
                if is_ours and (version := int(arrays["version"])) <= VERSION:
                    return {name: _rebuilt(own, arrays) for name, own in json.loads(str(arrays["record"])).items()}
        except (*_DAMAGE, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged, or was not written by Monitor.save: {error}") from error
    if is_ours:
        raise ValueError(
            f"{path} has format version {version}, and this kdepjax reads up to {VERSION}: upgrade kdepjax"
        )
    raise ValueError(f"{path} holds no monitor: it was not written by Monitor.save")


def _record_of(value: Any, place: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        arrays[place] = np.asarray(value)
        return {"array": place}
    if type(value) in CLASSES.values():
        if isinstance(value, Schema):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        else:
            fields = value._attributes() if isinstance(value, Pytree) else value._asdict()
        own = {name: _record_of(field, f"{place}.{name}", arrays) for name, field in fields.items()}
        return {"class": type(value).__name__, "fields": own}
    return [_record_of(own, place, arrays) for own in value] if isinstance(value, tuple) else value


def _rebuilt(record: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(record, dict):
        return tuple(_rebuilt(own, arrays) for own in record) if isinstance(record, list) else record
    if "array" in record:
        return jax.device_put(arrays[record["array"]])
    cls, fields = CLASSES[record["class"]], {name: _rebuilt(own, arrays) for name, own in record["fields"].items()}
    return cls._holding(**fields) if issubclass(cls, Pytree) else cls(**fields)
