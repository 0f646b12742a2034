import ast
import re
from pathlib import Path

import pytest
from typer.main import get_command

import latentia as lt
from latentia.cli import app
from latentia.cli.messages import FLAG_NAMES, render_message
from latentia.core.messages import Option


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Option("skip_footer", 1), "--skip-footer 1"),
        (Option("time", code="lt.Data(table, time=...)"), "--time"),
        (Option("date_format", "%d %b %Y"), "--date-format '%d %b %Y'"),
        (Option("header", True), "--header"),
        (Option("header", False), "--no-header"),
        (Option("missing", [-999, "M"]), "--missing=-999,M"),
        (Option("missing", []), "--missing=''"),
        (Option("emission", "ZeroInflatedGamma", code="lt.ZeroInflated(lt.Gamma())"), "--emission zero-inflated-gamma"),
        (Option("fixed", "means"), 'fixed="means"'),
    ],
)
def test_option_is_rendered_as_its_flag_if_it_has_one(option, expected):
    assert render_message(t"Pass {option}.") == f"Pass {expected}."


def test_parameter_is_rendered_as_a_flag_and_user_text_is_unchanged():
    column = "max_iter=3"
    actual = render_message(t"{'max_iter':parameter} and {column:column} in {'time=1.csv'}")
    assert actual == '--max-iter and "max_iter=3" in time=1.csv'


def test_every_rendered_flag_exists():
    commands = get_command(app).commands.values()
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts}
    assert {render_message(t"{Option(name)}") for name in FLAG_NAMES} <= flags


def test_row_numbering_is_explained_only_for_errors_about_a_row(run_cli, model):
    Path("invalid.csv").write_text("y\n1\ninf\n")
    assert "at row 1" in (message := run_cli("decode model.json invalid.csv", 2).stderr)
    assert "Rows count from 0" in message
    assert "Rows count" not in run_cli("decode model.json rows.csv --columns 'row 1'", 2).stderr


def iterate_literal_strings(node):
    """Yield the string constants below a node, except docstrings and the arguments of `Option`."""
    is_option = isinstance(node, ast.Call) and ast.unparse(node.func) == "Option"
    if is_option or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from iterate_literal_strings(child)


def test_messages_suggest_arguments_that_have_flags_only_through_options():
    keyword_argument = re.compile(rf"(?<![\w-])({'|'.join(FLAG_NAMES)})=")
    source_directory = Path(lt.__file__).parent
    # The command line has its own NAME=VALUE syntax, and passes no arguments to plots.
    paths = [
        path
        for path in sorted(source_directory.rglob("*.py"))
        if path.relative_to(source_directory).parts[0] not in ("cli", "reporting")
    ]
    violations = [
        f"{path}:{node.lineno} {node.value}"
        for path in paths
        for node in iterate_literal_strings(ast.parse(path.read_text(encoding="utf-8")))
        if keyword_argument.search(node.value)
    ]
    assert violations == []
