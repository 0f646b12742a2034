"""The groups of options that commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

DEFAULT_FORECAST_STEPS = 10


def declare_option(metavar: str | None, help_text: str, *flags: str) -> object:
    """Declare an option, for use in `Annotated`.

    Parameters
    ----------
    metavar : str or None
        Placeholder for the value, or None for a switch.
    help_text : str
        Description in `--help`.
    *flags : str
        Spellings, which default to the parameter's name. A switch that gives one has no "--no-" form.

    Returns
    -------
    object
        Typer's description of the option.
    """
    return typer.Option(*flags, metavar=metavar, help=help_text, show_default=False)


File = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="CSV or other text, gzip, Parquet, JSON Lines, xlsx, npy or FASTA; - for standard input.",
        show_default=False,
    ),
]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model that `fit --out` or Python saved.")]
ParameterFile = Annotated[
    Path | None, declare_option("FILE", "Write a table of the estimates, standard errors and 95% intervals.")
]
SensorSd = Annotated[
    str | None, declare_option("COLUMN", "Each row's standard deviation of a linear model's observation noise.")
]
Gate = Annotated[
    float | None, declare_option("P", "Reject outliers of a Kalman model, but accept this fraction of valid rows.")
]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="The same seed gives the same result.")]


@dataclass(frozen=True)
class InputOptions:
    """Column roles and the format of the input file."""

    columns: Annotated[
        str | None, declare_option("A,B", "The observed columns. By default the model's, or else the measurements.")
    ] = None
    by: Annotated[str | None, declare_option("COLUMN", "The column that identifies each row's sequence.")] = None
    time: Annotated[str | None, declare_option("COLUMN", "Each row's time: numbers or dates.")] = None
    step: Annotated[
        str | None,
        declare_option("STEP", "The time between rows, such as 1d or 0.5. Skipped steps are then missing rows."),
    ] = None
    inputs: Annotated[str | None, declare_option("A,B", "Known values that drive the transitions, or regressors.")] = (
        None
    )
    separator: Annotated[str | None, declare_option("CHAR", "The cell separator: a character, tab or space.")] = None
    decimal: Annotated[str | None, declare_option("MARK", "The decimal mark: . or ,")] = None
    encoding: Annotated[str, declare_option("NAME", "Such as cp1252 or utf-16. By default utf-8.")] = "utf-8"
    header: Annotated[
        bool | None, declare_option(None, "Whether the table has a header row.", "--header/--no-header")
    ] = None
    skip: Annotated[int | None, declare_option("N", "Lines to skip above the table.")] = None
    skip_footer: Annotated[int | None, declare_option("N", "Rows to skip at the end of the table.")] = None
    blank_rows: Annotated[str | None, declare_option("skip|missing", "How to treat a blank row.")] = None
    missing: Annotated[str | None, declare_option("A,B", 'Codes for a missing cell, such as -999, or "" for none.')] = (
        None
    )
    date_format: Annotated[str | None, declare_option("FORMAT", "The format of dates, such as %d/%m/%Y.")] = None
    sheet: Annotated[str | None, declare_option("NAME", "The sheet of a workbook.")] = None
    scheduler: Annotated[str | None, declare_option("ADDRESS", "Run on the Dask cluster with this scheduler.")] = None
    device: Annotated[Literal["cpu", "cuda"], declare_option("cpu|cuda", "Where an HMM processes the data.")] = "cpu"

    @property
    def missing_codes(self) -> list[str] | None:
        """The items of --missing."""
        return None if self.missing is None else [code.strip() for code in self.missing.split(",") if code.strip()]


@dataclass(frozen=True)
class ModelOptions:
    """The model to fit."""

    states: Annotated[
        str | None, declare_option("3|2-6|A,B", "Number of hidden states, a range to select from, or their names.")
    ] = None
    emission: Annotated[
        str | None,
        declare_option(
            "NAME",
            "gaussian (the default), student-t, poisson, negative-binomial, bernoulli, binomial, multinomial, "
            "categorical, gamma, log-normal, beta, von-mises or log-likelihoods; zero-inflated-NAME; or one for each "
            "column, as step=gamma,angle=von-mises.",
        ),
    ] = None
    order: Annotated[
        str | None, declare_option("N|0-4", "Number of earlier rows that a row depends on, or a range.")
    ] = None
    structure: Annotated[
        str | None, declare_option("full|diagonal|spherical", "The structure of Gaussian covariances.")
    ] = None
    tied: Annotated[bool, declare_option(None, "One covariance for all states.", "--tied")] = False
    tie: Annotated[
        str | None, declare_option("A,B", "Parameters that all states share, such as coefficients,covariances.")
    ] = None
    form: Annotated[
        str | None, declare_option("intercept|mean", "What switches in an autoregression. Hamilton's model is mean.")
    ] = None
    regressors: Annotated[
        str | None, declare_option("A,B", "Columns that each state's mean depends on. A text column is categorical.")
    ] = None
    exposure: Annotated[str | None, declare_option("COLUMN", "A column that multiplies each state's rate.")] = None
    initial_inputs: Annotated[
        str | None, declare_option("A,B", "Columns that the distribution of each first state depends on.")
    ] = None
    components: Annotated[int | None, declare_option("N", "Make each state a mixture of N components.")] = None
    trials: Annotated[str | None, declare_option("N|COLUMN", "The number of trials, for binomial.")] = None
    lag: Annotated[int | None, declare_option("0|1", "With 1, transitions take --inputs from the row before.")] = None
    season: Annotated[
        str | None,
        declare_option("PERIOD", "Seasonal transitions: year, week, day or a number. For --arima auto, a number."),
    ] = None
    harmonics: Annotated[
        int | None, declare_option("N", "Number of harmonics of a season. For --season, 1 by default.")
    ] = None
    durations: Annotated[
        str | None, declare_option("NAME", "A semi-Markov model with poisson or negative-binomial visit lengths.")
    ] = None
    edges: Annotated[
        Path | None, declare_option("FILE", "Instead of --states, the allowed transitions: columns from, to, weight.")
    ] = None
    initial_states: Annotated[str | None, declare_option("A,B", "The states in which a sequence may start.")] = None
    final_states: Annotated[str | None, declare_option("A,B", "The states in which a sequence may end.")] = None
    stationary: Annotated[
        bool, declare_option(None, "Start in the chain's stationary distribution.", "--stationary")
    ] = False
    mixture: Annotated[
        bool, declare_option(None, "A mixture model: the order of the rows is ignored.", "--mixture")
    ] = False
    structural: Annotated[
        str | None,
        declare_option(
            "PARTS", "A Kalman model instead of --states, from level, trend, damped, season=N, cycle and ar=N."
        ),
    ] = None
    arima: Annotated[
        str | None, declare_option("P,D,Q|auto", "An ARIMA model instead of --states. Any --inputs are its regressors.")
    ] = None
    seasonal_order: Annotated[str | None, declare_option("P,D,Q,S", "The seasonal orders and period of --arima.")] = (
        None
    )
    constant: Annotated[
        bool | None, declare_option(None, "Whether the model has a mean or drift.", "--constant/--no-constant")
    ] = None
    factors: Annotated[
        str | None, declare_option("2|1-4", "A dynamic factor model: the number of factors, or a range to select from.")
    ] = None
    kinematic: Annotated[
        int | None, declare_option("ORDER", "A Kalman model of motion: 1 for constant velocity, 2 for acceleration.")
    ] = None
    regimes: Annotated[
        int | None, declare_option("N", "Let the process noise of --kinematic or --structural switch between N levels.")
    ] = None
    imm: Annotated[bool, declare_option(None, "Filter the --regimes by the IMM, not Kim's filter.", "--imm")] = False
    model: Annotated[Path | None, declare_option("FILE", "A saved model to start from, instead of all the above.")] = (
        None
    )


@dataclass(frozen=True)
class SearchOptions:
    """Options of `lt.fit` and `lt.select`."""

    criterion: Annotated[
        str, declare_option("bic|aic|icl|holdout", "The criterion that selects within a range. By default bic.")
    ] = "bic"
    starts: Annotated[int | None, declare_option("N", "Number of starts. By default it depends on the size.")] = None
    max_iter: Annotated[int | None, declare_option("N", "Maximum number of iterations per start.")] = None
    tol: Annotated[
        float | None, declare_option("NATS", "Stop when the estimated remaining gain per row is below this.")
    ] = None
    learn: Annotated[str | None, declare_option("A,B", "The parameters of a Kalman model to learn.")] = None
    seed: Seed = 0
    checkpoint: Annotated[Path | None, declare_option("FILE", "Save the fit's state here, and resume from it.")] = None


@dataclass(frozen=True)
class OutputOptions:
    """Destination and format of a table of results."""

    out: Annotated[
        Path | None,
        declare_option("FILE", "Write here, not to standard output: .csv, .tsv, .parquet, .json or .jsonl."),
    ] = None
    format: Annotated[
        str | None, declare_option("csv|tsv|parquet|json|jsonl", "By default, from the extension of --out.")
    ] = None
    json: Annotated[bool, declare_option(None, "Short for --format json.", "--json")] = False

    @property
    def is_stdout(self) -> bool:
        """Whether the results go to standard output."""
        return self.out is None or str(self.out) == "-"


@dataclass(frozen=True, kw_only=True)
class FitArguments:
    """Arguments of `latentia fit`."""

    file: File = "-"
    out: Annotated[Path | None, declare_option("FILE", "Save the model here, as JSON.")] = None
    report: Annotated[Path | None, declare_option("FILE", "Write an HTML page with the summary and plots.")] = None
    parameters: ParameterFile = None
    json: Annotated[
        bool, declare_option(None, "Print the fit's metrics as JSON, instead of the summary.", "--json")
    ] = False
    standard_errors: Annotated[
        bool, declare_option(None, "Print standard errors even for a large fit.", "--standard-errors")
    ] = False
    gate: Gate = None
    model_options: ModelOptions
    labels: Annotated[str | None, declare_option("COLUMN", "The true state, in the rows where it is known.")] = None
    input_options: InputOptions
    search_options: SearchOptions


@dataclass(frozen=True)
class HorizonOptions:
    """The rows to forecast."""

    steps: Annotated[int | None, declare_option("N", "Number of rows to forecast. By default 10.")] = None
    future: Annotated[str | None, declare_option("FILE", "Instead of --steps, the future rows' times and inputs.")] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class FitManyArguments:
    """Arguments of `latentia fit-many`."""

    file: File = "-"
    output_options: OutputOptions
    forecast: Annotated[Path | None, declare_option("FILE", "Write every series' forecast here.")] = None
    horizon: HorizonOptions
    parameters: ParameterFile = None
    models: Annotated[Path | None, declare_option("DIR", "Save every series' model in this directory.")] = None
    model_options: ModelOptions
    input_options: InputOptions
    search_options: SearchOptions


@dataclass(frozen=True)
class BacktestArguments:
    """Options of `lt.run_backtest`."""

    horizon: Annotated[int, declare_option("N", "Rows to forecast from each origin. By default 1.")] = 1
    start: Annotated[int | None, declare_option("N", "Rows before the first origin. By default half.")] = None
    stride: Annotated[int, declare_option("N", "Rows between origins. By default 1.")] = 1
    refit: Annotated[
        bool, declare_option(None, "Whether to refit to the rows before the first origin.", "--refit/--no-refit")
    ] = True
    refit_every: Annotated[int | None, declare_option("N", "Fit again after every N rows.")] = None
    season: Annotated[int, declare_option("N", "Lag of the naive forecast that scales the MASE. By default 1.")] = 1
    level: Annotated[float, declare_option("P", "Probability of the intervals. By default 0.95.")] = 0.95
    details: Annotated[bool, declare_option(None, "One row per forecast, instead of averages.", "--details")] = False
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class OperationArguments:
    """Arguments of every command that applies a saved model to a file."""

    model: ModelFile
    file: File = "-"
    output_options: OutputOptions
    input_options: InputOptions


@dataclass(frozen=True, kw_only=True)
class PosteriorArguments:
    """Arguments of `latentia posterior`."""

    model: ModelFile
    file: File = "-"
    out: Annotated[Path | None, declare_option("FILE", "Save the draws here, as JSON.")] = None
    prior: Annotated[
        list[str] | None, declare_option("NAME=DISTRIBUTION", "A parameter's prior, from scipy.stats. Repeatable.")
    ] = None
    draws: Annotated[int, declare_option("N", "Draws per chain. By default 1000.")] = 1000
    chains: Annotated[int, declare_option("N", "Number of chains. By default 4.")] = 4
    warmup: Annotated[int | None, declare_option("N", "Tuning steps per chain. By default it depends on the size.")] = (
        None
    )
    learn: Annotated[str | None, declare_option("A,B", "The parameters of a Kalman model to learn.")] = None
    seed: Seed = 0
    input_options: InputOptions
