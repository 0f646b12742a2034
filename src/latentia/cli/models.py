"""Loading of saved models, and construction of the models that the options describe."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import latentia as lt
from latentia.cli.model_options import (
    MAX_ORDER,
    MAX_SPARSE_STATES,
    MAX_STATES,
    parse_arima_orders,
    parse_column_emissions,
    parse_emission_name,
    parse_factors,
    parse_orders,
    parse_states,
)
from latentia.cli.options import ModelOptions
from latentia.cli.topology import parse_state_mask, read_edges
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
lazy from latentia.core.arrays import Array
lazy from latentia.data.roles import Name
lazy from latentia.emissions.base import Emission
lazy from latentia.estimation.selection import Selection
lazy from latentia.io.data import Data
lazy from latentia.models.base import Model
lazy from latentia.models.continuous.linear import LinearGaussian
lazy from latentia.transitions.base import Transitions

_AMBIGUOUS_BASES = "NRYSWKMBDHV-"  # IUPAC codes for an uncertain nucleotide, and a gap.


class ModelInputs(NamedTuple):
    """The columns of --inputs, --regressors and --initial-inputs."""

    transitions: tuple[Name, ...]
    emission: tuple[Name, ...]
    initial: tuple[Name, ...]


def load_model(path: Path) -> Model:
    """Load a saved model.

    Parameters
    ----------
    path : Path
        File written by `model.save` or `latentia fit --out`.

    Returns
    -------
    Model
        The model.
    """
    if not isinstance(model := lt.load(path), Model):
        raise ModelError(f"{path} must hold a model; got a {type(model).__name__}.")
    return model


def validate_saved_sizes(path: Path) -> None:
    """Reject a saved model whose size exceeds the limits, without the cost of importing Numba to load it.

    Parameters
    ----------
    path : Path
        Model file, which need not exist.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        prefix = file.read(1 << 16)
    # The transitions follow the emission, so a prefix of a large file may not show whether they are sparse.
    max_states = MAX_SPARSE_STATES if b'"SparseMarkov"' in prefix or len(prefix) == 1 << 16 else MAX_STATES
    for key, size in re.findall(rb'"(states|order)":\s*(\d{1,30})\b', prefix):
        validate_integer(f'"{key.decode()}" in {path}', int(size), 0, max_states if key == b"states" else MAX_ORDER)


def build_candidates(
    options: ModelOptions,
    data: Data,
    find_column: Callable[[str], Name],
    labels: Sequence[Name],
    symbols: Sequence[Name],
    model_inputs: ModelInputs,
) -> Sequence[Model]:
    """Build the unfitted models that the options describe.

    Parameters
    ----------
    options : ModelOptions
        Validated options.
    data : Data
        Data with its column roles assigned.
    find_column : callable
        Resolves a column name that an option gives.
    labels, symbols : sequence
        Distinct values of the label column, and of the observed column if it is text. Either may be empty.
    model_inputs : ModelInputs
        The inputs of each component of an HMM.

    Returns
    -------
    sequence of Model
        One model for each combination of `--states` and `--order`.
    """
    inputs = list(cast("Sequence[Name]", data.inputs or ()))  # The command line gives roles only as column names.
    if options.arima is not None:  # For "auto" this model serves only to read the data.
        order, seasonal_order = parse_arima_orders(options) or ((0, 0, 0), None)
        return [lt.ARIMA(order, seasonal_order, options.constant, inputs)]
    if options.kinematic is not None:
        if inputs:
            raise ModelError("--kinematic takes no --inputs.")
        return [_add_regimes(lt.kinematic(dimensions=len(data.columns or ()), order=options.kinematic), options)]
    if options.factors is not None:
        if inputs:
            raise ModelError("--factors takes no --inputs.")
        orders, constant = parse_orders(options) if options.order else [1], options.constant is not False
        return [lt.DynamicFactor(count, order, constant) for count in parse_factors(options) for order in orders]
    trials: Name | None = None
    if options.trials:
        trials = int(options.trials) if options.trials.isdecimal() else find_column(options.trials)
    if options.structural is not None:
        return [_add_regimes(_build_structural(options, inputs, trials), options)]
    if options.states is None and options.edges is None and not labels:
        raise ModelError("Specify a model: --states 3, --states 2-6 to select, --structural level, or --model FILE.")

    labels_are_names = list(labels) != list(range(len(labels)))
    state_choices: list[int | Sequence[str]] = [
        cast(list[str], list(labels)) if labels_are_names and states == len(labels) else states
        for states in (parse_states(options) if options.states else [len(labels)])
    ]
    is_gaussian = options.order or options.structure or options.tied or options.tie or options.components
    if not (options.emission or symbols or is_gaussian) and _is_binary(data):
        options = replace(options, emission="bernoulli")
    emissions = [
        _build_emission(options, order, trials, find_column, symbols, model_inputs.emission)
        for order in parse_orders(options)
    ]
    transitions = _build_transitions(options, [name for name in model_inputs.transitions if name != trials])
    if options.edges is not None:
        if transitions is not None:
            raise ModelError("--inputs cannot be combined with --edges.")
        states, transitions = read_edges(options.edges, data.columns or ())
        state_choices = [states]

    def build_model(states: int | Sequence[str], emission: Emission) -> Model:
        if options.mixture:
            return lt.MixtureModel(states, emission)
        initial = "stationary" if options.stationary else lt.Initial(inputs=model_inputs.initial)
        if options.initial_states:
            mask = parse_state_mask("--initial-states", options.initial_states, states)
            initial = lt.Initial(mask / mask.sum())
        final = parse_state_mask("--final-states", options.final_states, states) if options.final_states else None
        return lt.HMM(states, emission, transitions, initial, final=final)

    return [build_model(states, emission) for states in state_choices for emission in emissions]


def _add_regimes(model: Model, options: ModelOptions) -> Model:
    """With --regimes, let every parameter but the observation noise switch."""
    if options.regimes is None:
        return model
    regimes = [cast("LinearGaussian", model)] * options.regimes
    method = lt.IMM() if options.imm else None
    return lt.SwitchingLinear(regimes, initial="stationary", tied="observation_variance", method=method)


def create_arima_selector(
    options: ModelOptions, data: Data, fit_options: Mapping[str, object]
) -> Callable[[Data], Selection[Model]] | None:
    """Bind the options of `--arima auto` to `lt.select_arima`.

    Parameters
    ----------
    options : ModelOptions
        Validated options.
    data : Data
        Data with its column roles assigned.
    fit_options : mapping
        The given options of `lt.fit`, of which only the seed applies.

    Returns
    -------
    callable or None
        A function of the data, or None without `--arima auto`.
    """
    if options.arima != "auto":
        return None
    if unused := fit_options.keys() - {"seed"}:
        raise ModelError(f"--arima auto runs its own search, so omit --{min(unused).replace('_', '-')}.")
    selector = partial(
        lt.select_arima,
        season=int(options.season or 1),
        regressors=cast("Sequence[Name]", data.inputs or ()),
        constant=options.constant,
        seed=cast(int, fit_options["seed"]),
    )
    return cast("Callable[[Data], Selection[Model]]", selector)


def _is_binary(data: Data) -> bool:
    """Return whether every observed value is 0, 1 or missing."""
    columns = (chunk.get_column(name) for chunk in data.table.iterate_chunks() for name in data.columns or ())
    return all(not column.levels and _are_binary(column.values) for column in columns)


def _are_binary(values: Array) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1) | (values != values)).all())


def _build_emission(
    options: ModelOptions,
    order: int,
    trials: Name | None,
    find_column: Callable[[str], Name],
    symbols: Sequence[Name],
    regressors: tuple[Name, ...],
) -> Emission:
    column_emissions = parse_column_emissions(options)
    shared_name = options.emission or ("categorical" if symbols else "gaussian")
    class_names = {parse_emission_name(name)[0] for name in column_emissions.values() or [shared_name]}
    has_gaussian_options = options.tied or options.structure or (order and "Categorical" not in class_names)
    if has_gaussian_options and not class_names & {"Gaussian", "Autoregressive"}:
        raise ModelError(
            "--order, --structure and --tied apply only to --emission gaussian; --order to categorical too."
        )
    if trials is None and "Binomial" in class_names:
        raise ModelError("--emission binomial needs --trials: a number, or the column that holds it.")
    if trials is not None and not class_names & {"Binomial", "Multinomial"}:
        raise ModelError("--trials applies only to --emission binomial or multinomial.")
    is_nucleotides = not column_emissions and set("ACG") <= set(symbols) <= set("ACGTU" + _AMBIGUOUS_BASES)

    def build_named_emission(name: str) -> Emission:
        class_name, is_zero_inflated = parse_emission_name(name)
        arguments: dict[str, object] = {}
        if class_name in ("Gaussian", "Autoregressive"):
            arguments = {"structure": options.structure or "full", "tied": options.tied}
            if class_name == "Autoregressive" or order:
                class_name, arguments["order"] = "Autoregressive", order if options.order else 1
                arguments["form"] = options.form or "intercept"
        elif class_name in ("Binomial", "Multinomial"):
            arguments = {"trials": trials}
        elif class_name == "Categorical" and is_nucleotides:
            arguments = {"symbols": "ACGU" if "U" in symbols else "ACGT", "missing": _AMBIGUOUS_BASES}
        if class_name == "Categorical" and order and not class_names & {"Gaussian", "Autoregressive"}:
            arguments["order"] = order
        if options.tie:
            arguments["tied"] = options.tie.split(",")
        if regressors:
            arguments["inputs"] = regressors
        if options.exposure:
            if class_name not in ("Poisson", "NegativeBinomial", "Gamma"):
                raise ModelError("--exposure applies only to --emission poisson, negative-binomial or gamma.")
            arguments["exposure"] = find_column(options.exposure)
        emission: Emission = getattr(lt, class_name)(**arguments)
        if options.components is not None:
            emission = lt.Mixture(options.components, emission)
        return lt.ZeroInflated(emission) if is_zero_inflated else emission

    if not column_emissions:
        return build_named_emission(shared_name)
    return lt.Independent(
        {find_column(column): build_named_emission(name) for column, name in column_emissions.items()}
    )


def _build_transitions(options: ModelOptions, inputs: list[Name]) -> Transitions | None:
    if options.durations is not None:
        if inputs:
            raise ModelError("--inputs cannot be combined with --durations.")
        class_name, is_zero_inflated = parse_emission_name(options.durations)
        durations: Emission = getattr(lt, class_name)()
        return lt.SemiMarkov(lt.ZeroInflated(durations) if is_zero_inflated else durations)
    if inputs and (options.season or options.mixture):
        raise ModelError(f"--inputs cannot be combined with {'--season' if options.season else '--mixture'}.")
    if options.lag is not None and not inputs:
        raise ModelError("--lag applies to inputs. Add --inputs.")
    if inputs:
        return lt.Logistic(inputs, lag=options.lag or 0)
    if not options.season:
        return None
    period = float(options.season) if re.fullmatch(r"\d+\.?\d*", options.season) else options.season
    return lt.Seasonal(period, 1 if options.harmonics is None else options.harmonics)


def _build_structural(options: ModelOptions, inputs: list[Name], trials: Name | None) -> Model:
    text, harmonics, ar_order = options.structural or "", options.harmonics, 0
    components = [component.strip().lower() for component in text.split(",")]
    periods: list[float] = []
    for component in components:
        if match := re.fullmatch(r"seasons?=(\d{1,18}(\.\d+)?)", component):
            periods.append(float(match[1]) if match[2] else int(match[1]))
        elif match := re.fullmatch(r"ar=(\d{1,18})", component):
            ar_order = int(match[1])
        elif component not in ("level", "trend", "damped", "cycle"):
            raise ModelError(
                f'--structural takes level, trend, damped, season=N, cycle and ar=N, with commas; got "{text}".'
            )
    if harmonics is None and any(period % 1 for period in periods):
        raise ModelError(f'A season whose period is not an integer needs --harmonics; got "{text}".')
    return lt.structural(
        "level" in components,
        "trend" in components or "damped" in components,
        periods if harmonics is None else dict.fromkeys(periods, harmonics),
        [name for name in inputs if name != trials],
        damped="damped" in components,
        cycle="cycle" in components,
        ar=ar_order,
        family=(options.emission or "gaussian").lower().replace("-", "_"),
        trials=trials,
    )
