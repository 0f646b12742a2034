"""`latentia fit-many`."""

import sys
from functools import partial
from pathlib import Path

import latentia as lt
from latentia.cli import inputs, outputs
from latentia.cli.fitting import assign_data_and_candidates, get_fit_options
from latentia.cli.messages import EXIT_NOT_CONVERGED, print_message
from latentia.cli.model_options import validate_model_options
from latentia.cli.models import create_arima_selector, load_model
from latentia.cli.options import DEFAULT_FORECAST_STEPS, FitManyArguments, OutputOptions
from latentia.core.errors import LatentiaError
from latentia.core.validation import validate_integer

# These import Numba, so they wait until the arguments are validated.
lazy from latentia.data.role_arguments import is_name
lazy from latentia.estimation.many import FitCollection
lazy from latentia.io.data import Data
lazy from latentia.io.files.options import ReadOptions
lazy from latentia.io.files.reading import read_table
lazy from latentia.models.base import Model


def run_fit_many(arguments: FitManyArguments) -> None:
    """Fit one model per series, and write the table of fits and any forecasts and models.

    Parameters
    ----------
    arguments : FitManyArguments
        Arguments of the command.
    """
    model_options, horizon = arguments.model_options, arguments.horizon
    forecast_options = OutputOptions(out=arguments.forecast)
    _validate_arguments(arguments, forecast_options)
    saved_model = None if model_options.model is None else load_model(model_options.model)
    options = get_fit_options(arguments.search_options)
    criterion = options.pop("criterion")
    with inputs.connect_cluster(arguments.input_options):
        table = inputs.read_input(arguments.file, inputs.create_read_options(arguments.input_options))
        data, candidates = assign_data_and_candidates(table, arguments.input_options, model_options, None, saved_model)
        if not data.by:
            raise LatentiaError("fit-many needs the column that identifies the series. Add --by.")
        fits: FitCollection[Model]
        if selector := create_arima_selector(model_options, data, options):
            fits = lt.fit_many(selector, data)
        elif len(candidates) > 1:
            fits = lt.fit_many(partial(lt.select, candidates), data, criterion=criterion, **options)
        else:
            fits = lt.fit_many(candidates[0], data, **options)
        forecasts = None
        if arguments.forecast:
            steps = DEFAULT_FORECAST_STEPS if horizon.steps is None and not horizon.future else horizon.steps
            forecasts = fits.compute_forecast_columns(steps, _read_future(arguments, data))
        parameters = fits.compute_parameter_columns() if arguments.parameters else None
    summary = fits.get_columns()
    if parameters:
        outputs.write_table(OutputOptions(out=arguments.parameters), [parameters])
    if arguments.models:
        summary["file"] = _save_models(fits, arguments.models)
    if forecasts:
        outputs.write_table(forecast_options, [forecasts])
    outputs.write_table(arguments.output_options, [summary])
    print_message(f"Fitted {len(fits):,} of {len(fits.series_keys):,} series.")
    if fits.errors or (arguments.search_options.tol != 0 and not all(fit.converged for fit in fits.values())):
        sys.exit(EXIT_NOT_CONVERGED)


def _validate_arguments(arguments: FitManyArguments, forecast_options: OutputOptions) -> None:
    validate_model_options(arguments.model_options)
    horizon, directory = arguments.horizon, arguments.models
    if (horizon.steps is not None or horizon.future) and not arguments.forecast:
        raise LatentiaError("--steps and --future describe forecasts. Name their file with --forecast.")
    if horizon.steps is not None:
        validate_integer("--steps", horizon.steps, 1)
    if arguments.forecast and forecast_options.is_stdout and arguments.output_options.is_stdout:
        raise LatentiaError("--forecast and the table of fits cannot both go to standard output. Add --out.")
    if directory and (any(directory.iterdir()) if directory.is_dir() else directory.exists()):
        raise LatentiaError(f"--models must name a new or empty directory; got {directory}.")
    if str(arguments.parameters) == "-":
        raise LatentiaError('--parameters must name a file; got "-".')
    input_paths = [arguments.file, arguments.model_options.model, arguments.model_options.edges, horizon.future]
    outputs.validate_output_paths([arguments.output_options.out, arguments.forecast, arguments.parameters], input_paths)
    for options in [arguments.output_options, forecast_options, OutputOptions(out=arguments.parameters)]:
        outputs.resolve_format(options)


def _read_future(arguments: FitManyArguments, data: Data) -> Data | None:
    if not arguments.horizon.future:
        return None
    options = arguments.input_options
    read_options = ReadOptions(decimal=options.decimal, encoding=options.encoding, date_format=options.date_format)
    table = read_table(arguments.horizon.future, read_options)
    return Data(table, by=data.by, time=data.time if is_name(data.time) and table.has_column(data.time) else None)


def _save_models(fits: FitCollection[Model], directory: Path) -> list[str]:
    """Save each model under its series' index, since a key need not be a valid file name. Return the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = {key: directory / f"{index}.json" for index, key in enumerate(fits.series_keys)}
    for key, fit in fits.items():
        fit.model.save(paths[key])
    return [str(path) if key in fits else "" for key, path in paths.items()]
