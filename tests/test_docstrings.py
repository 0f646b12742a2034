"""Every public definition has a numpydoc docstring that agrees with its signature."""

import ast
import re
from pathlib import Path

import pytest

import latentia as lt

SOURCE_DIRECTORY = Path(lt.__file__).parent
# An override inherits its docstring, and a command's docstring is its --help text.
EXEMPT_DECORATORS = re.compile(r"\b(override|overload|setter|register|command|callback)\b")


def iterate_public_definitions(parent):
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield node
            if isinstance(node, ast.ClassDef):
                yield from iterate_public_definitions(node)


def list_argument_names(node):
    if isinstance(node, ast.ClassDef):
        constructors = [child for child in node.body if getattr(child, "name", "") == "__init__"]
        return list_argument_names(constructors[-1]) if constructors else []
    names = [argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)]
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def iterate_violations(node):
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if EXEMPT_DECORATORS.search(decorators):
        return
    if not (docstring := ast.get_docstring(node)):
        yield "no docstring"
        return
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^[\w ]+\n-{3,}$|\Z)", docstring, re.DOTALL | re.MULTILINE)
    documented = re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", section[1], re.MULTILINE))) if section else []
    if undocumented := [name for name in list_argument_names(node) if name not in documented]:
        yield f"Parameters lacks {', '.join(undocumented)}"
    returns_value = getattr(node, "returns", None) and ast.unparse(node.returns) not in ("None", "NoReturn")
    if returns_value and "property" not in decorators and not re.search(r"^(Returns|Yields)\n-+$", docstring, re.M):
        yield "no Returns section"


def list_violations(path):
    definitions = iterate_public_definitions(ast.parse(path.read_text(encoding="utf-8")))
    return [f"{path}:{node.lineno} {node.name}: {text}" for node in definitions for text in iterate_violations(node)]


def test_public_definitions_document_parameters_and_results():
    assert [text for path in sorted(SOURCE_DIRECTORY.rglob("*.py")) for text in list_violations(path)] == []


@pytest.mark.parametrize("name", lt.__all__)
def test_entry_points_have_examples(name):
    value = getattr(lt, name)
    is_exception = isinstance(value, type) and issubclass(value, BaseException)
    assert ("" if is_exception else "Examples\n") in value.__doc__
