"""Summary and plots of hidden Markov models, including mixture and cluster-weighted models."""

from collections.abc import Callable

from latentia.data.dataset import SequenceDataset
from latentia.data.roles import format_names
from latentia.estimation.naming import describe_type
from latentia.inference.hmm.results import Decoded, Filtered, Sample, Smoothed
from latentia.models.base import Model
from latentia.models.hmm import HMM
from latentia.models.mixture import Memoryless
from latentia.reporting import registry
from latentia.reporting.hmm_tables import tabulate_hmm_parameters
from latentia.reporting.registry import DatasetLoader, Plots
from latentia.transitions.markov import Markov
from latentia.transitions.seasonal import Seasonal
from latentia.transitions.semi_markov import SemiMarkov
lazy from latentia.reporting.plots import densities, durations, graph, phase_portraits, predictions, series, sources

registry.tabulate_parameters.register(HMM, tabulate_hmm_parameters)


@registry.describe_structure.register(HMM)
def _describe_structure(model: HMM) -> str:
    columns = f" of {format_names(model.roles.columns)}" if model.roles.columns else ""
    order = f" (order {model.emission.max_lag})" if model.emission.max_lag else ""
    transitions = model.transitions
    visits = f" and {describe_type(transitions.durations)} durations" if isinstance(transitions, SemiMarkov) else ""
    noun = "states" if model.n_states > 1 else "state"
    return (
        f"{type(model).__name__}{columns} with {model.n_states} {describe_type(model.emission)}{order} {noun}{visits}"
    )


@registry.list_model_plots.register(HMM)
def _list_model_plots(model: HMM) -> Plots:
    model.hmm_parameters  # noqa: B018  # Raises ModelError if a parameter is unset.
    plots = _list_component_plots(model, lambda: None) | registry.list_model_plots.dispatch(Model)(model)
    if not (model.transitions.is_time_varying or isinstance(model, Memoryless)):
        default_kind = "transitions"
    else:
        default_kind = "sample" if model.emission.max_lag else "densities"
    return {default_kind: plots[default_kind]} | plots


@registry.list_fit_plots.register(HMM)
def _list_fit_plots(model: HMM, load_dataset: DatasetLoader) -> Plots:
    plots: Plots = {
        "series": lambda columns: series.plot_series(model.smooth(load_dataset()), columns),
        "probabilities": lambda _: series.plot_probabilities(model.smooth(load_dataset())),
        "portrait": lambda columns: phase_portraits.plot_portrait(model.decode(load_dataset()), columns),
        **_list_component_plots(model, load_dataset),
        **predictions.list_predictive_plots(model, load_dataset),
    }
    if type(model.transitions) in (Markov, SemiMarkov) and model.n_states > 1 and not isinstance(model, Memoryless):
        plots["durations"] = lambda states: durations.plot_durations(model, load_dataset(), states)
    return plots


@registry.list_result_plots.register(Filtered)
@registry.list_result_plots.register(Smoothed)
@registry.list_result_plots.register(Decoded)
def _list_result_plots(result: Filtered | Smoothed | Decoded | Sample) -> Plots:
    return {
        "series": lambda columns: series.plot_series(result, columns),
        "probabilities": lambda _: series.plot_probabilities(result),
        "portrait": lambda columns: phase_portraits.plot_portrait(result, columns),
        **_list_component_plots(result.model, lambda: result.data),
    }


@registry.list_result_plots.register(Sample)
def _list_sample_plots(sample: Sample) -> Plots:
    return _list_result_plots(sources.attach_observations(sample))


def _list_component_plots(model: HMM, load_dataset: Callable[[], SequenceDataset | None]) -> Plots:
    plots: Plots = {
        "transitions": lambda _: graph.plot_transitions(model, load_dataset()),
        "densities": lambda columns: densities.plot_densities(model, load_dataset(), columns),
    }
    if isinstance(transitions := model.transitions, Seasonal):
        plots["season"] = lambda states: durations.plot_season(model, transitions, states)
    return plots
