"""Summary and plots of switching linear models."""

from itertools import chain
from typing import cast

import numpy as np

from latentia.data.roles import format_names
from latentia.inference.switching.results import SwitchingFiltered, SwitchingSmoothed, get_regime_labels
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.switching import SwitchingLinear
from latentia.reporting import registry
from latentia.reporting.layout import Summary
from latentia.reporting.protocols import Occupancy
from latentia.reporting.registry import DatasetLoader, Plots
from latentia.reporting.tables import format_number, tabulate_arrays, tabulate_state_columns
from latentia.transitions.markov import Markov
lazy from latentia.models.continuous.matrices import AXES
lazy from latentia.reporting.plots import tracks

_CHAIN_PREFIXES = ("initial.", "transitions.")


@registry.describe_structure.register(SwitchingLinear)
def _describe_structure(model: SwitchingLinear) -> str:
    columns = f" of {format_names(model.roles.columns)}" if model.roles.columns else ""
    return f"SwitchingLinear model{columns} with {len(model.regimes)} regime{'s' * (len(model.regimes) > 1)}"


@registry.tabulate_parameters.register(SwitchingLinear)
def _tabulate_parameters(model: SwitchingLinear, occupancy: Occupancy | None) -> Summary:
    """Lay out the scalars that differ between regimes side by side, and what they share once."""
    labels, axis_names = get_regime_labels(model), {"n": model.names or (), "d": model.roles.columns or ()}
    arrays = {
        name: value.round(12) for name, value in model.get_parameters().items() if name.startswith(_CHAIN_PREFIXES)
    }
    headings = {"initial.probs": [[], labels], "transitions.matrix": [labels, [f"to {label}" for label in labels]]}
    scalars: dict[str, list[str]] = {}
    if type(model.transitions) is Markov and not model.transitions.list_unset_parameters():
        exit_probs = 1 - model.transitions.get_matrix().diagonal()
        scalars["dwell"] = [format_number(1 / prob) if prob > 1e-12 else "∞" for prob in exit_probs]
    parameters = [regime.get_parameters() for regime in model.regimes]
    for path in dict.fromkeys(chain.from_iterable(parameters)):
        name = path.removeprefix("params.")
        values = {label: each[path] for label, each in zip(labels, parameters, strict=True) if path in each}
        first, is_complete = next(iter(values.values())), len(values) == len(labels)
        if is_complete and all(np.array_equal(value, first) for value in values.values()):
            titled = {name: first}
        elif is_complete and all(np.size(value) == 1 for value in values.values()):
            scalars[name], titled = [format_number(np.asarray(value).item()) for value in values.values()], {}
        else:
            titled = {f"{name} of regime {label}": value for label, value in values.items()}
        arrays |= titled
        if axes := AXES.get(name):
            axis_headings = [[str(heading) for heading in axis_names.get(axis, ())] for axis in axes.rjust(2)]
            headings |= dict.fromkeys(titled, axis_headings)
    return [*tabulate_state_columns(labels, scalars, "regime"), *tabulate_arrays(arrays, headings)]


@registry.list_fit_plots.register(SwitchingLinear)
def _list_fit_plots(model: SwitchingLinear, load_dataset: DatasetLoader) -> Plots:
    return registry.list_fit_plots.dispatch(ContinuousModel)(model, load_dataset) | {
        "states": lambda columns: tracks.plot_regimes(cast(SwitchingSmoothed, model.smooth(load_dataset())), columns)
    }


@registry.list_result_plots.register(SwitchingFiltered)
@registry.list_result_plots.register(SwitchingSmoothed)
def _list_estimate_plots(result: SwitchingFiltered | SwitchingSmoothed) -> Plots:
    return {
        "states": lambda columns: tracks.plot_regimes(result, columns),
        "track": lambda columns: tracks.plot_track(result, columns),
    }
