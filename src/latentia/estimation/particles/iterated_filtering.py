"""Iterated filtering (IF2: Ionides, Nguyen, Atchadé, Stoev and King 2015).

Each particle carries its own parameter vector, which takes a random walk, so resampling moves the swarm of vectors
toward the maximum. The walk shrinks from one pass to the next. Between passes, the swarm is summarized by its mean and
covariance.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.threads import parallel_map
from latentia.data.dataset import SequenceDataset
from latentia.estimation.particles.coordinates import SearchCoordinates, map_to_range
from latentia.estimation.particles.likelihood import FilterSettings, ParticleLikelihood, average_estimates
from latentia.estimation.progress import ProgressBar
from latentia.jit.functions.signatures import CallSignature, Function, flatten_params, unflatten_params
from latentia.models.continuous.params import ParamValue
from latentia.models.continuous.state_space import StateSpace

PASS_COUNT = 20
_SWARM_STEPS, _SWARM_SIZE_RANGE = 1_000_000, (1000, 2000)  # Particles × rows of one pass, and particles.
_SCORE_RUN_COUNT = 6
_FIRST_WALK_SIZE, _LAST_WALK_SIZE = 1.0, 0.1  # Standard deviation of the walk over a whole pass, in each coordinate.
# Replaces a log density of -inf or NaN, so that a pass from a poor start continues after a row that no particle fits.
_MIN_LOG_DENSITY = -1e9

type _Settings = Mapping[str, Floats]


def run_starts(
    likelihood: ParticleLikelihood,
    coordinates: SearchCoordinates,
    start_count: int,
    pass_count: int,
    rng: np.random.Generator,
) -> tuple[Floats, int]:
    """Run iterated filtering from several starts, on threads.

    Parameters
    ----------
    likelihood : ParticleLikelihood
    coordinates : SearchCoordinates
        Their ranges and units are adapted in place.
    start_count, pass_count : int
        Number of starts, and of passes from each. The first start is the model's values.
    rng : numpy.random.Generator

    Returns
    -------
    path : ndarray of shape (pass_count + 1, entries)
        The best start, and the mean of its swarm after each pass.
    best_count : int
        Number of starts that did about as well.
    """
    row_count = len(likelihood.dataset)
    swarm = FilterSettings(int(np.clip(_SWARM_STEPS // row_count, *_SWARM_SIZE_RANGE)))
    coordinates.infer_ranges(likelihood.is_defined)
    coordinates.calibrate_units(partial(likelihood.estimate_once, settings=swarm, rng=rng), row_count)
    iterated_filter = IteratedFilter(coordinates, likelihood.dataset, likelihood.progress_bar)

    def run_start(task: tuple[int, np.random.Generator]) -> Floats:
        index, generator = task
        start = coordinates.start + (index > 0) * generator.standard_normal(len(coordinates.start)) / 2
        return iterated_filter.find_maximum(start, swarm.particle_count, pass_count, generator)

    runs = parallel_map(run_start, list(enumerate(rng.spawn(start_count))))
    points = [coordinates.create_model(path[-1]).params for path in runs for _ in range(_SCORE_RUN_COUNT)]
    values = likelihood.estimate_many(points, swarm, rng).reshape(start_count, -1)
    scores, errors = np.transpose([average_estimates(row) for row in values])
    best = int(scores.argmax())
    return runs[best], int(np.count_nonzero(scores >= scores[best] - 1 - 2 * errors[best]))


class IteratedFilter:
    """The model whose state is extended by its parameter vector.

    Parameters
    ----------
    coordinates : SearchCoordinates
        The model and its learned parameters.
    dataset : SequenceDataset
        Prepared data.
    progress_bar : ProgressBar
        Counts the passes.
    """

    def __init__(self, coordinates: SearchCoordinates, dataset: SequenceDataset, progress_bar: ProgressBar) -> None:
        self._row_count, self._size = len(dataset), len(coordinates.start)
        # These are params of the extended model too, so that other values need no compilation.
        self._constants: dict[str, ParamValue] = {
            "given": flatten_params(coordinates.model.params)[1],
            "units": np.array([entry.unit for entry in coordinates.entries]),
        }
        params = dict(self._constants, mean=coordinates.start, root=np.zeros((self._size,) * 2), step_size=0.0)
        model = StateSpace(*_create_extended_functions(coordinates, dataset), params=params)
        sequences = (dataset.get_window(*rows) for rows in pairwise(dataset.sequence_offsets.tolist()))
        self._likelihoods = [ParticleLikelihood(model, sequence, progress_bar) for sequence in sequences]

    def find_maximum(self, start: Floats, particle_count: int, pass_count: int, rng: np.random.Generator) -> Floats:
        """Run the passes from one start.

        Parameters
        ----------
        start : ndarray
            Unconstrained coordinates.
        particle_count, pass_count : int
            Size of the swarm, and number of passes over the data.
        rng : numpy.random.Generator
            Source of the seeds.

        Returns
        -------
        ndarray of shape (pass_count + 1, entries)
            The start, and the mean of the swarm after each pass.
        """
        mean, covariance, path = start, np.eye(self._size) / 4, [start]
        settings = FilterSettings(particle_count)
        for walk_size in np.geomspace(_FIRST_WALK_SIZE, _LAST_WALK_SIZE, pass_count):
            step_size = walk_size / math.sqrt(self._row_count)
            for likelihood in self._likelihoods:
                root = np.linalg.cholesky(covariance + step_size**2 * np.eye(self._size))
                params = dict(self._constants, mean=mean, root=root, step_size=float(step_size))
                try:
                    _, (particles,) = likelihood.run_filter(params, settings, rng, keep_particles=True)
                except (ValueError, ArithmeticError) as error:
                    raise ModelError(
                        t"Iterated filtering failed at perturbed values of params. If they have a range, declare it in "
                        t"{'constraints':parameter}. {error}"
                    ) from None
                swarm = particles.states[-self._size :]
                weights = np.exp(particles.log_weights - particles.log_weights.max())
                mean = np.average(swarm, axis=1, weights=weights)
                covariance = np.atleast_2d(np.cov(swarm, aweights=weights, ddof=0))
            path.append(mean)
        return np.array(path)


def _create_extended_functions(coordinates: SearchCoordinates, dataset: SequenceDataset) -> tuple[Function, ...]:
    """Return `initial`, `dynamics` and `log_density` of the extended model, as closures that the tracer compiles."""
    model, size = coordinates.model, len(coordinates.start)
    ranges, shapes = [entry[:2] for entry in coordinates.entries], list(coordinates.shapes.items())
    layout, has_names = flatten_params(model.params)[0], isinstance(model.params, dict)
    call_initial = _bind_function("initial", model.initial, (), dataset)
    call_dynamics = _bind_function("dynamics", model.dynamics, ("x",), dataset)
    call_log_density = _bind_function("log_density", model.log_density, ("y", "x"), dataset)

    def create_params(vector: Floats, settings: _Settings) -> dict[str, ParamValue] | ParamValue:
        values = [map_to_range(vector[i], *ranges[i], settings["units"][i]) for i in range(size)]
        given = unflatten_params(layout, lambda _, start, count: settings["given"][start : start + count])
        params, offset = cast("dict[str, ParamValue]", given) if has_names else {}, 0
        for name, shape in shapes:
            count = math.prod(shape)
            params[name] = np.array(values[offset : offset + count]).reshape(shape) if shape else values[offset]
            offset += count
        return params if has_names else params["params"]

    def extend_state(state: Floats, vector: Floats) -> Floats:
        """Append whether the state is valid, and the vector. A perturbed value may be outside the model's domain."""
        is_valid = np.isfinite(np.sum(state))
        return np.concatenate([np.where(is_valid, np.ravel(state), 0.0), np.array([1.0 * is_valid]), vector])

    def sample_initial(rng: np.random.Generator, params: _Settings, t: int, dt: float, u: object = None) -> Floats:
        vector = params["mean"] + params["root"] @ rng.standard_normal(size)
        state = call_initial({"rng": rng, "params": create_params(vector, params), "t": t, "dt": dt, "u": u})
        return extend_state(state, vector)

    def sample_dynamics(
        x: Floats, rng: np.random.Generator, params: _Settings, t: int, dt: float, u: object = None
    ) -> Floats:
        vector = x[-size:] + params["step_size"] * rng.standard_normal(size)
        arguments = {"x": x[: -size - 1], "rng": rng, "params": create_params(vector, params), "t": t, "dt": dt, "u": u}
        return extend_state(call_dynamics(arguments), vector)

    def compute_log_density(y: Floats, x: Floats, params: _Settings, t: int, dt: float, u: object = None) -> Floats:
        values = create_params(x[-size:], params)
        arguments = {"y": y, "x": x[: -size - 1], "params": values, "t": t, "dt": dt, "u": u}
        value = np.sum(call_log_density(arguments))
        return np.where((x[-size - 1] == 1) & np.isfinite(value), value, _MIN_LOG_DENSITY)

    return sample_initial, sample_dynamics, compute_log_density


def _bind_function(
    name: str, function: Function, leading_roles: tuple[str, ...], dataset: SequenceDataset
) -> Callable[[dict[str, object]], Floats]:
    """Return a function that passes the user's `function` the arguments that it declares, given all by role."""
    spans = tuple((role, "x", 0, 0) for role in leading_roles)
    signature = CallSignature(name, spans, 0, len(dataset.input_names), dataset.dt is not None, name != "log_density")
    parameters = signature.bind_parameters(function, has_params=True)
    roles = [*leading_roles, *(parameter.name for parameter in parameters[len(leading_roles) :])]
    pairs = list(zip(parameters, roles, strict=True))
    positional_roles = [role for parameter, role in pairs if parameter.kind == parameter.POSITIONAL_ONLY]
    keyword_roles = [(parameter.name, role) for parameter, role in pairs if parameter.kind != parameter.POSITIONAL_ONLY]

    def call_function(arguments: dict[str, object]) -> Floats:
        keywords = {keyword: arguments[role] for keyword, role in keyword_roles}
        return function(*[arguments[role] for role in positional_roles], **keywords)

    return call_function
