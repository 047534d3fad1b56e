"""docs/api.md pins the public names and signatures. Add to it freely; changing or removing a line breaks users."""

import inspect
import re
from pathlib import Path

import pytest

import kdepjax as kd

MODULES = [
    kd,
    kd.kernels,
    kd.operators,
    kd.selection,
    kd.datasets,
    kd.plot,
]
MODULES += [getattr(kd.interop, name) for name in kd.interop.__all__]
PUBLIC = {
    f"{module.__name__.replace('kdepjax', 'kd')}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text(encoding="utf-8")


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return name + str(inspect.Signature(bare))


def lines_of(name, value):
    """A function's signature; or a kernel's; or for another class, its name and its methods' signatures."""
    if not inspect.isclass(value):
        return [signature(name, value)]
    if name.startswith("kd.interop."):  # its other methods are those of the library that it serves
        return [signature(name, value.__init__)]
    if issubclass(value, kd.kernels.Kernel) and value is not kd.kernels.Kernel:
        return [name + "()" if value.__init__ is object.__init__ else signature(name, value.__init__)]
    methods = inspect.getmembers(value, lambda own: inspect.isfunction(own) or inspect.ismethod(own))
    return [name, *(signature(f"{name}.{own}", method) for own, method in methods if not own.startswith("_"))]


def test_the_page_lists_exactly_the_public_signatures():
    listed = {" ".join(entry.split()) for entry in re.findall(r"^kd\..*(?:\n  .*)*", PAGE, re.MULTILINE)}
    assert listed == {line for name, value in PUBLIC.items() for line in lines_of(name, value)}


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isfunction(value)])
def test_every_public_function_has_an_example(name):
    assert ">>> " in PUBLIC[name].__doc__


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isclass(value)])
def test_every_public_class_shows_its_source(name):
    assert f"class {PUBLIC[name].__name__}(" in inspect.getsource(PUBLIC[name])
