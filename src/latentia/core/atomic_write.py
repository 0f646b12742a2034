"""Atomic replacement of files."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Provide a temporary file that replaces `path` if the `with` block succeeds, and is deleted otherwise.

    Parameters
    ----------
    path : path-like
        File to create or replace. Symbolic links are followed, and permissions are preserved.

    Yields
    ------
    Path
        The path to write to.
    """
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device cannot be replaced.
        yield Path(path)
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the directory {target.parent} does not exist.")
    temporary_path = target.with_name(f".{secrets.token_hex(4)}.{target.name[-60:]}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)
