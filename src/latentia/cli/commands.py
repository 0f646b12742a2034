"""The commands' signatures and `--help` texts. Their implementations are imported lazily."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer

import latentia as lt
from latentia.cli.options import (
    BacktestArguments,
    File,
    FitArguments,
    FitManyArguments,
    Gate,
    HorizonOptions,
    InputOptions,
    ModelFile,
    OperationArguments,
    OutputOptions,
    PosteriorArguments,
    Seed,
    SensorSd,
    declare_option,
)
lazy from latentia.cli import demo, fitting, many, models, movement, operations, posterior
lazy from latentia.cli.messages import handle_errors

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _register_command(function: Callable[..., None]) -> Callable[..., None]:
    """Add a command. A parameter whose type is a dataclass expands to that class's options."""

    @wraps(function)
    def run_command(**values: object) -> None:
        with handle_errors():
            if isinstance(model_path := values.get("model"), Path):
                models.validate_saved_sizes(model_path)
            _call_with_groups(function, values)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in _flatten_parameters(function)]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command(function.__name__.removeprefix("_run_").replace("_", "-"))(run_command)


def _flatten_parameters(function: Callable[..., object]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if _is_option_group(parameter):
            yield from _flatten_parameters(parameter.annotation)
        else:
            yield parameter


def _call_with_groups(function: Callable[..., object], values: Mapping[str, object]) -> object:
    """Call a function or constructor, building its dataclass arguments from the flat `values`."""
    arguments = {
        name: _call_with_groups(parameter.annotation, values) if _is_option_group(parameter) else values[name]
        for name, parameter in inspect.signature(function).parameters.items()
    }
    return function(**arguments)


def _is_option_group(parameter: inspect.Parameter) -> bool:
    return is_dataclass(parameter.annotation)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"latentia {lt.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the hidden states behind a time series.

    \b
    Examples:
      latentia demo
      latentia fit sales.csv --states 2-6 --out model.json --report report.html
      latentia decode model.json sales.csv --out states.csv
      latentia forecast model.json sales.csv --steps 12

    \b
    Exit codes:
      0 done, 2 bad input, 3 the fit did not converge (its outputs are still written), 130 interrupted.
    """


@_register_command
def _run_fit(arguments: FitArguments) -> None:
    """Learn a model from a file.

    \b
    Examples:
      latentia fit quakes.csv --columns count --emission poisson --states 2-6 --out model.json
      latentia fit laser.csv --columns intensity --states 6 --order 2 --report report.html
      latentia fit elk.csv --by id --states 2 --emission step=zero-inflated-gamma,angle=von-mises
      latentia fit rain.csv --time date --states 3 --emission zero-inflated-gamma --season year
      latentia fit sales.xlsx --columns units --structural level,trend,season=12 --out model.json
      latentia fit sales.csv --columns units --arima 0,1,1 --seasonal-order 0,1,1,12
      latentia fit sales.csv --columns units --arima auto --season 12
    """
    fitting.run_fit(arguments)


@_register_command
def _run_fit_many(arguments: FitManyArguments) -> None:
    """Learn one model for each series of a file.

    It writes a table with each series' scores or error. If a series failed, the exit code is 3.

    \b
    Example:
      latentia fit-many sales.csv --by shop --columns units --arima auto --season 12 --forecast next.csv --steps 12
    """
    many.run_fit_many(arguments)


@_register_command
def _run_posterior(arguments: PosteriorArguments) -> None:
    """Sample the posterior of a model's parameters.

    smooth and forecast accept the saved draws as their MODEL. If the chains did not converge, the exit code is 3.

    \b
    Example:
      latentia posterior model.json quakes.csv --prior "emission.rates=gamma(2, scale=10)" --out posterior.json
    """
    posterior.run_posterior(arguments)


@_register_command
def _run_decode(
    *,
    segments: Annotated[bool, declare_option(None, "One row for each run of a state.", "--segments")] = False,
    n_best: Annotated[int | None, declare_option("N", "Append the N most probable paths, best first.")] = None,
    labels: Annotated[str | None, declare_option("COLUMN", "Known states that the path must agree with.")] = None,
    arguments: OperationArguments,
) -> None:
    """Append the most probable state to each row.

    \b
    Examples:
      latentia decode model.json quakes.csv --out states.csv
      latentia decode model.json genome.fa --segments
    """
    operations.run_decode(arguments, segments, n_best, labels)


@_register_command
def _run_filter(*, gate: Gate = None, sensor_sd: SensorSd = None, arguments: OperationArguments) -> None:
    """Append the state given the rows so far.

    Rows from a pipe are filtered as they arrive.

    \b
    Examples:
      latentia filter model.json quakes.csv --out filtered.parquet
      tail -f -n +1 sensor.csv | latentia filter model.json
    """
    operations.run_filter(arguments, gate, sensor_sd)


@_register_command
def _run_smooth(*, gate: Gate = None, sensor_sd: SensorSd = None, arguments: OperationArguments) -> None:
    """Append the state given all the rows.

    \b
    Example:
      latentia smooth model.json quakes.csv --out smoothed.csv
    """
    operations.run_smooth(arguments, gate, sensor_sd)


@_register_command
def _run_forecast(
    *,
    horizon: HorizonOptions,
    arguments: OperationArguments,
) -> None:
    """Forecast the rows that follow a file's.

    Each has its mean, standard deviation and 5%, 50% and 95% quantiles.

    \b
    Examples:
      latentia forecast model.json sales.csv --steps 12
      latentia forecast model.json sales.csv --future prices.csv
    """
    operations.run_forecast(arguments, horizon)


@_register_command
def _run_backtest(*, options: BacktestArguments, arguments: OperationArguments) -> None:
    """Score forecasts from rolling origins.

    The model is first refitted to the rows before the first origin, so that no forecast has seen its future.

    \b
    Example:
      latentia backtest model.json sales.csv --horizon 12 --season 12
    """
    operations.run_backtest(arguments, options)


@_register_command
def _run_score(
    *,
    per_row: Annotated[
        bool, declare_option(None, "Append each row's log density: low is surprising.", "--per-row")
    ] = False,
    per_sequence: Annotated[bool, declare_option(None, "One row for each sequence.", "--per-sequence")] = False,
    arguments: OperationArguments,
) -> None:
    """Compute a file's log-likelihood under a model.

    \b
    Examples:
      latentia score model.json held_out.csv --json
      latentia score model.json sensor.csv --per-row
    """
    operations.run_score(arguments, per_row, per_sequence)


@_register_command
def _run_movement(
    file: File = "-",
    *,
    geographic: Annotated[
        bool | None,
        declare_option(None, "Whether the columns are longitude and latitude.", "--geographic/--no-geographic"),
    ] = None,
    output_options: OutputOptions,
    input_options: InputOptions,
) -> None:
    """Append step lengths and turning angles to a track.

    Longitude and latitude also give east and north, in meters.

    \b
    Examples:
      latentia movement elk.csv | latentia fit --states 2 --emission step=gamma,angle=von-mises
      latentia movement gps.csv | latentia fit --kinematic 1
    """
    movement.run_movement(file, geographic, input_options, output_options)


@_register_command
def _run_sample(
    model: ModelFile,
    *,
    rows: Annotated[
        int | None, declare_option("N", "Number of rows. By default 100.", "--rows", "--steps", "-n")
    ] = None,
    future: Annotated[str | None, declare_option("FILE", "Instead of --rows, the rows' times and inputs.")] = None,
    seed: Seed = 0,
    output_options: OutputOptions,
) -> None:
    """Simulate from a model.

    \b
    Example:
      latentia sample model.json --rows 1000 --seed 1 --out simulated.csv
    """
    operations.run_sample(model, rows, future, seed, output_options)


@_register_command
def _run_show(model: ModelFile) -> None:
    """Print the parameters of a model or a posterior.

    \b
    Example:
      latentia show model.json
    """
    operations.run_show(model)


@_register_command
def _run_demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path("latentia-demo"),
) -> None:
    """Fit and draw an example.

    It finds the regions of the Lorenz attractor in which its motion is nearly linear.
    """
    demo.run_demo(out)
