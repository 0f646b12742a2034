"""`lt.fit` for a `StateSpace`: iterated filtering from several starts, refinement and profile likelihoods."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message, Option
from latentia.data.dataset import SequenceDataset
from latentia.estimation.parameter_labels import label_parameters, list_parameter_names
from latentia.estimation.particles.coordinates import SearchCoordinates
from latentia.estimation.particles.iterated_filtering import PASS_COUNT, run_starts
from latentia.estimation.particles.likelihood import FilterSettings, ParticleLikelihood, average_estimates
from latentia.estimation.particles.local_search import LocalSearch
from latentia.estimation.particles.response_surface import Surface
from latentia.estimation.progress import ProgressBar
from latentia.estimation.result import Fit
from latentia.estimation.specification import FitSpecification
from latentia.estimation.uncertainty import get_critical_value
from latentia.models.continuous.state_space import StateSpace

DEFAULT_START_COUNT = 4
_PILOT_RUN_COUNT, _FINAL_RUN_COUNT = 6, 16
_SEARCH_VARIANCE, _SEARCH_COUNT_RANGE = 0.15, (1000, 20_000)  # Of one log-likelihood estimate, and its particles.
_REFINEMENT_POINTS_PER_PARAMETER = 14
_MAX_SOUND_ERROR = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class ParticleFit(Fit[StateSpace]):
    """A `Fit` whose log-likelihood is a Monte Carlo estimate, and whose intervals are profile-likelihood intervals.

    Attributes
    ----------
    log_likelihood_error : float
        Standard error of `log_likelihood`.
    """

    log_likelihood_error: float
    _coordinates: SearchCoordinates
    _settings: FilterSettings
    _surface: Surface
    _profile_seed: int
    _profile_bounds: dict[float, Floats] = field(default_factory=dict)

    @override
    def compute_parameter_columns(self, level: float = 0.95) -> dict[str, Any]:
        critical_value, coordinates = get_critical_value(level), self._coordinates
        if level not in self._profile_bounds:
            search = LocalSearch(ParticleLikelihood(self.model, self.data), coordinates, self._settings)
            rng = np.random.default_rng(self._profile_seed)
            self._profile_bounds[level] = search.find_profile_bounds(self._surface, critical_value, rng)
        low, high = self._profile_bounds[level]
        names, keys = list_parameter_names(self.model), self.model.get_parameter_keys()
        parameters = self.model.get_parameters()
        entry_keys = np.array([keys[name] for name, value in parameters.items() for _ in range(value.size)])
        learned_rows = np.concatenate([np.flatnonzero(entry_keys == key) for key in coordinates.shapes])
        bounds, notes = np.full((2, len(names)), np.nan), np.full(len(names), "fixed", object)
        bounds[:, learned_rows], notes[learned_rows] = (low, high), "profile"
        return {
            "parameter": names,
            "estimate": np.concatenate([value.ravel() for value in parameters.values()]),
            "standard_error": (bounds[1] - bounds[0]) / (2 * critical_value),
            "low": bounds[0],
            "high": bounds[1],
            "note": notes.tolist(),
            **label_parameters(self.model, self.data),
        }

    @override
    def parameter_covariance(self) -> NoReturn:
        raise ModelError("A particle likelihood is too noisy for a covariance. Use fit.parameters() for intervals.")

    @override
    def interval(self, function: Callable[[StateSpace], ArrayLike], level: float = 0.95) -> NoReturn:
        raise ModelError("A particle likelihood is too noisy for the delta method. Use fit.parameters() for intervals.")


def fit_state_space(
    specification: FitSpecification[StateSpace, SequenceDataset],
    start_count: int | None,
    max_iter: int,
    rng: np.random.Generator,
    progress_bar: ProgressBar,
) -> ParticleFit:
    """Maximize the likelihood of a `StateSpace` over its `params`.

    Parameters
    ----------
    specification : FitSpecification
        The model, its prepared data and the names to learn.
    start_count : int or None
        Number of starts. The first is the model's values, and the others are drawn around them.
    max_iter : int
        Upper limit on the passes of iterated filtering from each start.
    rng : numpy.random.Generator
        Source of all randomness.
    progress_bar : ProgressBar
        Counts the filters.

    Returns
    -------
    ParticleFit
    """
    dataset, start_count = specification.data, start_count or DEFAULT_START_COUNT
    coordinates = SearchCoordinates(specification.model.replace_unchecked(roles=dataset.roles), specification.learn)
    if not (scored_row_count := int(np.count_nonzero(~np.isnan(dataset.to_floats()).all(axis=1)))):
        raise DataError("Every row of the data is missing, so there is nothing to fit.")
    likelihood = ParticleLikelihood(coordinates.model, dataset, progress_bar)
    path, best_count = run_starts(likelihood, coordinates, start_count, min(max_iter, PASS_COUNT), rng)
    path_params = [coordinates.create_model(vector).params for vector in path[:-1]]
    coordinates, surface, settings = _refine_estimate(likelihood, coordinates, path[-1], rng)
    history = likelihood.estimate_many(path_params, settings.scale_count(1 / 4), rng)
    model = coordinates.create_model(surface.center)
    # New filters give the reported value, since the largest of the search's noisy values is biased upward.
    settings = likelihood.update_lookahead(model.params, settings, rng)
    values = likelihood.estimate_many([model.params] * _FINAL_RUN_COUNT, settings.scale_count(2), rng)
    log_likelihood, error = average_estimates(values)
    converged = surface.converged and error < _MAX_SOUND_ERROR
    continue_option = Option("model", code="lt.fit(fit.model, data)")
    warning = Message(
        t"The fit had not converged; its log-likelihood has a Monte Carlo error of {error:.2g}. Continue with "
        t"{continue_option}, declare the ranges of params in {'constraints':parameter}, or give the observations more "
        t"noise so that more particles survive."
    )
    note = Message(t"The log-likelihood is a particle estimate, with a standard error of {error:.2g}.")
    return ParticleFit(
        model=model,
        log_likelihood=log_likelihood,
        history=np.array([*history, log_likelihood]),
        converged=converged,
        n_iter=len(history),
        n_params=len(surface.center),
        n_scored=scored_row_count,
        n_starts=start_count,
        n_best=best_count,
        e_steps=len(history) + likelihood.run_count,
        degenerate=False,
        warnings=() if converged else (warning,),
        occupancy=None,
        _objective_notes=(note,),
        _specification=specification,
        log_likelihood_error=error,
        _coordinates=coordinates,
        _settings=settings,
        _surface=surface,
        _profile_seed=int(rng.integers(2**63)),
    )


def _refine_estimate(
    likelihood: ParticleLikelihood, coordinates: SearchCoordinates, vector: Floats, rng: np.random.Generator
) -> tuple[SearchCoordinates, Surface, FilterSettings]:
    """Find the local maximum near `vector`. Return it with the coordinates and the settings that it is expressed in."""
    params = coordinates.create_model(vector).params
    settings = likelihood.choose_settings(params, _SEARCH_VARIANCE, _SEARCH_COUNT_RANGE, rng)
    coarse = settings.scale_count(1 / 4)
    values = likelihood.estimate_many([params] * _PILOT_RUN_COUNT, coarse, rng)
    if not (values := values[np.isfinite(values)]).size:
        raise DataError(
            t"The likelihood is zero at the best values that the search found: no particle can produce the data. "
            t"Start from other {'params':parameter}, give the observations more noise, or mark outliers as missing."
        )
    evaluate_params = partial(likelihood.estimate_once, settings=coarse, rng=rng)
    coordinates, scales = coordinates.adapt_to_likelihood(evaluate_params, vector, float(values.mean()))
    surface, is_free = Surface(coordinates.start, np.diag(scales)), np.full(len(vector), True)
    function = LocalSearch(likelihood, coordinates, coarse).create_function(surface.center, is_free, rng)
    surface = function.approach_maximum(surface)
    function = LocalSearch(likelihood, coordinates, settings).create_function(surface.center, is_free, rng)
    point_count = _REFINEMENT_POINTS_PER_PARAMETER * len(vector)
    return coordinates, function.refine_maximum(surface, point_count, min_round_count=2), settings
