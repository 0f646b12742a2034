"""The HTML report of a fit: one page with no external resources."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import metadata, resources

import jinja2
import matplotlib

from latentia.core.atomic_write import PathLike, replace_atomically
from latentia.core.errors import LatentiaError
from latentia.inference.results import get_column_names
from latentia.models.hmm import HMM
from latentia.reporting.layout import Summary, format_html
from latentia.reporting.plots.dispatch import list_plots
from latentia.reporting.plots.figure import FigureSpecification
from latentia.reporting.protocols import FitResult, SelectionResult
from latentia.reporting.summary import create_summary, has_inexpensive_intervals, tabulate_intervals
from latentia.transitions.semi_markov import SemiMarkov

_CSS_PIXELS_PER_INCH = 96

# The heading and caption of each kind of plot, in page order.
_SECTION_TEXTS = {
    "series": ("States over time", "The data, shaded by state. Below it, each state's probability given all rows."),
    "states": ("States over time", "Each state's mean given all rows, with two standard deviations either side."),
    "track": ("Track", "The smoothed positions, with 95% ellipses."),
    "predictions": ("Data and predictions", "Each row, and the 95% interval that the rows before it predict."),
    "densities": (
        "What each state looks like",
        "Each state's distribution over a histogram of the data. Curves are weighted by the states' shares of the "
        "rows, so their dashed sum should follow the bars.",
    ),
    "transitions": ("Moves between states", "The probability of each move from one row to the next."),
    "season": ("Transitions through the season", "The probability of each next state, over one period."),
    "durations": ("Lengths of visits", "The model's distribution, over the visits of paths drawn given the data."),
    "effects": ("Effects of the inputs", "Long-run state probabilities and means if an input kept one value."),
    "portrait": ("Phase portrait", "Each row, colored by its state on the most probable path."),
    "forecast": ("Forecast", "What may follow the data, taking the parameters as exact."),
    "residuals": (
        "Residual checks",
        "Each row's surprise given the rows before it, as a normal score. If the model is right, the scores are "
        "independent and standard normal, and about 95% of the marks in each panel lie in its blue band.",
    ),
    "convergence": ("Convergence", "The log posterior along the best start's run."),
}


@dataclass(frozen=True)
class _Image:
    data: str  # Base64-encoded SVG.
    width: int
    height: int
    narrow: _Image | None = None  # Alternative for narrow screens.


@dataclass(frozen=True)
class _Section:
    heading: str
    caption: str
    note: str = ""
    is_wide: bool = True
    images: Sequence[_Image] = ()


def write_report(result: object, path: PathLike, command: str | None = None) -> None:
    """Write the report of a fit, or of a selection's best fit with the ranking of the candidates.

    Parameters
    ----------
    result : FitResult or SelectionResult
        Result of `lt.fit` or `lt.select`.
    path : str or PathLike
        Output file, which is replaced atomically.
    command : str, optional
        Command line to show under the title.
    """
    fit = result.best if isinstance(result, SelectionResult) else result
    if not isinstance(fit, FitResult):
        raise TypeError(f"result must be a fit or a selection; got {type(result).__name__}.")
    source = resources.files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    with replace_atomically(path) as temporary_path:
        summaries = {"Summary": create_summary(fit)}
        if result is not fit:
            summaries["Candidates"] = create_summary(result)
        summaries["Parameters, with 95% intervals"] = _summarize_intervals(fit)
        dataset = fit.data
        page = template.render(
            columns=get_column_names(dataset),
            row_count=len(dataset),
            sequence_count=len(dataset.sequence_offsets) - 1,
            tables={heading: format_html(summary) for heading, summary in summaries.items()},
            sections=list(_iterate_sections(fit)),
            command=command,
            version=metadata.version("latentia"),
        )
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def _summarize_intervals(fit: FitResult) -> Summary:
    if not has_inexpensive_intervals(fit):
        return ["Not computed for a fit of this size. Call fit.parameters() first, or pass --standard-errors."]
    try:
        return [tabulate_intervals(fit)]
    except LatentiaError as error:
        return [f"Not computed. {error}"]


def _iterate_sections(fit: FitResult) -> Iterator[_Section]:
    plots = list_plots(fit)
    if plots.keys() & {"series", "states"}:  # These show the data already.
        plots.pop("predictions", None)
    if isinstance(fit.model, HMM) and not isinstance(fit.model.transitions, SemiMarkov):
        plots.pop("durations", None)
    for kind, (heading, caption) in _SECTION_TEXTS.items():
        if kind not in plots or (kind == "portrait" and not _has_phase_plane(fit)):
            continue
        if kind == "effects" and not has_inexpensive_intervals(fit):
            continue
        try:
            plot = plots[kind](None)
        except LatentiaError as error:  # For example, a forecast that needs future inputs.
            yield _Section(heading, f"Not drawn. {error}")
            continue
        images = _render_images(plot)
        yield _Section(heading, caption, plot.note, bool(plot.heights) or len(images) > 1, images)


def _has_phase_plane(fit: FitResult) -> bool:
    """Return whether the states depend on two numeric columns, or on one column and its lag."""
    is_autoregressive = isinstance(fit.model, HMM) and fit.model.emission.max_lag > 0
    return fit.data.levels.count(None) >= (1 if is_autoregressive else 2)


def _render_images(plot: FigureSpecification) -> list[_Image]:
    """Render a grid as one image per panel, which the page can reflow, and stacked panels at two widths."""
    if not plot.heights:
        return [_render_svg(FigureSpecification([panel], panel_size=plot.panel_size)) for panel in plot.panels]
    narrow = FigureSpecification(plot.panels, [0.75 * height for height in plot.heights], width=4.6)
    return [replace(_render_svg(FigureSpecification(plot.panels, plot.heights)), narrow=_render_svg(narrow))]


def _render_svg(plot: FigureSpecification) -> _Image:
    buffer, figure = io.BytesIO(), plot.create_figure()
    # The browser renders the text, because it has glyphs that Matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "latentia"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="svg", dpi=160, metadata={"Date": None})
    width, height = figure.get_size_inches() * _CSS_PIXELS_PER_INCH
    return _Image(base64.b64encode(buffer.getvalue()).decode(), round(width), round(height))
