"""`help()` must be enough to use every public name."""

import ast
import doctest
import inspect
from collections import defaultdict
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import dmlx
from dmlx import names


def public_objects():
    for name in names.PUBLIC:
        value = getattr(dmlx, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        else:
            yield name, value


PUBLIC = dict(public_objects())
for_public_names = pytest.mark.parametrize("name", PUBLIC)


def own_methods(owner):
    """The public methods that dmlx defines, not those that scikit-learn's base classes add."""
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if not name.startswith("_") and method.__module__.startswith("dmlx."):
            yield name, method


def parameters_of(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def documented_parameters(docstring):
    entries = NumpyDocString(docstring)["Parameters"]
    return [name.strip(" *") for entry in entries if entry.desc for name in entry.name.split(",")]


@for_public_names
def test_the_docstring_describes_every_parameter_and_the_result(name):
    value = PUBLIC[name]
    docstring = inspect.cleandoc(value.__doc__ or "")
    sections = NumpyDocString(docstring)
    assert sections["Summary"]
    assert "\n$" not in docstring, "a placeholder needs @fill_docstring()"
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    if value is not dmlx.Table:  # users get tables from functions
        assert documented_parameters(docstring) == parameters_of(value)
    if name in names.ESTIMATORS:
        assert sections["Attributes"]
    if inspect.isfunction(value) and inspect.signature(value).return_annotation not in (None, "None"):
        assert sections["Returns"]
    assert sections["Examples"]


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isclass(value)])
def test_every_public_method_has_a_docstring(name):
    for method_name, method in own_methods(PUBLIC[name]):
        docstring = inspect.getdoc(getattr(PUBLIC[name], method_name))
        assert docstring, method_name
        if method_name == "fit":
            assert documented_parameters(docstring) == parameters_of(method)


@for_public_names
def test_the_example_runs_and_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", {}, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert runner.run(example).failed == 0


def test_no_two_classes_have_the_same_name():
    places = defaultdict(list)
    for path in Path(dmlx.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.parent.name}/{path.name}")
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
