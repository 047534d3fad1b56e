"""For the tests and the examples alike."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests run in parallel, and idle BLAS threads spin

import matplotlib
import matplotlib.pyplot as plt
import pytest

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
