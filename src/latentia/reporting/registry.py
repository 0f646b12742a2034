"""The generic functions that a model family implements, in one module of `families`, to be summarized and plotted."""

from collections.abc import Callable
from functools import singledispatch

from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.models.base import Model
from latentia.reporting.layout import Summary
from latentia.reporting.protocols import FitResult, Occupancy
from latentia.reporting.tables import tabulate_arrays
lazy from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification

type PlotFactory = Callable[[ColumnSelection], FigureSpecification]  # Takes the `columns` argument of `lt.plot`.
type Plots = dict[str, PlotFactory]  # By kind. The first is the default.
type DatasetLoader = Callable[[], SequenceDataset]

_SIMULATED_ROW_COUNT = 200


@singledispatch
def describe_structure(model: Model) -> str:
    """Describe a model in the first line of its summary.

    Parameters
    ----------
    model : Model
        Model to describe.

    Returns
    -------
    str
        The model's type and size.
    """
    return f"{type(model).__name__} model"


@singledispatch
def tabulate_parameters(model: Model, occupancy: Occupancy | None) -> Summary:
    """Lay out a model's parameters.

    Parameters
    ----------
    model : Model
        Model, whose parameters may be unset.
    occupancy : tuple of ndarray or None
        Use of each discrete state in the training data, if the model is summarized as part of a fit.

    Returns
    -------
    Summary
        Tables of the parameters that are set.
    """
    return tabulate_arrays(model.get_parameters(), {})


@singledispatch
def tabulate_fit(model: Model, fit: FitResult) -> Summary:
    """Lay out the tables of a fit's summary. By default they are those of `tabulate_parameters`.

    Parameters
    ----------
    model : Model
        The fitted model.
    fit : FitResult
        Its fit.

    Returns
    -------
    Summary
        Tables of estimates and diagnostics.
    """
    return tabulate_parameters(model, fit.occupancy)


@singledispatch
def list_model_plots(model: Model) -> Plots:
    """List the plots of a model that need no data. By default, there is one: a short simulation.

    Parameters
    ----------
    model : Model
        Model to plot.

    Returns
    -------
    dict
        Plot factories by kind, with the default first.
    """

    def plot_simulation(columns: ColumnSelection) -> FigureSpecification:
        default_factory, *_ = list_result_plots(model.sample(_SIMULATED_ROW_COUNT, seed=0)).values()
        return default_factory(columns)

    return {"sample": plot_simulation}


@singledispatch
def list_fit_plots(model: Model, load_dataset: DatasetLoader) -> Plots:
    """List the plots of a fitted model on its training data.

    Parameters
    ----------
    model : Model
        Fitted model.
    load_dataset : callable
        Returns the training data, in memory. Only a factory calls it, so that listing the kinds reads no data.

    Returns
    -------
    dict
        Plot factories by kind, with the default first.
    """
    return {}


@singledispatch
def list_result_plots(result: object) -> Plots:
    """List the plots of the result of an operation such as `model.smooth`.

    Parameters
    ----------
    result : object
        Result, with its data in memory.

    Returns
    -------
    dict
        Plot factories by kind, with the default first.
    """
    raise ModelError(
        t"lt.plot takes a fit, a model, a selection or a result such as model.smooth(data); "
        t"got an object of type {type(result).__name__}."
    )
