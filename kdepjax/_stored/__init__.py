"""What users store, and the migrations that open it.

An object is pickled under its class's bare name, so files may move freely. Every class that a result, kernel, operator
or monitor holds must be listed here, and its attributes must keep their names and meanings.
"""

import copyreg
import sys
from types import ModuleType
from typing import Any

# Version 1 named each class by a module. These are the modules that it knew, with their classes.
_VERSION_1 = {
    "_inference.classifier": "ClassifierResult",
    "_inference.conditional": "ConditionalResult",
    "_inference.scorer": "Scorer apply_towers",
    "_inputs.encoding": "Encoding",
    "_inputs.labels": "IndexedCodes Labels",
    "_inputs.sample": "Sample",
    "_inputs.user_function": "_Snapshot",
    "_measures.embeddings": "HSICWitness",
    "_measures.intervals": "Interval",
    "_nulls.laws": "Cauchy ChiSquareMixture Gamma HalfNormal Normal PartlyKept Resampled",
    "_nulls.result": "TestResult",
    "_workflows.graph": "CausalGraph Conflict",
    "_workflows.pairwise": "DependenceTable",
    "_workflows.simulation": "Study",
    "kernels._band_pass": "BandPass",
    "kernels._base": "OnColumns Product Scaled Sum",
    "kernels._deep": "Deep",
    "kernels._discrete": "Delta Precomputed",
    "kernels._distance": "Distance",
    "kernels._dot_product": "Exponential Linear Polynomial",
    "kernels._features": "Nystrom RandomFourier _Anchored",
    "kernels._joint": "Joint",
    "kernels._nystrom": "Basis",
    "kernels._radial": "Gaussian Laplace Matern RationalQuadratic",
    "operators._function": "RKHSFunction",
    "operators._operator": "Operator",
    "operators._regression": "ConditionalMean RidgePredictor _Regression",
    "selection._search": "Selection",
}
_RENAMED = {"PartlyKept": "PartlyResampled"}
MONITOR_PARTS = (
    "Baseline BandPass Column ColumnFeatures Detector Fences InterpolatedScores Margins Periods RowFeatures Schema "
    "State"
)
_LATER = (
    "Alarm Balance ChangePoints Comparison Components FeatureSelection GapsOf LagProfile ModelResult ModelScores "
    "Monitor One Paths"
)

CLASSES: dict[str, Any] = {}


def register() -> None:
    """Finds the classes once the package is imported, and lets `pickle` find them under their earlier modules too."""
    names = {_RENAMED.get(name, name) for name in " ".join([*_VERSION_1.values(), MONITOR_PARTS, _LATER]).split()}
    for module in [module for name, module in sys.modules.copy().items() if name.startswith("kdepjax.")]:
        CLASSES.update({k: v for k, v in vars(module).items() if k in names and v.__module__ == module.__name__})
    globals().update(CLASSES)  # the later part of version 1 named private classes by this module
    for stored in CLASSES.values():
        if isinstance(stored, type):
            copyreg.pickle(stored, _reduced)
        else:
            stored.__module__ = __name__
    for place, listed in _VERSION_1.items():
        folder = f"kdepjax.{place.partition('.')[0]}"  # pickle imports it first, in a process without kdepjax
        vars(sys.modules.setdefault(folder, ModuleType(folder))).setdefault("__path__", [])
        module = sys.modules.setdefault(f"kdepjax.{place}", ModuleType(f"kdepjax.{place}"))
        vars(module).update({name: CLASSES[_RENAMED.get(name, name)] for name in listed.split()})


def blank(name: str, *arguments: Any) -> Any:
    """An object that is yet to get its attributes. Pickles name this function."""
    return CLASSES[name].__new__(CLASSES[name], *arguments)


def _reduced(stored: Any) -> tuple[Any, ...]:
    _, (_, *arguments), *state = stored.__reduce_ex__(2)
    return blank, (type(stored).__name__, *arguments), *state
