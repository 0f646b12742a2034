"""`latentia fit`."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import latentia as lt
from latentia.cli import inputs, models, outputs
from latentia.cli.messages import EXIT_INTERRUPTED, EXIT_NOT_CONVERGED, exit_with_message, print_message, render_message
from latentia.cli.model_options import validate_model_options
from latentia.cli.options import FitArguments, InputOptions, ModelOptions, OutputOptions, SearchOptions
from latentia.core.errors import LatentiaError

# These import Numba, so they wait until the arguments are validated.
lazy from latentia.cli import columns
lazy from latentia.data.roles import Name
lazy from latentia.data.tables import Table
lazy from latentia.estimation.result import Fit
lazy from latentia.estimation.selection import Selection
lazy from latentia.io.data import Data
lazy from latentia.models.base import Model
lazy from latentia.reporting.layout import format_text
lazy from latentia.reporting.summary import create_summary, has_inexpensive_intervals, tabulate_intervals


def run_fit(arguments: FitArguments) -> None:
    """Fit a model or select among candidates, write the requested files, and print the summary.

    Parameters
    ----------
    arguments : FitArguments
        Arguments of the command.
    """
    validate_model_options(arguments.model_options)
    model_path, checkpoint = arguments.model_options.model, arguments.search_options.checkpoint
    output_paths = [path for path in (arguments.out, arguments.report, arguments.parameters) if path]
    if "-" in map(str, (*output_paths, checkpoint)):
        raise LatentiaError('--out, --report, --parameters and --checkpoint must name files; got "-".')
    outputs.validate_output_paths(
        [*output_paths, checkpoint], [arguments.file, model_path, arguments.model_options.edges]
    )
    outputs.resolve_format(parameter_options := OutputOptions(out=arguments.parameters))
    saved_model = None if model_path is None else models.load_model(model_path)
    with inputs.connect_cluster(arguments.input_options):
        data, candidates = _prepare_data_and_candidates(arguments, saved_model)
        fit, selection = _fit_candidates(candidates, data, arguments)
        if arguments.out:
            fit.model.save(arguments.out)
        obstacle = _find_interval_obstacle(fit, arguments.standard_errors or bool(arguments.parameters))
        if arguments.report:
            (selection or fit).report(arguments.report, command=shlex.join(["latentia", *sys.argv[1:]]))
        format_fit = _format_metrics if arguments.json else _format_summary
        print(format_fit(fit, selection, has_intervals=not obstacle), flush=True)
        if arguments.parameters:
            outputs.write_table(parameter_options, [fit.compute_parameter_columns()])
    written = [str(path) for path in (arguments.out, arguments.report) if path]
    notes = [f"Wrote {' and '.join(written)}."] if written else []
    if obstacle:
        notes.insert(0, obstacle)
    if not arguments.out:
        notes.append("To keep the model, add --out model.json.")
    print_message(" ".join(notes))
    if not fit.converged and arguments.search_options.tol != 0:
        sys.exit(EXIT_NOT_CONVERGED)


def _prepare_data_and_candidates(arguments: FitArguments, saved_model: Model | None) -> tuple[Data, Sequence[Model]]:
    options = arguments.input_options
    table = inputs.read_input(arguments.file, inputs.create_read_options(options))
    label_column = None if arguments.labels is None else columns.find_column(table, arguments.labels)
    data, candidates = assign_data_and_candidates(table, options, arguments.model_options, label_column, saved_model)
    dataset = data.resolve_dataset(candidates[0].requirements)
    inputs.print_interpretation(table, dataset, label_column, lists_unused=options.columns is None)
    return data, candidates


def assign_data_and_candidates(
    table: Table,
    options: InputOptions,
    model_options: ModelOptions,
    label_column: Name | None,
    saved_model: Model | None,
) -> tuple[Data, Sequence[Model]]:
    """Assign the roles of a table's columns, and build the models to fit.

    Parameters
    ----------
    table : Table
        Input.
    options, model_options : InputOptions, ModelOptions
        Validated options.
    label_column : str, int or None
        Column of known states.
    saved_model : Model or None
        Content of `--model`.

    Returns
    -------
    data : Data
    candidates : sequence of Model
    """
    if saved_model is None:
        data = columns.assign_for_new_model(table, options, model_options, label_column)
        labels = [] if label_column is None else columns.list_distinct_values(table, label_column)
        observed = data.columns or ()
        is_text = len(observed) == 1 and next(table.iterate_chunks()).get_kind(observed[0]) == "text"
        symbols = columns.list_distinct_values(table, observed[0]) if is_text else []
        find_column = partial(columns.find_column, table)
        texts = options.inputs, model_options.regressors, model_options.initial_inputs
        model_inputs = models.ModelInputs(*(columns.parse_column_list(table, text) for text in texts))
        candidates = models.build_candidates(model_options, data, find_column, labels, symbols, model_inputs)
    else:
        data = columns.assign_for_saved_model(table, options, saved_model, label_column, detects_time=True)
        candidates = [saved_model]
    return data, candidates


def get_fit_options(search_options: SearchOptions) -> dict[str, Any]:
    """Convert the search options that were given to keyword arguments of `lt.select`.

    Parameters
    ----------
    search_options : SearchOptions
        Options of the command.

    Returns
    -------
    dict
    """
    options = {name: value for name, value in asdict(search_options).items() if value is not None}
    if "learn" in options:
        options["learn"] = options["learn"].split(",")
    return options


def _fit_candidates(
    candidates: Sequence[Model], data: Data, arguments: FitArguments
) -> tuple[Fit[Model], Selection[Model] | None]:
    options = get_fit_options(arguments.search_options)
    criterion = options.pop("criterion")
    if arguments.gate is not None:
        if len(candidates) > 1:
            raise LatentiaError("--gate applies to one model, not to a range of them.")
        options["gate"] = arguments.gate
    if selector := models.create_arima_selector(arguments.model_options, data, options):
        selection = selector(data)
        return selection.best, selection
    try:
        if len(candidates) == 1:
            return lt.fit(candidates[0], data, **options), None
        selection = lt.select(candidates, data, criterion=criterion, **options)
    except lt.FitInterrupted as interruption:
        path = arguments.out or _find_unused_path()
        interruption.fit.model.save(path)
        advice = "repeat the command" if "checkpoint" in options else f"fit with --model {path}"
        exit_with_message(f"Interrupted. The best model so far is in {path}. To continue, {advice}.", EXIT_INTERRUPTED)
    return selection.best, selection


def _find_unused_path() -> Path:
    paths = (Path(f"interrupted-{i}.json" if i > 1 else "interrupted.json") for i in count(1))
    return next(path for path in paths if not path.exists())


def _find_interval_obstacle(fit: Fit[Model], is_requested: bool) -> str:
    """Return the reason for omitting the standard errors, or an empty string once they are computed."""
    if not (is_requested or has_inexpensive_intervals(fit)):
        return "For the standard errors of a fit of this size, add --standard-errors."
    try:
        fit.compute_parameter_columns()
    except LatentiaError as error:
        return f"Standard errors are omitted. {error}"
    return ""


def _format_summary(fit: Fit[Model], selection: Selection[Model] | None, has_intervals: bool) -> str:
    blocks = create_summary(fit) if selection is None else create_summary(selection) + create_summary(fit)
    if has_intervals and not isinstance(fit.model, lt.ARIMA):  # An ARIMA summary has standard errors already.
        blocks += ["Parameters, with 95% intervals", tabulate_intervals(fit)]
    return format_text([render_message(block) if isinstance(block, str) else block for block in blocks])


def _format_metrics(fit: Fit[Model], selection: Selection[Model] | None, has_intervals: bool) -> str:
    metrics: dict[str, object] = {**fit.get_metrics(), "columns": fit.data.columns}
    if selection is not None:
        metrics["ranking"] = _to_records(selection.get_columns())
    if has_intervals:
        metrics["parameters"] = _to_records(fit.compute_parameter_columns())
    return outputs.format_json(metrics)


def _to_records(table: Mapping[str, Iterable[object]]) -> list[dict[str, object]]:
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
