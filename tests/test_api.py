import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import latentia as lt


def test_reference_lists_exactly_the_public_names():
    pages = (Path(__file__).parents[1] / "docs" / "reference").glob("*.rst")
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert sorted(re.findall(r"^\.\. auto\w+:: (\w+)(?:\(\))?$", text, re.MULTILINE)) == sorted(lt.__all__)


def test_changelog_starts_with_current_version():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"^## (\d\S*)", changelog, re.MULTILINE)[1] == lt.__version__


def test_sklearn_module_names_its_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "latentia.sklearn", raising=False)
    with pytest.raises(ImportError, match=r"latentia\[sklearn\]"):
        importlib.import_module("latentia.sklearn")


def test_small_hmm_fit_imports_no_optional_subsystem():
    code = "import sys, latentia as lt; lt.fit(lt.HMM(2, lt.Poisson()), [0, 1, 9, 8] * 9); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    subsystems = "backends.cuda", "inference.particles", "jit.tracing", "models.continuous", "reporting", "io.files"
    prefixes = (*(f"latentia.{name}" for name in subsystems), "duckdb", "matplotlib", "pandas", "scipy.stats")
    assert [name for name in modules if name.startswith(prefixes)] == []
