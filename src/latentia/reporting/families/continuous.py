"""Summary and plots of models with continuous states."""

from latentia.data.roles import format_names
from latentia.inference.continuous_results import Filtered, Sample, Smoothed
from latentia.models.continuous.base import ContinuousModel
from latentia.reporting import registry
from latentia.reporting.layout import Summary
from latentia.reporting.protocols import Occupancy
from latentia.reporting.registry import DatasetLoader, Plots
from latentia.reporting.tables import tabulate_arrays
lazy from latentia.models.continuous.matrices import AXES
lazy from latentia.reporting.plots import bands, predictions, sources, tracks


@registry.describe_structure.register(ContinuousModel)
def _describe_structure(model: ContinuousModel) -> str:
    columns = f" of {format_names(model.roles.columns)}" if model.roles.columns else ""
    return f"{type(model).__name__} model{columns}"


@registry.tabulate_parameters.register(ContinuousModel)
def _tabulate_parameters(model: ContinuousModel, occupancy: Occupancy | None) -> Summary:
    axis_names = {"n": model.names or (), "d": model.roles.columns or ()}
    headings = {
        name: [[str(heading) for heading in axis_names.get(axis, ())] for axis in axes.rjust(2)]
        for name, axes in AXES.items()
    }
    arrays = {name.removeprefix("params."): value for name, value in model.get_parameters().items()}
    return tabulate_arrays(arrays, headings)


@registry.list_fit_plots.register(ContinuousModel)
def _list_fit_plots(model: ContinuousModel, load_dataset: DatasetLoader) -> Plots:
    plots: Plots = {"states": lambda columns: bands.plot_states(model.smooth(load_dataset()), columns)}
    if tracks.has_planar_position(model):
        plots["track"] = lambda columns: tracks.plot_track(model.smooth(load_dataset()), columns)
    return plots | predictions.list_predictive_plots(model, load_dataset)


@registry.list_result_plots.register(Filtered)
@registry.list_result_plots.register(Smoothed)
def _list_estimate_plots(result: Filtered | Smoothed) -> Plots:
    return {
        "states": lambda columns: bands.plot_states(result, columns),
        "track": lambda columns: tracks.plot_track(result, columns),
    }


@registry.list_result_plots.register(Sample)
def _list_sample_plots(sample: Sample) -> Plots:
    return {"states": lambda columns: bands.plot_sample(sources.attach_observations(sample), columns)}
