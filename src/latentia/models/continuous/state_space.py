"""The general state-space model, which requires a particle filter."""

from collections.abc import Sequence
from typing import NamedTuple, Self, override

from latentia.core.arrays import DataSource, Seed
from latentia.core.errors import ModelError
from latentia.core.validation import create_generator
from latentia.data.roles import Roles
from latentia.inference.continuous_results import Sample
from latentia.inference.row_window import RowWindow
from latentia.jit.functions.signatures import Function, bind_parameters
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.params import ConstraintsLike, ParamsLike
lazy from latentia.inference.particles.method import Particles
lazy from latentia.inference.particles.pipeline import GeneralPipeline


class _FunctionSpecification(NamedTuple):
    leading_arguments: tuple[str, ...]
    is_random: bool
    is_required: bool


_FUNCTIONS = {
    "initial": _FunctionSpecification((), is_random=True, is_required=True),
    "dynamics": _FunctionSpecification(("x",), is_random=True, is_required=True),
    "log_density": _FunctionSpecification(("y", "x"), is_random=False, is_required=True),
    "observation": _FunctionSpecification(("x",), is_random=True, is_required=False),
    "dynamics_log_density": _FunctionSpecification(("new", "x"), is_random=False, is_required=False),
}


class StateSpace(ContinuousModel):
    """A Markov state and its observation, defined by Python functions of one particle.

    Each function may also take any of `t`, `dt`, `u` and `params` by name. `rng` behaves like a NumPy Generator.

    Parameters
    ----------
    initial : callable
        ``initial(rng)`` samples the state at row 0.
    dynamics : callable
        ``dynamics(x, rng)`` samples the next state.
    log_density : callable
        ``log_density(y, x)`` returns log p(y | x). It is not called on a row that is entirely missing; other rows
        may contain NaN.
    observation : callable, optional
        ``observation(x, rng)`` samples y. Only `sample`, `residuals` and predictions of y require it.
    dynamics_log_density : callable, optional
        ``dynamics_log_density(new, x)`` returns log p(new | x), for smoothing and for proposals. It is derived
        automatically if `dynamics` only adds normal noise.
    method : Particles, optional
        Default for every operation. Defaults to ``lt.Particles(10_000, seed=0)``.
    params : dict or array_like, optional
        Values that the functions read.
    constraints : dict, optional
        For some of `params`, "positive" or a pair (low, high).
    names : sequence of str, optional
        Names of the states in results.
    roles : Roles, optional
        Default column roles.

    Examples
    --------
    A random walk observed with Laplace noise:

    >>> model = lt.StateSpace(
    ...     initial=lambda rng: rng.normal(),
    ...     dynamics=lambda x, rng: x + rng.normal(),
    ...     log_density=lambda y, x: -abs(y - x) - np.log(2),
    ... )
    >>> model.filter([0.1, 0.4, 1.2]).means.shape
    (3, 1)
    """

    saved_type = "StateSpace"

    def __init__(
        self,
        initial: Function,
        dynamics: Function,
        log_density: Function,
        observation: Function | None = None,
        *,
        dynamics_log_density: Function | None = None,
        method: Particles | None = None,
        params: ParamsLike = None,
        constraints: ConstraintsLike = None,
        names: Sequence[str] | None = None,
        roles: Roles | None = None,
    ) -> None:
        self.initial, self.dynamics, self.log_density = initial, dynamics, log_density
        self.observation, self.dynamics_log_density = observation, dynamics_log_density
        self.method = method
        for name, (leading_arguments, is_random, is_required) in _FUNCTIONS.items():
            if is_required or getattr(self, name) is not None:
                bind_parameters(name, getattr(self, name), leading_arguments, is_random)
        self.resolve_method(None)
        super().__init__(params, constraints, names, roles)

    @override
    def get_arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().get_arguments().items() if name != "constraints" or value}

    @override
    def sample(self, rows: DataSource, *, seed: Seed = None) -> Sample[Self]:
        dataset = self._prepare_simulation(rows)
        paths = GeneralPipeline(self, dataset).simulate_paths(
            RowWindow.from_start(dataset), None, create_generator(seed)
        )
        return Sample.from_paths(self, dataset, *paths)

    @override
    def resolve_method(self, method: object, /) -> Particles:
        if method is None:
            method = Particles(10_000, seed=0) if self.method is None else self.method
        if not isinstance(method, Particles):
            raise ModelError(
                t"A StateSpace has no Gaussian form, so its {'method':parameter} must be lt.Particles(n); "
                t"got {method!r}."
            )
        return method

    @override
    def get_functions(self) -> dict[str, Function]:
        return {name: function for name in _FUNCTIONS if (function := getattr(self, name)) is not None}
