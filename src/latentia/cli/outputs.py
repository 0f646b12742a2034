"""Output of results. Each destination is validated before the computation starts, and written atomically."""

import gzip
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import numpy as np

from latentia.cli.messages import print_message
from latentia.cli.options import OutputOptions
from latentia.core.atomic_write import replace_atomically
from latentia.core.errors import LatentiaError
from latentia.data.tables import Table
from latentia.io.files import parquet_files, writing

_FORMATS_BY_SUFFIX = {"": "csv", "txt": "csv", "pq": "parquet", "ndjson": "jsonl"}


def validate_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Reject an output that is not writable, or that would overwrite an input or another output.

    Parameters
    ----------
    outputs, inputs : iterable of Path, str or None
        Paths of the command. None is ignored, and "-" is a standard stream.
    """
    input_paths, resolved_outputs = [path for path in inputs if path is not None], set[Path]()
    for path in outputs:
        if path is None or str(path) == "-":
            continue
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # Raises OSError for a loop of symbolic links, which `resolve` does not.
        resolved = path.resolve()
        if resolved.is_dir():
            raise LatentiaError(f"Cannot write {path}: it is a directory. Name a file.")
        if path.exists() and not path.is_file():  # A pipe or a device.
            continue
        if not resolved.parent.is_dir():
            raise LatentiaError(f"Cannot write {path}: the directory {resolved.parent} does not exist.")
        if any(_overlaps_input(resolved, input_path) for input_path in input_paths):
            raise LatentiaError(f"Cannot write {path}: it is an input, and would be overwritten. Choose another name.")
        if resolved in resolved_outputs:
            raise LatentiaError(f"Two outputs are both {path}. Give them different names.")
        if not os.access(resolved.parent, os.W_OK) or (resolved.exists() and not os.access(resolved, os.W_OK)):
            raise LatentiaError(f"Cannot write {path}: permission denied.")
        resolved_outputs.add(resolved)


def resolve_format(options: OutputOptions) -> str:
    """Determine and validate the output format.

    Parameters
    ----------
    options : OutputOptions
        Options of the command.

    Returns
    -------
    str
        The value of `--format`, or else the format that `--json` or the extension of `--out` implies.
    """
    suffix = Path(str(options.out or "").lower().removesuffix(".gz")).suffix[1:]
    output_format = options.format or ("json" if options.json else _FORMATS_BY_SUFFIX.get(suffix, suffix))
    if output_format not in writing.FORMATS:
        raise LatentiaError(
            f'Cannot write "{output_format}". Choose {", ".join(writing.FORMATS)} as the extension or --format.'
        )
    if output_format == "parquet" and _is_gzip(options):
        raise LatentiaError(f"Parquet is compressed already, so remove .gz from {options.out}.")
    if output_format == "parquet" and options.is_stdout and sys.stdout.isatty():
        raise LatentiaError("Cannot write Parquet to a terminal. Add --out.")
    return output_format


def write_table(options: OutputOptions, chunks: Iterable[Mapping[str, object]], table: Table | None = None) -> None:
    """Write a table of results.

    Parameters
    ----------
    options : OutputOptions
        Destination and format.
    chunks : iterable of mapping
        Result columns, for consecutive ranges of rows.
    table : Table, optional
        Input whose columns precede the results.
    """
    with _stage_output(options) as path:
        writing.write_results(
            path, resolve_format(options), cast(Iterable[writing.Chunk], chunks), table, _is_gzip(options)
        )


def write_metrics(options: OutputOptions, metrics: Mapping[str, float]) -> None:
    """Write named numbers as one JSON object or, in other formats, as a table of one row.

    Parameters
    ----------
    options : OutputOptions
        Destination and format.
    metrics : mapping of str to float
        Values by name.
    """
    if resolve_format(options) != "json":
        write_table(options, [{name: [value] for name, value in metrics.items()}])
        return
    content = f"{format_json(metrics)}\n".encode()
    with _stage_output(options) as path:
        path.write_bytes(gzip.compress(content) if _is_gzip(options) else content)


def format_json(value: object) -> str:
    """Serialize a value as strict JSON.

    Parameters
    ----------
    value : object
        Nested dictionaries, lists, tuples, arrays and scalars.

    Returns
    -------
    str
        One line, in which NaN and infinities are null.
    """
    return json.dumps(_to_json_value(value))


def _to_json_value(value: object) -> object:
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _overlaps_input(output: Path, input_path: Path | str) -> bool:
    """Return whether `output` is the input, or is or would become one of the Parquet files of an input directory."""
    with suppress(OSError):
        if input_path == "-":
            return os.path.samestat(output.stat(), os.fstat(sys.stdin.fileno()))
        if not (path := Path(os.path.expanduser(input_path))).is_dir():
            return output.samefile(path)
        is_inside = output.suffix.lower() in parquet_files.SUFFIXES and output.is_relative_to(path.resolve())
        return is_inside or any(map(output.samefile, parquet_files.iterate_parquet_files(path)))
    return False


@contextmanager
def _stage_output(options: OutputOptions) -> Iterator[Path]:
    """Yield a temporary path whose content reaches the destination only if the block succeeds."""
    if options.out is not None and not options.is_stdout:
        with replace_atomically(options.out) as path:
            yield path.absolute()
        print_message(f"Wrote {options.out}.")
        return
    with tempfile.TemporaryDirectory(prefix="latentia-") as directory:
        path = Path(directory, "results")
        yield path
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer, 1 << 20)


def _is_gzip(options: OutputOptions) -> bool:
    return options.out is not None and options.out.suffix.lower() == ".gz"
