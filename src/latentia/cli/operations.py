"""The commands that apply a saved model."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Protocol, cast

import numpy as np

import latentia as lt
from latentia.cli import inputs, outputs
from latentia.cli.messages import print_message
from latentia.cli.models import load_model
from latentia.cli.options import (
    DEFAULT_FORECAST_STEPS,
    BacktestArguments,
    HorizonOptions,
    OperationArguments,
    OutputOptions,
)
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
from latentia.data.dataset import get_indices_in_sequence
from latentia.io.data import Data
from latentia.io.files.options import ReadOptions
from latentia.io.files.reading import read_table
from latentia.io.large.dataset import iterate_result_chunks

# These import Numba, which _load_model_and_data overlaps with reading the file.
lazy from latentia.cli import columns, streaming
lazy from latentia.estimation.backtest.run import BacktestOptions, compute_backtest_columns
lazy from latentia.estimation.posterior.result import Posterior
lazy from latentia.inference.results import Result, create_sequence_columns
lazy from latentia.models.base import Model
lazy from latentia.models.continuous.base import ContinuousModel
lazy from latentia.models.continuous.linear import LinearGaussian
lazy from latentia.models.continuous.switching import SwitchingLinear
lazy from latentia.models.hmm import HMM
lazy from latentia.reporting.summary import format_text_summary

_DEFAULT_SAMPLE_ROWS = 100
_MAX_PATH_COLUMNS = 1000


class _RowScores(Protocol):
    """What every model's `filter` result has in common."""

    log_densities: Floats


def run_decode(arguments: OperationArguments, by_segment: bool, path_count: int | None, labels: str | None) -> None:
    """Write the most probable state path.

    Parameters
    ----------
    arguments : OperationArguments
        Model, input and output.
    by_segment : bool
        Whether to write one row per run of a state, instead of appending to the input's rows.
    path_count : int or None
        Number of best paths to append, as `state_1`, `state_2` and so on.
    labels : str or None
        Column of known states.
    """
    if path_count is not None and (by_segment or labels is not None):
        raise ModelError("--n-best cannot be combined with --segments or --labels.")
    with _load_model_and_data(arguments, labels=labels) as (model, data):
        if not isinstance(model, HMM):
            raise ModelError(f"The model in {arguments.model} has continuous states, so use `latentia smooth`.")
        if path_count is not None:
            paths = model.decode_n_best(data, validate_integer("--n-best", path_count, 1, _MAX_PATH_COLUMNS))
            print_message(f"Log probabilities: {', '.join(f'{path.log_prob:.4f}' for path in paths)}")
            states = {f"state_{rank}": path.get_columns()["state"] for rank, path in enumerate(paths, 1)}
            outputs.write_table(arguments.output_options, [states], data.table)
            return
        decoded = model.decode(data, use_labels=labels is not None)
        if by_segment:
            outputs.write_table(arguments.output_options, [decoded.get_segment_columns(keep_time_type=True)])
        else:
            _append_result(arguments, data, decoded)


def run_filter(arguments: OperationArguments, gate: float | None, sensor_sd: str | None) -> None:
    """Append the filtered states to a file's rows, or to rows as they arrive through a pipe.

    Parameters
    ----------
    arguments : OperationArguments
        Model, input and output.
    gate : float or None
        Probability that a valid row is accepted.
    sensor_sd : str or None
        Column of the observation noise's standard deviations.
    """
    output_format, load = outputs.resolve_format(arguments.output_options), load_model
    if sensor_sd is not None:
        arguments, load = _assign_sensor_column(arguments, sensor_sd), _load_model_with_sensor_noise
    if arguments.file == "-" and arguments.output_options.is_stdout and streaming.can_stream(output_format):
        model = load(arguments.model)
        create_stream = model.stream if gate is None else partial(_require_gating(model).stream, gate=gate)
        streaming.filter_stdin(model, create_stream, arguments.input_options, output_format)
        return
    with _load_source_and_data(arguments, load) as (model, data):
        if gate is None:
            _append_result(arguments, data, model.filter(data))
        else:
            filtered = _require_gating(model).filter(data, gate=gate)
            _append_gated_result(arguments, data, filtered, filtered.rejected)


def run_smooth(arguments: OperationArguments, gate: float | None, sensor_sd: str | None) -> None:
    """Append the smoothed states to a file's rows.

    Parameters
    ----------
    arguments : OperationArguments
        Model, input and output.
    gate : float or None
        Probability that a valid row is accepted.
    sensor_sd : str or None
        Column of the observation noise's standard deviations.
    """
    load = _load_model_or_posterior
    if sensor_sd is not None:
        arguments, load = _assign_sensor_column(arguments, sensor_sd), _load_model_with_sensor_noise
    with _load_source_and_data(arguments, load) as (model, data):
        if gate is None:
            _append_result(arguments, data, model.smooth(data))
        else:
            gated = _require_gating(model)
            _append_gated_result(arguments, data, gated.smooth(data, gate=gate), gated.filter(data, gate=gate).rejected)


def run_score(arguments: OperationArguments, per_row: bool, per_sequence: bool) -> None:
    """Write a file's log-likelihood and number of rows.

    Parameters
    ----------
    arguments : OperationArguments
        Model, input and output.
    per_row : bool
        Whether to append each row's log density instead.
    per_sequence : bool
        Whether to write each sequence's log-likelihood instead.
    """
    if per_row and per_sequence:
        raise ModelError("Pass either --per-row or --per-sequence, not both.")
    with _load_model_and_data(arguments) as (model, data):
        if per_sequence:
            scores = model.score_sequences(dataset := model.prepare_data(data))
            keys = create_sequence_columns(dataset, np.arange(len(scores)))
            outputs.write_table(arguments.output_options, [keys | {"log_likelihood": scores}])
        elif per_row:
            filtered_chunks = cast(Iterator[_RowScores], iterate_result_chunks(model.filter(data)))
            chunks = ({"log_density": chunk.log_densities} for chunk in filtered_chunks)
            outputs.write_table(arguments.output_options, chunks, data.table)
        else:
            metrics = {"log_likelihood": model.log_likelihood(data), "n_rows": len(data)}
            outputs.write_metrics(arguments.output_options, metrics)


def run_forecast(arguments: OperationArguments, horizon: HorizonOptions) -> None:
    """Write a forecast, with each row's number of steps ahead.

    Parameters
    ----------
    arguments : OperationArguments
        Model, input and output.
    horizon : HorizonOptions
        Number of steps, or the file of future rows.
    """
    options = arguments.input_options
    read_options = ReadOptions(decimal=options.decimal, encoding=options.encoding, date_format=options.date_format)
    future_table = read_table(horizon.future, read_options) if horizon.future else None
    with _load_source_and_data(arguments, _load_model_or_posterior, horizon.future) as (model, data):
        if future_table is None:
            forecast = model.forecast(data, DEFAULT_FORECAST_STEPS if horizon.steps is None else horizon.steps)
        else:
            requirements = _get_model(model).requirements
            future = columns.assign_for_future(future_table, data.resolve_dataset(requirements).roles, requirements)
            forecast = model.forecast(data, horizon.steps, future=future)
    dataset, result_columns = forecast.data, dict(forecast.get_columns())
    if dataset.time_type.zone and (time_name := dataset.get_time_name()) in result_columns:
        result_columns[time_name] = dataset.get_output_times()
    steps_name = "ahead_" if "ahead" in result_columns else "ahead"
    steps_ahead = dataset.to_input_order(get_indices_in_sequence(dataset.sequence_offsets) + 1)
    outputs.write_table(arguments.output_options, [{steps_name: steps_ahead, **result_columns}])


def run_backtest(arguments: OperationArguments, options: BacktestArguments) -> None:
    """Write the scores of forecasts from rolling origins.

    Parameters
    ----------
    arguments : OperationArguments
        Model, input and output.
    options : BacktestArguments
        Origins, refits and scores.
    """
    with _load_model_and_data(arguments) as (model, data):
        table, _ = compute_backtest_columns(model, data, BacktestOptions(**asdict(options)))
    outputs.write_table(arguments.output_options, [table])


def run_sample(
    model_path: Path, row_count: int | None, future_path: str | None, seed: int, output_options: OutputOptions
) -> None:
    """Write simulated observations and their states.

    Parameters
    ----------
    model_path : Path
        Saved model.
    row_count : int or None
        Number of rows.
    future_path : str or None
        File with the rows' times and inputs, instead of `row_count`.
    seed : int
        Random seed.
    output_options : OutputOptions
        Destination and format.
    """
    _validate_output(output_options, model_path, future_path)
    if row_count is not None and future_path is not None:
        raise ModelError("Pass either --rows or --future, not both.")
    model = load_model(model_path)
    rows: Data | int = _DEFAULT_SAMPLE_ROWS if row_count is None else row_count
    if future_path:
        rows = columns.assign_for_future(read_table(future_path), model.roles, model.requirements)
    outputs.write_table(output_options, [model.sample(rows, seed=seed).get_columns()])


def run_show(path: Path) -> None:
    """Print the summary of a saved model or posterior.

    Parameters
    ----------
    path : Path
        The file.
    """
    source = _load_model_or_posterior(path)
    print(format_text_summary(source) if isinstance(source, Model) else source)


def _append_result(arguments: OperationArguments, data: Data, result: Result) -> None:
    chunks = (chunk.get_columns() for chunk in iterate_result_chunks(result))
    outputs.write_table(arguments.output_options, chunks, data.table)


def _append_gated_result(arguments: OperationArguments, data: Data, result: Result, rejected: Bools) -> None:
    outputs.write_table(arguments.output_options, [result.get_columns() | {"rejected": rejected}], data.table)


def _assign_sensor_column(arguments: OperationArguments, column: str) -> OperationArguments:
    if arguments.input_options.inputs is not None:
        raise ModelError("Pass either --sensor-sd or --inputs, not both.")
    return replace(arguments, input_options=replace(arguments.input_options, inputs=column))


def _load_model_with_sensor_noise(path: Path) -> Model:
    """Load a model, and make its only input the standard deviation of every observed cell."""
    model = load_model(path)
    if not isinstance(model, LinearGaussian | SwitchingLinear) or _reads_inputs(model):
        raise ModelError(f"--sensor-sd needs a linear or switching model without inputs, unlike the one in {path}.")
    identity = np.eye(model.observed_column_count or 1)
    return model.with_observation_cov(lambda u: u[0] ** 2 * identity)


def _reads_inputs(model: LinearGaussian | SwitchingLinear) -> bool:
    regimes = [model] if isinstance(model, LinearGaussian) else model.regimes
    has_control = any(regime.control is not None for regime in regimes)
    return has_control or "u" in model.row_arguments or bool(model.roles.inputs or model.requirements.inputs)


def _require_gating(model: object) -> ContinuousModel:
    if not isinstance(model, ContinuousModel):
        raise ModelError(f"--gate needs a Kalman or switching model; got a {type(model).__name__}.")
    return model


def _validate_output(options: OutputOptions, *input_paths: Path | str | None) -> None:
    outputs.validate_output_paths([options.out], input_paths)
    outputs.resolve_format(options)


def _load_model_or_posterior(path: Path) -> Model | Posterior[Model]:
    if not isinstance(source := lt.load(path), Model) and not isinstance(source, Posterior):
        raise ModelError(f"{path} must hold a model or a posterior; got a {type(source).__name__}.")
    return source


def _load_model_and_data(
    arguments: OperationArguments, labels: str | None = None
) -> AbstractContextManager[tuple[Model, Data]]:
    return _load_source_and_data(arguments, load_model, labels=labels)


@contextmanager
def _load_source_and_data[S: Model | Posterior[Model]](
    arguments: OperationArguments, load: Callable[[Path], S], future_path: str | None = None, labels: str | None = None
) -> Iterator[tuple[S, Data]]:
    """Yield the model and its data. DuckDB reads on another thread while this one imports Numba."""
    file, options = arguments.file, arguments.input_options
    _validate_output(arguments.output_options, arguments.model, file, future_path)
    read_options = inputs.create_read_options(options)
    with inputs.connect_cluster(options), ThreadPoolExecutor(1) as pool:
        pending_read = None
        if file != "-" and Path(file).is_file() and arguments.model.is_file():
            pending_read = pool.submit(copy_context().run, inputs.read_input, file, read_options)
        source = load(arguments.model)
        model = _get_model(source)
        table = pending_read.result() if pending_read else inputs.read_input(file, read_options)
        label_column = None if labels is None else columns.find_column(table, labels)
        data = columns.assign_for_saved_model(table, options, model, label_column)
        inputs.print_interpretation(data.table, data.resolve_dataset(model.requirements))
        yield source, data


def _get_model(source: Model | Posterior[Model]) -> Model:
    return source if isinstance(source, Model) else source.model
