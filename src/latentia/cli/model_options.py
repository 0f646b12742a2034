"""Parsing and validation of `ModelOptions`. Nothing here imports Numba, so invalid options are rejected quickly."""

import re
from collections.abc import Sequence
from dataclasses import fields
from difflib import get_close_matches

from latentia.cli.messages import to_kebab_case
from latentia.cli.options import ModelOptions
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer

MAX_CANDIDATES = 200
MAX_STATES, MAX_ORDER, MAX_KINEMATIC_ORDER = 1024, 1000, 3  # Copies of the library's limits.
MAX_SPARSE_STATES, MAX_REGIMES = 100_000, 64
EMISSION_CLASS_NAMES = (
    *("Gaussian", "Autoregressive", "StudentT", "Poisson", "NegativeBinomial", "Bernoulli", "Binomial"),
    *("Multinomial", "Categorical", "Gamma", "LogNormal", "Beta", "VonMises", "LogLikelihoods"),
)
_EMISSION_ALIASES = {"normal": "Gaussian", "ar": "Autoregressive", "t": "StudentT"}
_ZERO_INFLATED_PREFIX = "zeroinflated"
# The options that describe a complete model, and the other options that each allows.
_EXCLUSIVE_OPTIONS = {
    "arima": ("seasonal_order", "constant", "season"),
    "model": (),
    "structural": ("harmonics", "emission", "trials", "regimes", "imm"),
    "factors": ("order", "constant"),
    "kinematic": ("regimes", "imm"),
}
_CONFLICTING_OPTIONS = {
    "edges": ("states", "mixture", "season", "lag", "durations"),
    "initial_states": ("mixture", "stationary", "initial_inputs"),
    "final_states": ("mixture",),
}


def validate_model_options(options: ModelOptions) -> None:
    """Reject options that conflict or exceed a limit.

    Parameters
    ----------
    options : ModelOptions
        Options of `latentia fit`.
    """
    specified = {field.name for field in fields(options) if getattr(options, field.name) is not field.default}
    for name, allowed in _EXCLUSIVE_OPTIONS.items():
        if name in specified and (conflicting := specified - {name, *allowed}):
            raise ModelError(f"--{name} describes the complete model, so omit --{min(conflicting).replace('_', '-')}.")
    parse_arima_orders(options)
    if options.constant is not None and options.arima is None and options.factors is None:
        raise ModelError("--constant applies to --arima and --factors.")
    if options.harmonics is not None and options.season is None and "season" not in (options.structural or ""):
        raise ModelError("--harmonics requires a season. Add --season.")
    if options.form is not None and (options.form not in ("intercept", "mean") or not options.order):
        raise ModelError(f'--form must be intercept or mean, and requires --order; got "{options.form}".')
    if options.initial_inputs and (options.mixture or options.stationary):
        raise ModelError("--initial-inputs describes the first state, so it takes no --mixture or --stationary.")
    if options.regimes is not None and (specified.isdisjoint({"kinematic", "structural"}) or options.emission):
        raise ModelError("--regimes applies to --kinematic and a Gaussian --structural. For an HMM, use --states.")
    if options.imm and options.regimes is None:
        raise ModelError("--imm applies to a switching model. Add --regimes.")
    for name, excluded in _CONFLICTING_OPTIONS.items():
        if name in specified and (conflicting := specified.intersection(excluded)):
            raise ModelError(f"--{name} cannot be combined with --{min(conflicting)}.".replace("_", "-"))
    if options.tie and options.tied:
        raise ModelError("--tied means --tie covariances. Pass only --tie.")
    if options.mixture and (options.season or options.stationary or options.lag is not None):
        raise ModelError("--mixture ignores the order of the rows, so it takes no --season, --stationary or --lag.")
    if options.durations is not None:
        if options.mixture or options.season or options.lag is not None:
            raise ModelError("--durations describes the transitions, so it takes no --mixture, --season or --lag.")
        if parse_emission_name(options.durations)[0] not in ("Poisson", "NegativeBinomial"):
            raise ModelError(f'--durations must be poisson or negative-binomial; got "{options.durations}".')
    states, orders = parse_states(options), parse_orders(options)
    largest = states[-1]
    validate_integer("--states", largest if isinstance(largest, int) else len(largest), 1, MAX_STATES)
    validate_integer("--kinematic", options.kinematic or 0, 0, MAX_KINEMATIC_ORDER)
    validate_integer("--order", orders[-1], 0, MAX_ORDER)
    if options.regimes is not None:
        validate_integer("--regimes", options.regimes, 2, MAX_REGIMES)
    if options.components is not None:
        validate_integer("--components", options.components, 1)
    if (count := len(parse_factors(options)) * len(orders)) > MAX_CANDIDATES and options.factors:
        raise ModelError(f"--factors and --order give {count:,} candidates, past the limit of {MAX_CANDIDATES}.")
    if (count := len(states) * len(orders)) > MAX_CANDIDATES:
        raise ModelError(f"--states and --order give {count:,} candidates, past the limit of {MAX_CANDIDATES}.")
    for name in parse_column_emissions(options).values() or [options.emission or "gaussian"]:
        parse_emission_name(name)


def parse_states(options: ModelOptions) -> Sequence[int | list[str]]:
    """Parse `--states`.

    Parameters
    ----------
    options : ModelOptions
        Options of `latentia fit`.

    Returns
    -------
    sequence
        Each candidate's number of states in increasing order, or one list of state names.
    """
    text = options.states or "1"
    if "," in text and re.search(r"[^\W\d]", text):
        return [[name.strip() for name in text.split(",")]]
    return _parse_integers("--states", text)


def parse_factors(options: ModelOptions) -> Sequence[int]:
    """Parse `--factors`.

    Parameters
    ----------
    options : ModelOptions
        Parsed options.

    Returns
    -------
    sequence of int
        The candidate numbers of factors, in increasing order.
    """
    return _parse_integers("--factors", options.factors or "1")


def parse_orders(options: ModelOptions) -> Sequence[int]:
    """Parse `--order`.

    Parameters
    ----------
    options : ModelOptions
        Options of `latentia fit`.

    Returns
    -------
    sequence of int
        Each candidate's autoregressive order, in increasing order.
    """
    return _parse_integers("--order", options.order or "0")


def parse_arima_orders(options: ModelOptions) -> tuple[list[int], list[int] | None] | None:
    """Parse `--arima` and `--seasonal-order`.

    Parameters
    ----------
    options : ModelOptions
        Options of `latentia fit`.

    Returns
    -------
    tuple or None
        The arguments `order` and `seasonal_order` of `lt.ARIMA`, or None if `--arima` is absent or "auto".
    """
    if options.arima in (None, "auto"):
        if options.seasonal_order is not None:
            raise ModelError("--seasonal-order needs --arima P,D,Q. With --arima auto, give the period as --season.")
        if options.arima and not re.fullmatch(r"\d{1,18}", options.season or "1"):
            raise ModelError(f'With --arima auto, --season must be a number of rows; got "{options.season}".')
        return None
    if options.season is not None:
        raise ModelError("With --arima P,D,Q, give the period in --seasonal-order P,D,Q,S and omit --season.")

    def parse_list(flag: str, text: str, example: str) -> list[int]:
        items = [item.strip() for item in text.strip("()").split(",")]
        if len(items) != example.count(",") + 1 or not all(re.fullmatch(r"\d{1,18}", item) for item in items):
            raise ModelError(f'{flag} must be {example.count(",") + 1} integers, such as {example}; got "{text}".')
        return list(map(int, items))

    order, seasonal_text = parse_list("--arima", options.arima, "1,1,1"), options.seasonal_order
    return order, None if seasonal_text is None else parse_list("--seasonal-order", seasonal_text, "0,1,1,12")


def parse_column_emissions(options: ModelOptions) -> dict[str, str]:
    """Parse `--emission a=gamma,b=beta`.

    Parameters
    ----------
    options : ModelOptions
        Options of `latentia fit`.

    Returns
    -------
    dict
        Emission name by column. It is empty if `--emission` is a single name.
    """
    if options.emission is None or "=" not in options.emission:
        return {}
    items = [item.rpartition("=") for item in options.emission.split(",")]
    emissions = {column: name for column, _, name in items}
    if "" in emissions or len(emissions) < len(items):
        raise ModelError(
            "--emission must be one name, or name each column once, as in step=gamma,angle=von-mises; "
            f'got "{options.emission}".'
        )
    return emissions


def parse_emission_name(name: str) -> tuple[str, bool]:
    """Resolve the name of an emission, ignoring case, hyphens, underscores and spaces.

    Parameters
    ----------
    name : str
        Name such as "zero-inflated-gamma".

    Returns
    -------
    class_name : str
        One of `EMISSION_CLASS_NAMES`.
    is_zero_inflated : bool
        Whether the name has that prefix.
    """
    normalized = re.sub(r"[-_ ]", "", name.lower())
    class_names = {class_name.lower(): class_name for class_name in EMISSION_CLASS_NAMES} | _EMISSION_ALIASES
    if (class_name := class_names.get(normalized.removeprefix(_ZERO_INFLATED_PREFIX))) is None:
        choices = list(map(to_kebab_case, EMISSION_CLASS_NAMES))
        hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name.lower(), choices, 1))
        raise ModelError(f'There is no emission "{name}".{hint} Choose {", ".join(choices)} or zero-inflated-NAME.')
    return class_name, normalized.startswith(_ZERO_INFLATED_PREFIX)


def _parse_integers(flag: str, text: str) -> Sequence[int]:
    if match := re.fullmatch(r"(\d{1,18})[-–](\d{1,18})", text):
        if integers := range(int(match[1]), int(match[2]) + 1):
            return integers
    elif re.fullmatch(r"\d{1,18}(,\d{1,18})*", text):
        return sorted({int(item) for item in text.split(",")})
    raise ModelError(f'{flag} must be an integer such as 3, or an increasing range such as 2-6; got "{text}".')
