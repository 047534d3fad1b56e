"""For the tests and the examples alike."""

import gc
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests run in parallel, and idle BLAS threads spin

import matplotlib
import matplotlib.pyplot as plt
import pytest

matplotlib.use("agg")
gc.set_threshold(50_000, 20, 100)  # tracing makes millions of objects, and the default collector walks them all often


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
