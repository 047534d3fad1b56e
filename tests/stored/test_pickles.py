"""What an earlier release pickled opens and works, and what this one pickles names no private layout."""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.stored.objects import OBJECTS, values_of

FILES = {path.stem: pickle.loads(path.read_bytes()) for path in Path(__file__).parent.glob("version_*.pickle")}


def assert_works_as_before(name, stored, expected):
    assert repr(stored)
    for found, own in zip(values_of(name, stored), expected, strict=True):
        np.testing.assert_allclose(found, own, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in FILES for name in FILES[version]])
def test_a_stored_object_gives_the_values_that_it_gave(version, name):
    pickled, expected = FILES[version][name]
    modules = {name for name in sys.modules if "prng" in name}
    assert_works_as_before(name, pickle.loads(pickled), expected)
    assert modules == {name for name in sys.modules if "prng" in name}


@pytest.mark.parametrize("name", OBJECTS)
def test_a_new_pickle_names_only_lasting_modules(name):
    made = OBJECTS[name][0]()
    pickled = pickle.dumps(made)
    texts = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    assert {text for text in texts if text.startswith("kdepjax")} == {"kdepjax._stored"}
    assert not any("prng" in text for text in texts)
    assert_works_as_before(name, pickle.loads(pickled), values_of(name, made))


def test_the_files_of_version_1_are_there():
    assert (len(FILES["version_1"]), len(FILES["version_1_later_classes"])) == (33, 40)


@pytest.mark.parametrize("name", ["table", "conditional"])
def test_a_pickle_opens_before_the_package_is_imported(name):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    done = subprocess.run(
        [sys.executable, "-c", code], input=FILES["version_1"][name][0], capture_output=True, check=True
    )
    assert done.stdout.decode().strip() == type(pickle.loads(FILES["version_1"][name][0])).__name__
