"""Configuration shared by the tests and by the examples in docstrings."""

import importlib.util
import os
import shutil

import numpy as np
import pytest

import latentia as lt

# Numba reads this on import. Without a GPU or the `cuda` extra, device="cuda" is tested on Numba's simulator.
if importlib.util.find_spec("numba_cuda_mlir") is None or shutil.which("nvidia-smi") is None:
    os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")


@pytest.fixture(autouse=True)
def prepare_docstring_examples(request, doctest_namespace):
    """Run each docstring's examples in an empty directory, with `lt` and `np` imported."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(lt=lt, np=np)
        monkeypatch = request.getfixturevalue("monkeypatch")
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
        monkeypatch.setenv("MPLBACKEND", "Agg")
