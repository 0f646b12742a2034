"""`--edges`, `--initial-states` and `--final-states`: which paths an HMM allows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

# These are slow to import, so they wait until a file of edges is read.
lazy from scipy import sparse

import latentia as lt
from latentia.cli.model_options import MAX_SPARSE_STATES
from latentia.core.arrays import Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.validation import validate_integer
from latentia.data.roles import format_names
lazy from latentia.data.tables import Table
lazy from latentia.io.files.reading import read_table
lazy from latentia.transitions.base import Transitions

_MAX_DENSE_STATES = 64  # Up to here the dense engine is faster, and it also runs on clusters and GPUs.


def read_edges(path: Path, observed: Sequence[object]) -> tuple[int | list[str], Transitions]:
    """Read the allowed transitions.

    Parameters
    ----------
    path : Path
        A table with the columns "from", "to" and optionally "weight". States are integers from 0, or names.
    observed : sequence
        The observed columns. If they are named after the states, as log-likelihoods may be, they set their order.

    Returns
    -------
    states : int or list of str
        Their number, or their names. Integers are sorted, and other names are in order of first appearance.
    transitions : Transitions
        A matrix whose rows are proportional to the weights.
    """
    table = read_table(str(path))
    if not (table.has_column("from") and table.has_column("to")):
        raise DataError(f'--edges needs the columns "from" and "to"; {path} has {format_names(table.names)}.')
    labels = [
        label for pair in zip(*(_read_labels(table, name) for name in ("from", "to")), strict=True) for label in pair
    ]
    names = list(dict.fromkeys(labels))
    validate_integer(f"The number of states in {path}", len(names), 1, MAX_SPARSE_STATES)
    if set(names) == set(map(str, observed)):
        names = list(map(str, observed))
    elif all(name.isdecimal() for name in names):
        names.sort(key=int)
    is_numbered = names == list(map(str, range(len(names))))
    indices = {name: index for index, name in enumerate(names)}
    rows, columns = np.reshape([indices[label] for label in labels], (-1, 2)).T
    weights = np.ones(len(rows))
    if table.has_column("weight"):
        column = table.get_column(table.find_column("weight"))
        if column.levels or not (np.isfinite(weights := column.values.astype(float)) & (weights >= 0)).all():
            raise DataError(f'Each "weight" in {path} must be a number ≥ 0.')
    totals = np.bincount(rows, weights, len(names))
    if name := next((name for name in names if not totals[indices[name]]), None):
        raise DataError(f'State "{name}" has no transition in {path}. If it is final, add an edge to itself.')
    matrix = sparse.csr_array((weights / totals[rows], (rows, columns)), shape=(len(names), len(names)))
    transitions = lt.Markov(matrix if len(names) > _MAX_DENSE_STATES else matrix.toarray())
    return len(names) if is_numbered else names, transitions


def _read_labels(table: Table, name: str) -> list[str]:
    keys = table.get_keys(table.find_column(name))
    values = keys.values.tolist()
    if any(value != value or value in ("", None) for value in values):
        raise DataError(f'Column "{name}" of --edges has an empty cell.')
    return [str(keys.levels[int(value)] if keys.levels else value).removesuffix(".0") for value in values]


def parse_state_mask(flag: str, text: str, states: int | Sequence[str]) -> Floats:
    """Convert a list of states to their indicator.

    Parameters
    ----------
    flag, text : str
        The option, and its names or indices with commas.
    states : int or sequence of str
        The model's number of states, or their names.

    Returns
    -------
    ndarray of shape (states,)
    """
    names = list(map(str, range(states) if isinstance(states, int) else states))
    selected = {item.strip() for item in text.split(",")}
    if unknown := selected.difference(names):
        raise ModelError(f'{flag} has "{min(unknown)}", but the states are {format_names(names)}.')
    return np.array([name in selected for name in names], float)
