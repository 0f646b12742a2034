"""Summaries of models, fits and selections."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

import latentia.reporting.families  # noqa: F401  # Registers the implementations of the generic functions.
from latentia.core.messages import Message, Text
from latentia.data.roles import format_name
from latentia.models.base import Model
from latentia.reporting.layout import Summary, SummaryTable, format_html, format_text
from latentia.reporting.protocols import FitResult, SelectionResult
from latentia.reporting.registry import describe_structure, tabulate_fit, tabulate_parameters
from latentia.reporting.tables import format_number

# Standard errors take up to n (n + 10) passes for n parameters, and a pass costs at least _MIN_PASS_ROWS rows.
_MAX_INTERVAL_ROWS = 20_000_000
_MIN_PASS_ROWS = 8000
_NUMERIC_COLUMNS = ("estimate", "standard_error", "low", "high")
_MAX_LISTED_RESOLUTIONS = 5


def create_summary(subject: object) -> Summary:
    """Create the summary of a model, a fit or a selection.

    Parameters
    ----------
    subject : Model, FitResult or SelectionResult
        Object to summarize.

    Returns
    -------
    Summary
        Paragraphs and tables. Each note is a `Message`, which retains the options that it suggests.
    """
    match subject:
        case Model():
            return [describe_structure(subject), *tabulate_parameters(subject, None)]
        case SelectionResult():
            return [_tabulate_ranking(subject), *map(_format_note, _iterate_ranking_notes(subject))]
        case FitResult():
            tables = tabulate_fit(subject.model, subject)
            return [_describe_fit(subject), *tables, *map(_format_note, subject.notes)]
    raise TypeError(f"subject must be a model, a fit or a selection; got {type(subject).__name__}.")


def format_text_summary(subject: object) -> str:
    """Render the summary of a model, a fit or a selection as text.

    Parameters
    ----------
    subject : Model, FitResult or SelectionResult
        Object to summarize.

    Returns
    -------
    str
        Wrapped paragraphs and aligned tables.
    """
    return format_text(create_summary(subject))


def format_html_summary(subject: object) -> str:
    """Render the summary of a model, a fit or a selection as HTML.

    Parameters
    ----------
    subject : Model, FitResult or SelectionResult
        Object to summarize.

    Returns
    -------
    str
        An HTML fragment.
    """
    return format_html(create_summary(subject))


def tabulate_intervals(fit: FitResult) -> SummaryTable:
    """Lay out the estimates and 95% confidence intervals of the parameters that are not fixed.

    Parameters
    ----------
    fit : FitResult
        Fit whose standard errors are computed.

    Returns
    -------
    SummaryTable
        One row per parameter.
    """
    columns = {name: np.asarray(cells).tolist() for name, cells in fit.compute_parameter_columns().items()}
    rows = [["parameter", *(name.replace("_", " ") for name in _NUMERIC_COLUMNS), "refers to", "note"]]
    # Tied entries, and those mirrored in a symmetric matrix, share one row with the labels that they have in common.
    entries: dict[object, tuple[int, list[str]]] = {}
    for index, note in enumerate(columns["note"]):
        if note != "fixed":
            labels = [*dict.fromkeys(filter(None, (columns[name][index] for name in ("state", "column", "term"))))]
            name, estimate, error = (columns[key][index] for key in ("parameter", "estimate", "standard_error"))
            key = (name.partition("[")[0], f"{estimate:.12g}", f"{error:.6g}") if error > 0 else index
            first_index, first_labels = entries.get(key, (index, labels))
            entries[key] = first_index, [label for label in first_labels if label in labels]
    for index, labels in entries.values():
        values, note = [columns[name][index] for name in _NUMERIC_COLUMNS], columns["note"][index]
        # An estimate on a boundary is shown without its rounding error.
        cells = ["" if np.isnan(value) else format_number(round(value, 12) if note else value) for value in values]
        rows.append([columns["parameter"][index], *cells, ", ".join(labels), note])
    return SummaryTable("", rows)


def has_inexpensive_intervals(fit: FitResult) -> bool:
    """Test whether a fit is small enough for its standard errors to be computed without a request.

    Parameters
    ----------
    fit : FitResult
        The fit.

    Returns
    -------
    bool
    """
    cost = fit.n_params * (fit.n_params + 10) * max(len(fit.data), _MIN_PASS_ROWS)
    return fit.has_standard_errors or cost <= _MAX_INTERVAL_ROWS


def _format_note(text: Text) -> Message:
    return Message("Note: ", text)


def _describe_fit(fit: FitResult) -> str:
    status = "Converged" if fit.converged else "NOT converged"
    starts = f"; {fit.n_best} of {fit.n_starts} starts reached this optimum" if fit.n_starts > 1 else ""
    return (
        f"{describe_structure(fit.model)}\n"
        f"Log-likelihood {fit.log_likelihood:.4f} on {fit.n_scored:,} rows with {fit.n_params:,} free parameters; "
        f"AIC {fit.aic:.2f}, BIC {fit.bic:.2f}\n"
        f"{status} after {fit.n_iter} update{'s' * (fit.n_iter != 1)}{starts}"
    )


def _tabulate_ranking(selection: SelectionResult) -> SummaryTable:
    rows = [["model", selection.criterion, "log-likelihood", "parameters", ""]]
    digits = 5 if selection.criterion == "holdout" else 3
    candidates = zip(selection.labels, selection.scores, selection.fits, selection.flaws, strict=True)
    for label, score, fit, flaw in candidates:
        rows.append([label, f"{score:.{digits}f}", f"{fit.log_likelihood:.3f}", str(fit.n_params), flaw])
    return SummaryTable("Best first", rows)


def _iterate_ranking_notes(selection: SelectionResult) -> Iterator[Text]:
    caveat = "Each log-likelihood is its fit's own, so those cannot be compared."
    fit_scores = [fit.aic if selection.criterion == "aic" else fit.bic for fit in selection.fits]
    if selection.resolutions:
        resolutions = islice(selection.resolutions.items(), _MAX_LISTED_RESOLUTIONS)
        spacings = ", ".join(f"{format_name(name)} to {resolution:.4g}" for name, resolution in resolutions)
        yield (
            f"The data is rounded (column {spacings}), so the scores use the probability of each value's grid cell. "
            + caveat
        )
    elif selection.criterion in ("aic", "bic") and list(selection.scores) != fit_scores:
        yield f"The scores count only the rows that every candidate can predict. {caveat}"
    collapsed = next((fit for fit in selection.fits if fit.degenerate), None)
    if collapsed is not None and not selection.best.degenerate:
        yield (
            t"A collapse inflates a likelihood, so those fits rank last and the winner has not beaten them. "
            t"{collapsed.warnings[0]}"
        )
