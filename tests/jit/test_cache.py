"""The disk cache never returns stale or damaged machine code."""

import os
import subprocess
import sys

import pytest

KERNEL = """
from latentia.jit.decorators import kernel
from example import steps
from example.constants import OFFSET

@kernel
def evaluate(x):
    return steps.scale_value(x) + OFFSET
"""
STEPS = """
from latentia.jit.decorators import inline

@inline
def scale_value(x):
    return {factor} * x
"""


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "example"
    directory.mkdir()
    (directory / "main.py").write_text(KERNEL)
    (directory / "steps.py").write_text(STEPS.format(factor=2))
    (directory / "constants.py").write_text("OFFSET = 1")
    return directory


def run_kernel(package):
    """Return the kernel's value at 10 in a new process, and the number of cache hits."""
    code = "from example.main import evaluate; print(evaluate(10), sum(evaluate.stats.cache_hits.values()))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package / "cache")}
    output = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=package.parent, env=environment)
    return tuple(map(int, output.split()))


def test_changes_in_other_modules_invalidate_the_cache(package):
    assert run_kernel(package) == (21, 0)
    assert run_kernel(package) == (21, 1)
    (package / "constants.py").write_text("OFFSET = 5")
    assert run_kernel(package) == (25, 0)
    (package / "steps.py").write_text(STEPS.format(factor=3))
    assert run_kernel(package) == (35, 0)


def test_damaged_cache_files_are_rebuilt(package):
    run_kernel(package)
    (path,) = package.rglob("*.nbc")
    content = path.read_bytes()
    for damaged in (b"", content[: len(content) // 2], content[:-100] + bytes(100)):
        path.write_bytes(damaged)
        assert run_kernel(package) == (21, 0)
    assert run_kernel(package) == (21, 1)
