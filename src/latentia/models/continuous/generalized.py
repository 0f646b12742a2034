"""`lt.structural`, and the model that it returns for observations that are not Gaussian."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.core.validation import create_generator, validate_choice, validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Name, Roles
from latentia.inference.continuous_results import Sample
from latentia.jit.functions.signatures import Function
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.params import ParamValue, freeze_value
from latentia.models.continuous.predefined import parse_named_params
from latentia.models.continuous.structural import CycleLike, SeasonsLike, Structural
from latentia.parameters.constraints import Constraint
from latentia.parameters.fixed import Fixed, parse_fixed_masks
lazy from latentia.inference.laplace import families
lazy from latentia.inference.laplace.method import LaplaceMethod
lazy from latentia.inference.laplace.sites import SignalProblem
lazy from latentia.inference.protocols import InferenceMethod

FAMILY_NAMES = ("poisson", "negative_binomial", "binomial", "gamma")
_SIGNAL_ARGUMENTS = ("level", "trend", "seasons", "regressors", "damped", "cycle", "ar")

type NamedParams = Mapping[str, ArrayLike | None] | None


def structural(
    level: bool = True,
    trend: bool = False,
    seasons: SeasonsLike = (),
    regressors: Sequence[Name] = (),
    *,
    damped: bool = False,
    cycle: CycleLike = False,
    ar: int = 0,
    family: str = "gaussian",
    trials: int | str | None = None,
    params: NamedParams = None,
    fixed: Fixed = None,
) -> Structural | GeneralizedStructural:
    """Create a model of one column from a level, seasons, a cycle, an autoregression and a regression.

    A damped slope, the cycle and the autoregression start in their stationary distributions. The other states start
    exactly diffuse.

    Parameters
    ----------
    level : bool, default True
        Whether the level follows a random walk.
    trend : bool, default False
        Whether the level has a slope, which follows a random walk. Without `level` this gives a smooth trend.
    seasons : int, list of int or dict, optional
        Periods in rows. An integer period has one effect per row. A dict of period to harmonics uses that many sine
        waves, which also suits a long or fractional period: ``{7: 3, 365.25: 4}``.
    regressors : sequence of str, optional
        Input columns. Their constant coefficients are states.
    damped : bool, default False
        Whether the slope decays toward zero, by the factor `trend_damping` per row.
    cycle : bool or (float, float), default False
        Whether to add a damped stochastic cycle, or the bounds of its period in rows.
    ar : int, default 0
        Order of a stationary autoregressive component.
    family : {"gaussian", "poisson", "negative_binomial", "binomial", "gamma"}, default "gaussian"
        Distribution of the observations. The components sum to the mean if it is Gaussian, to the log odds if it is
        binomial, and otherwise to the logarithm of the mean.
    trials : int or str, optional
        For the binomial family, the number of trials or the column that holds it. Defaults to 1.
    params : dict, optional
        Any of `observation_variance`, `level_variance`, `trend_variance`, `season_12_variance`, `cycle_variance`,
        `ar_variance`, `trend_damping`, `cycle_period`, `cycle_damping` and `ar_coefficients`. In place of
        `observation_variance`, the negative binomial and gamma families have a `dispersion`.
    fixed : str or list of str, optional
        Entries of `params` that `lt.fit` must not change. It estimates all others.

    Returns
    -------
    Structural or GeneralizedStructural
        For the Gaussian family, a `LinearGaussian` whose matrices follow from `params`.

    Examples
    --------
    >>> model = lt.structural(trend=True, seasons=4)
    >>> list(model.params)
    ['observation_variance', 'level_variance', 'trend_variance', 'season_4_variance']
    >>> list(lt.structural(ar=1, family="negative_binomial").params)
    ['dispersion', 'level_variance', 'ar_variance', 'ar_coefficients']
    """
    validate_choice("family", family, ("gaussian", *FAMILY_NAMES))
    if family == "gaussian":
        _parse_trials(trials, family)
        return Structural(level, trend, seasons, regressors, params, fixed, damped=damped, cycle=cycle, ar=ar)
    return GeneralizedStructural(family, level, trend, seasons, regressors, damped, cycle, ar, trials, params, fixed)


def _parse_trials(trials: int | str | None, family: str) -> int | str | None:
    if trials is not None and family != "binomial":
        raise ModelError(t"{'trials':parameter} applies only to {Option('family', 'binomial')}; got {family!r}.")
    return trials if isinstance(trials, str | None) else validate_integer("trials", trials, 1)


class GeneralizedStructural(ContinuousModel):
    """A structural model whose components sum to the logarithm of the observations' mean, or to their log odds.

    Parameters
    ----------
    family, level, trend, seasons, regressors, damped, cycle, ar, trials, params, fixed
        As for `lt.structural`.
    roles : Roles, optional
        Column roles, which `lt.fit` records.

    Attributes
    ----------
    signal : Structural
        The model of that sum, which has no observation noise.
    """

    saved_type = "GeneralizedStructural"

    def __init__(
        self,
        family: str,
        level: bool = True,
        trend: bool = False,
        seasons: SeasonsLike = (),
        regressors: Sequence[Name] = (),
        damped: bool = False,
        cycle: CycleLike = False,
        ar: int = 0,
        trials: int | str | None = None,
        params: NamedParams = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        validate_choice("family", family, FAMILY_NAMES)
        self.family, self.trials = family, _parse_trials(trials, family)
        self.signal = signal = Structural(level, trend, seasons, regressors, damped=damped, cycle=cycle, ar=ar)
        super().__init__(None, None, signal.names, roles)
        bounds = {"dispersion": "positive"} if family in ("negative_binomial", "gamma") else {}
        constraints = bounds | {
            key: each for key, each in (signal.constraints or {}).items() if "observation" not in key
        }
        values = parse_named_params(params, constraints, {"ar_coefficients": (signal.ar,)})
        self.__setstate__({name: getattr(signal, name) for name in (*_SIGNAL_ARGUMENTS, "state_groups", "n_states")})
        self.__setstate__({"constraints": constraints} | self._convert_params(values))
        for key, value in values.items():
            if value is not None:
                self._create_constraint(key, value).validate_value(key, np.asarray(value))
        if family == "gamma" and values["dispersion"] == 0:
            raise ModelError(t'The gamma family needs {"params":parameter}["dispersion"] above zero; got 0.')
        self.fixed = parse_fixed_masks(fixed, values, "params", aliases=self.get_parameter_keys())

    def _convert_params(self, params: Mapping[str, ParamValue | None]) -> dict[str, object]:
        values = {key: value for key, value in params.items() if key != "dispersion" and value is not None}
        return {"params": dict(params), "signal": self.signal.with_values({"observation_variance": 0.0} | values)}

    @override
    def with_values(self, values: Mapping[str, ParamValue]) -> Self:
        changes = {key: freeze_value(value) for key, value in values.items()}
        return self.replace_unchecked(**self._convert_params(self.params | changes))

    @override
    def _create_constraint(self, key: str, value: ParamValue | None) -> Constraint:
        if key == "ar_coefficients":
            return self.signal.get_constraints()[f"params.{key}"]
        return super()._create_constraint(key, value)

    @override
    def get_functions(self) -> dict[str, Function]:
        return {}

    @cached_property
    @override
    def row_arguments(self) -> frozenset[str]:
        return frozenset(["u"] if self.requirements.inputs else [])

    @cached_property
    @override
    def requirements(self) -> DataRequirements:
        inputs = dict.fromkeys([*self.signal.regressors, *([self.trials] if isinstance(self.trials, str) else [])])
        return replace(self.signal.requirements, roles=self.roles, inputs=tuple(inputs))

    @override
    def resolve_method(self, method: object, /) -> InferenceMethod[Self]:
        if method is not None:
            raise ModelError(
                t"A structural model with {Option('family', self.family)} has diffuse states and no Gaussian noise, so "
                t"it takes no {'method':parameter}; got {method!r}."
            )
        return LaplaceMethod()

    def create_family(self, inputs: Floats | None, /) -> families.Family:
        """Create the distribution of the observations given the signal.

        Parameters
        ----------
        inputs : ndarray of shape (rows, inputs), or None

        Returns
        -------
        Family
        """
        if unset_names := self.list_unset_parameters():
            option = Option("model", code="lt.fit(model, data)")
            raise ModelError(t"This model has no values for {', '.join(unset_names)}. Pass them, or use {option}.")
        if self.family == "binomial":
            if not isinstance(self.trials, str):
                return families.Binomial(np.array(self.trials or 1.0, float))
            return families.Binomial(np.asarray(inputs)[:, self.requirements.inputs.index(self.trials)])
        if self.family == "gamma":
            return families.Gamma(self.params["dispersion"])
        dispersion = self.params.get("dispersion")
        return families.NegativeBinomial(dispersion) if dispersion else families.Poisson()

    def create_problem(self, dataset: SequenceDataset, /) -> SignalProblem:
        """Validate the observations, and combine them with the model.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        SignalProblem
            Its dataset is in memory, and has only the regressors as inputs.
        """
        rows, count = dataset.load_rows(), len(self.signal.regressors)
        self.signal.get_column_count(rows)
        family = self.create_family(rows.inputs)
        if (
            isinstance(family, families.Binomial)
            and (is_invalid := (family.trials < 0) | (family.trials % 1 > 0)).any()
        ):
            raise DataError(
                t"Column {self.trials:column} has {family.trials[is_invalid][0]:g} at row "
                t"{rows.get_row_number(is_invalid.argmax()):row}, but a number of trials is a non-negative integer."
            )
        if rows.columns and (is_invalid := family.find_invalid(rows.to_floats()[:, 0])).any():
            rows.reject_cell(int(is_invalid.argmax()), 0, t"{Option('family', self.family)} takes {family.support}.")
        if rows.inputs is not None:
            rows = replace(rows, inputs=rows.inputs[:, :count] if count else None, input_names=rows.input_names[:count])
        return SignalProblem(self.signal, rows, family)

    @override
    def sample(self, rows: DataSource, *, seed: Seed = None) -> Sample[Self]:
        dataset, rng = self._prepare_simulation(rows), create_generator(seed)
        problem = self.create_problem(dataset)
        states, signal = self.signal.simulate_rows(problem.dataset, rng)
        return Sample.from_paths(
            self, dataset, states, problem.family.draw_observations(signal[:, :, 0], rng)[:, :, None]
        )
