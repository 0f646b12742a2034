"""`lt.plot`, and the lookup of an object's plots."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
lazy from matplotlib import pyplot

import latentia.reporting.families  # noqa: F401  # Registers the implementations of the generic functions.
from latentia.core.arrays import Array
from latentia.core.errors import ModelError
from latentia.estimation.hmm.effects import list_effect_inputs
from latentia.estimation.posterior.result import Posterior
from latentia.inference.results import Prediction, Residuals, Result
from latentia.io.snapshots import require_unchanged
from latentia.models.base import Model
from latentia.models.hmm import HMM
from latentia.reporting.plots import diagnostics, effects, predictions, sources
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, NotebookFigure
from latentia.reporting.plots.posterior import list_posterior_plots
from latentia.reporting.protocols import FitResult, SelectionResult
from latentia.reporting.registry import PlotFactory, Plots, list_fit_plots, list_model_plots, list_result_plots


def plot(
    thing: object,
    kind: str | None = None,
    ax: Axes | Sequence[Axes] | Array | None = None,
    *,
    columns: ColumnSelection = None,
) -> Figure:
    """Plot a result, a fit, a selection or a model.

    Parameters
    ----------
    thing : result, Fit, selection or model
        Object to plot, such as the result of `model.smooth(data)`.
    kind : str, optional
        Kind of plot, such as "densities", "transitions" or "residuals" for a fit. Each object has a default.
    ax : Axes or sequence of Axes, optional
        Axes to draw in, one per panel, starting with the main panel. Defaults to a new pyplot figure.
    columns : str, int or sequence of them, optional
        Names or indices of the columns to plot, or of the states if these are continuous.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn in.

    Examples
    --------
    >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
    >>> figure = lt.plot(model.smooth({"flow": [0.1, -0.4, 5.2, 4.7]}))
    >>> [ax.get_ylabel() for ax in figure.axes]
    ['flow', 'P(state)']
    """
    plots = list_plots(thing)
    if not isinstance(kind, str | None):
        raise ModelError(
            t"{'kind':parameter} must be the name of a plot; got an object of type {type(kind).__name__}. "
            t"Pass axes as ax=, and draw a model on data as lt.plot(model.smooth(data))."
        )
    if kind is not None and kind not in plots:
        raise ModelError(
            t"This {type(thing).__name__} has no plot of {'kind':parameter} {kind!r}. It has: {', '.join(plots)}."
        )
    axes: list[Axes] = [] if ax is None else list(np.array(ax, object).ravel())
    if ax is not None and not (axes and all(isinstance(item, Axes) for item in axes)):
        raise ModelError(t"{'ax':parameter} must be Matplotlib axes, or a list of them; got {ax!r}.")
    specification = plots[kind or next(iter(plots))](columns)
    if not axes:
        return specification.create_figure(partial(pyplot.figure, FigureClass=NotebookFigure))
    specification.draw_panels(axes)
    return axes[0].figure.figure  # The root figure, if the axes are in a subfigure.


def list_plots(subject: object) -> Plots:
    """List the plots of anything that `lt.plot` accepts.

    Parameters
    ----------
    subject : object
        Result, fit, selection or model.

    Returns
    -------
    dict
        Plot factories by kind, with the default first.
    """
    match subject:
        case Model():
            return list_model_plots(subject)
        case Residuals() if subject.data_source is not None:
            require_unchanged(subject.data_source)
            return {"residuals": lambda columns: diagnostics.plot_residuals(subject, columns)}
        case Prediction():
            require_unchanged(subject.data if subject.past is None else subject.past)
            return predictions.list_prediction_plots(subject)
        case Result():
            require_unchanged(subject.data)
            loaded = sources.load_result(subject)
            return _add_notes(list_result_plots(loaded), lambda: sources.describe_truncation(subject.data, loaded.data))
        case Posterior():
            return list_posterior_plots(subject.scalar_draws)
        case SelectionResult():
            return {"selection": lambda _: diagnostics.plot_selection(subject), **_list_fit_plots(subject.best)}
        case FitResult():
            return _list_fit_plots(subject)
    return list_result_plots(subject)


def _list_fit_plots(fit: FitResult) -> Plots:
    get_dataset = cache(lambda: fit.data)  # Each access to large data verifies its checksum.
    load_dataset = cache(lambda: sources.load_dataset(get_dataset(), fit.model))
    plots = _add_notes(
        list_fit_plots(fit.model, load_dataset), lambda: sources.describe_truncation(get_dataset(), load_dataset())
    )
    if isinstance(fit.model, HMM) and list_effect_inputs(fit.model):
        plots["effects"] = partial(effects.plot_effects, fit, fit.model)
    return {**plots, "convergence": lambda _: diagnostics.plot_convergence(fit)}


def _add_notes(plots: Plots, get_note: Callable[[], str]) -> Plots:
    def create_plot(factory: PlotFactory, columns: ColumnSelection) -> FigureSpecification:
        return factory(columns).with_note(get_note())

    return {kind: partial(create_plot, factory) for kind, factory in plots.items()}
