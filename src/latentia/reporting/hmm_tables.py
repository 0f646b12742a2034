"""Tables of a hidden Markov model's parameters."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.data.roles import Roles
from latentia.emissions.base import Emission
from latentia.emissions.categorical import Categorical
from latentia.emissions.generalized_linear import GeneralizedLinear
from latentia.emissions.independent import Independent
from latentia.emissions.mixture import Mixture
from latentia.emissions.wrapper import Wrapper
from latentia.estimation.parameter_labels import format_lags
from latentia.inference.results import get_column_names
from latentia.models.cluster_weighted import ClusterWeighted
from latentia.models.hmm import HMM
from latentia.models.hmm_structure import MAX_STATES
from latentia.models.mixture import Memoryless
from latentia.parameters.group import ParameterGroup
from latentia.reporting.layout import Summary
from latentia.reporting.protocols import Occupancy
from latentia.reporting.tables import (
    MAX_TABLE_SIZE,
    format_number,
    tabulate_arrays,
    tabulate_matrix,
    tabulate_state_columns,
)
from latentia.transitions.base import Transitions
from latentia.transitions.logistic import Logistic
from latentia.transitions.semi_markov import SemiMarkov

# These parameters are shown as the square roots of their diagonals, under the mapped names.
_SCALE_NAMES = {"covariances": "sd", "log_covariances": "log_sd", "scale_matrices": "scale"}


class _LabeledMatrix(NamedTuple):
    name: str
    values: Floats
    row_headings: list[str]
    column_headings: list[str]


def tabulate_hmm_parameters(model: HMM, occupancy: Occupancy | None) -> Summary:
    """Lay out the parameters that have one value per state side by side, followed by a table for each matrix.

    Parameters
    ----------
    model : HMM
        Model, whose parameters may be unset.
    occupancy : tuple of ndarray or None
        Each state's expected row count and mean self-transition probability in the training data.

    Returns
    -------
    Summary
        The tables.
    """
    states, is_memoryless = list(map(str, model.names)), isinstance(model, Memoryless)
    column_names = model.roles.columns or model.emission.column_names or range(model.emission.n_columns or 1)
    columns = get_column_names(Roles(tuple(column_names)))

    state_columns = _format_occupancy(model, occupancy) if occupancy and not is_memoryless else {}
    if model.initial.probs is not None:
        state_columns["weight" if is_memoryless else "initial"] = [*map(format_number, model.initial.probs.round(6))]
    if model.final is not None:
        state_columns["final"] = [*map(format_number, model.final)]
    columns_by_rows = {tuple(states): state_columns}
    matrix_tables = [] if is_memoryless else _tabulate_transitions(model.transitions, states)

    if model.initial.input_names and not model.initial.list_unset_parameters():
        values = np.column_stack(list(model.initial.get_parameters().values()))
        headings = ["offset", *map(str, model.initial.input_names)]
        matrix_tables.insert(0, tabulate_matrix(f"initial log odds against {states[0]}", values, states, headings))
    matrices = list(_iterate_matrices(model.emission, "", states, columns))
    if isinstance(model.transitions, SemiMarkov):
        matrices += _iterate_matrices(model.transitions.durations, "durations.", states, ["duration − 1"])
    if isinstance(model, ClusterWeighted):
        matrices += _iterate_matrices(model.context, "context.", states, format_lags(columns, model.order))
    for matrix in matrices:
        if matrix.values.shape[1] == 1:
            cells = [format_number(value) for value in matrix.values[:, 0]]
            columns_by_rows.setdefault(tuple(matrix.row_headings), {})[matrix.name] = cells
        else:
            matrix_tables.append(tabulate_matrix(*matrix))
    state_tables = (table for item in columns_by_rows.items() for table in tabulate_state_columns(*item))
    return [*state_tables, *matrix_tables]


def _format_occupancy(model: HMM, occupancy: Occupancy) -> dict[str, list[str]]:
    row_counts, self_transition_probs = occupancy
    columns = {"share": [f"{fraction:.1%}" for fraction in row_counts / row_counts.sum()]}
    if model.transitions.is_time_varying:  # No single dwell time exists, so this is the mean over the data.
        columns["mean dwell"] = [
            format_number(1 / (1 - prob)) if prob < 1 - 1e-12 else "∞" for prob in self_transition_probs
        ]
    else:
        columns["dwell"] = [format_number(time) if time < 1e12 else "∞" for time in model.dwell_times()]
    return columns


def _tabulate_transitions(transitions: Transitions, states: list[str]) -> Summary:
    """Lay out the transition matrix, or the log odds of each possible change of state."""
    if transitions.list_unset_parameters():
        return []
    if isinstance(transitions, SemiMarkov):
        return [tabulate_matrix("jumps", transitions.matrix.round(12), states, [f"to {state}" for state in states])]
    if len(states) > MAX_STATES:  # The matrix is sparse.
        return tabulate_arrays({f"transitions.{name}": data for name, data in transitions.get_parameters().items()}, {})
    if not transitions.is_time_varying:
        matrix = transitions.get_matrix().round(12)
        return [tabulate_matrix("transitions", matrix, states, [f"to {state}" for state in states])]
    if not isinstance(transitions, Logistic):
        return tabulate_arrays(
            {f"transitions.{name}": array for name, array in transitions.get_parameters().items()}, {}
        )
    is_possible = (transitions.offsets > -np.inf) & ~np.eye(len(states), dtype=bool)
    origins, destinations = np.argwhere(is_possible)[: MAX_TABLE_SIZE + 1].T
    if not len(origins):
        return []
    values = np.column_stack(
        [array[origins, destinations] for array in (transitions.offsets, transitions.coefficients)]
    )
    row_headings = [f"{states[i]} to {states[j]}" for i, j in zip(origins, destinations, strict=True)]
    column_headings = ["offset", *transitions.get_term_names()]
    return [tabulate_matrix("log odds of moving against staying", values, row_headings, column_headings)]


def _iterate_matrices(
    emission: Emission, prefix: str, states: list[str], columns: list[str]
) -> Iterator[_LabeledMatrix]:
    """Yield the parameters of an emission, and then those of the emissions that it wraps."""
    for name, values in ParameterGroup.get_parameters(emission).items():
        matrix = _label_parameter(emission, name, values, states, columns)
        yield matrix._replace(name=prefix + matrix.name)
    if isinstance(emission, Independent):
        for wrapped, (start, stop) in zip(
            emission.get_wrapped_emissions().values(), emission.column_ranges, strict=True
        ):
            wrapped_columns = columns[start:stop]
            yield from _iterate_matrices(wrapped, f"{prefix}{','.join(wrapped_columns)}.", states, wrapped_columns)
    elif isinstance(emission, Mixture):
        components = [f"{state} #{i}" for state in states for i in range(emission.n_components)]
        yield from _iterate_matrices(emission.emission, prefix, components, columns)
    elif isinstance(emission, Wrapper):
        for key, wrapped in emission.get_wrapped_emissions().items():
            yield from _iterate_matrices(wrapped, prefix if key == "emission" else f"{prefix}{key}.", states, columns)


def _label_parameter(
    emission: Emission, name: str, values: Floats, states: list[str], columns: list[str]
) -> _LabeledMatrix:
    if isinstance(emission, GeneralizedLinear) and isinstance(emission.family, Categorical):
        columns = [*map(str, emission.family.symbols or ())]
    row_headings, column_headings = states, columns
    has_state_matrices = values.ndim == 3 and values.shape[1] == len(columns)
    if name in _SCALE_NAMES and has_state_matrices:
        name, values = _SCALE_NAMES[name], np.sqrt(values.diagonal(axis1=-2, axis2=-1))
    elif name in _SCALE_NAMES and (
        isinstance(emission, GeneralizedLinear) or emission.get_arguments().get("structure", "full") != "full"
    ):
        name, values = _SCALE_NAMES[name], np.sqrt(values)
    elif name.endswith(("probs", "weights")):
        values = values.round(12)

    if name.partition(".")[0] in ("coefficients", "input_coefficients") and has_state_matrices:
        is_lagged = name == "coefficients"
        column_headings = format_lags(columns, emission.max_lag) if is_lagged else emission.list_input_terms(name)
        if len(column_headings) == 1:
            name = f"{name.partition('.')[2]} on {column_headings[0]}".lstrip()
        if len(columns) > 1:
            row_headings = [f"{state}: {column}" for state in states for column in columns]
    elif isinstance(emission, Categorical):
        if emission.order:
            contexts = [" ".join(map(str, word)) for word in product(emission.symbols, repeat=emission.order)]
            row_headings = [f"{state} after {context}" for state in states for context in contexts]
        column_headings = [*map(str, emission.symbols or ())] if name == "probs" else []
    elif isinstance(emission, Mixture):
        column_headings = [f"#{i}" for i in range(emission.n_components)]

    if values.ndim == 0 or len(values) != len(states):
        row_headings = [""]
    values = values.reshape(len(row_headings), -1)
    if len(column_headings) != values.shape[1]:
        column_headings = [*map(str, range(values.shape[1]))]
    return _LabeledMatrix(name, values, row_headings, column_headings)
