"""The names under which objects are pickled, which stay the same wherever their classes move.

A public class is pickled under its public module. Every other class that a result, kernel or operator holds is
pickled under this one, so it must be listed here or in a monitor's file, and its attributes must keep their names and
meanings.
"""

import sys
from types import ModuleType

from kdepjax._drift import storage
from kdepjax._inference.classifier import ClassifierResult
from kdepjax._inference.conditional.test import ConditionalResult
from kdepjax._inference.scorer import Encoding, Scorer, apply_towers
from kdepjax._inputs.gaps import GapsOf
from kdepjax._inputs.labels import IndexedCodes, Labels
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.user_function import _Snapshot
from kdepjax._measures.embeddings import HSICWitness
from kdepjax._nulls.laws import Cauchy, ChiSquareMixture, Gamma, HalfNormal, Normal, PartlyResampled, Resampled
from kdepjax._workflows.graph import Conflict
from kdepjax.kernels._band_pass import BandPass
from kdepjax.kernels._base import OnColumns, Product, Scaled, Sum
from kdepjax.kernels._composite import Deep, Joint
from kdepjax.kernels._features import Nystrom, RandomFourier, _Anchored
from kdepjax.kernels._nystrom import Basis
from kdepjax.operators._regression import ConditionalMean, RidgePredictor, _Regression

globals().update(storage.CLASSES)
_RESULTS = ClassifierResult, ConditionalResult, Conflict, Encoding, Scorer, apply_towers, _Snapshot
_LAWS = Cauchy, ChiSquareMixture, Gamma, HalfNormal, Normal, PartlyResampled, Resampled
_KERNELS = BandPass, Joint, Nystrom, OnColumns, Product, RandomFourier, Scaled, Sum, _Anchored
_FUNCTIONS = Basis, ConditionalMean, HSICWitness, RidgePredictor, _Regression
_DATA = GapsOf, IndexedCodes, Labels, Sample

# Version 1 pickled each class under the module that defined it. These are the ones that have moved or been renamed.
_MOVED: dict[str, dict[str, type]] = {
    "kdepjax._inference.conditional": {"ConditionalResult": ConditionalResult},
    "kdepjax._inputs.encoding": {"Encoding": Encoding},
    "kdepjax._nulls.laws": {"PartlyKept": PartlyResampled},
    "kdepjax.kernels._deep": {"Deep": Deep},
    "kdepjax.kernels._joint": {"Joint": Joint},
}


def name_classes(*public_modules: str) -> None:
    """Gives each class its lasting name, and lets `pickle` find it under that of version 1 too."""
    for private in (*_RESULTS, *_LAWS, *_KERNELS, *_FUNCTIONS, *_DATA, *storage.CLASSES.values()):
        private.__module__ = __name__
    for module in map(sys.modules.__getitem__, public_modules):
        for public in (getattr(module, name) for name in module.__all__):
            if isinstance(public, type):
                public.__module__ = module.__name__
    for name, classes in _MOVED.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(classes)
