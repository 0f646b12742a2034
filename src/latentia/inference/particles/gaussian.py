"""The particle pipeline of a linear or nonlinear Gaussian model.

The model's matrices may vary between rows, so they are fields of the row table. The stages that read them are plain
Python functions, compiled in the same way as a user's.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import override

import numpy as np

from latentia.backends.cpu.particles.particle_filter import (
    ADD_OBSERVATION_NOISE,
    OBSERVATION_LOG_DENSITY,
    OBSERVE,
    OPTIMAL_PROPAGATE,
    OPTIMAL_START,
    PROPAGATE,
    PROPOSE,
    START,
    TRANSITION_LOG_DENSITY,
)
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.inference.particles.optimal_proposal import ProposalFactors, compute_proposal_factors, invert_roots
from latentia.inference.particles.pipeline import VECTOR_WIDTH, ParticlePipeline, Proposal
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import LinearSystem, NonlinearSystem, is_linear_system
from latentia.jit.functions.adapter import FunctionAdapter
from latentia.jit.functions.signatures import ArgumentSpan, CallSignature, list_accepted_arguments
from latentia.numerics.angles import wrap_angles

# The step for differencing an affine function. It is so large that the function's offset causes no rounding error.
_DIFFERENCE_STEP = 2.0**200

type _Angles = tuple[int, ...]


class GaussianPipeline(ParticlePipeline[LinearSystem | NonlinearSystem]):
    """The pipeline of a model with additive Gaussian noise.

    With an affine observation and no user's proposal, it uses the locally optimal proposal: `OPTIMAL_START` or
    `OPTIMAL_PROPAGATE` computes the predicted mean and, after the observation's density, draws the state given y.

    Parameters
    ----------
    model : LinearSystem or NonlinearSystem
    dataset : SequenceDataset
    requested_mask : int, default OBSERVE
        The stages to compile besides `START` and `PROPAGATE`.
    proposal : Proposal, optional
    """

    def __init__(
        self,
        model: LinearSystem | NonlinearSystem,
        dataset: SequenceDataset,
        requested_mask: int = OBSERVE,
        proposal: Proposal | None = None,
    ) -> None:
        super().__init__(model, dataset, *model.get_dimensions(dataset))
        self.state_angles = tuple(model.state_angles or ())
        self.observation_angles = tuple(model.observation_angles or ())
        self._initial_mean, self._initial_root, diffuse_mask = model.get_initial_state()
        if diffuse_mask.any():
            raise ModelError(
                t"Particles cannot be drawn from a diffuse start. "
                t"Give initial_mean and a finite {'initial_cov':parameter}."
            )
        self._fields: dict[str, slice] = {}
        dynamics, self._observation, is_affine = self._compile_means(dataset)
        is_weighted = bool(requested_mask & OBSERVATION_LOG_DENSITY)
        self.has_optimal_proposal = is_weighted and is_affine and proposal is None and not self.observation_angles
        self._add_state_stages(dynamics)
        if proposal is not None:
            self._add_proposal(proposal)
        if self.has_proposal or requested_mask & TRANSITION_LOG_DENSITY:
            self._add_transition_density()
        self._add_observation_stages(requested_mask)

    @override
    def build_rows(self, window: RowWindow) -> tuple[Floats, Bools]:
        rows, proposal_mask = super().build_rows(window)
        if is_linear_system(self.model):
            system = self.model.evaluate_matrices(window)
            self._write_field(rows, "dynamics", system.dynamics, system.dynamics_offsets)
            self._write_field(rows, "observation", system.observation, system.observation_offsets)
            observation, state_root, noise_root = system.observation, system.dynamics_root, system.observation_root
        else:
            observation, state_root = None, self.model.evaluate_matrix("dynamics_cov", window)
            noise_root = self.model.evaluate_matrix("observation_cov", window)
        self._write_field(rows, "initial_mean", self._initial_mean[None])
        self._write_field(rows, "state_root", state_root)
        rows[~window.transition_mask, self._fields["state_root"]] = self._initial_root.ravel()
        if "transition_density" in self._fields:
            whitening, log_normalizer = invert_roots(state_root)
            self._write_field(rows, "transition_density", whitening, log_normalizer)
            proposal_mask &= log_normalizer > -np.inf
        if "noise_root" in self._fields:
            self._write_field(rows, "noise_root", noise_root)
        if "observation_density" in self._fields:
            self._write_observation_density(window, rows, observation, state_root, noise_root)
        return rows, proposal_mask

    @override
    def compute_noise_covariances(self, rows: Floats) -> Floats:
        roots = rows[:, self._fields["noise_root"]].reshape(-1, self.column_count, self.column_count)
        return roots.mT @ roots

    def _compile_means(self, dataset: SequenceDataset) -> tuple[FunctionAdapter, FunctionAdapter, bool]:
        """Return the dynamics, the observation function, and whether the latter is affine."""
        n, d, x, model = self.state_count, self.column_count, self._x_span, self.model
        if is_linear_system(model):
            dynamics = _compile_stage(_apply_affine, n, x, self._add_field("dynamics", n * (n + 1)))
            return dynamics, _compile_stage(_apply_affine, d, x, self._add_field("observation", d * (n + 1))), True
        dynamics = model.compile_function("dynamics", dataset, width=VECTOR_WIDTH)
        observation = model.compile_function("observation", dataset, width=VECTOR_WIDTH)
        # Wrapping an angle makes the observation nonlinear.
        inputs = observation.affine_inputs
        return dynamics, observation, inputs is not None and inputs.isdisjoint(self.state_angles)

    def _add_state_stages(self, dynamics: FunctionAdapter) -> None:
        n, angles, rows = self.state_count, self.state_angles, (self.previous_row, self.state_row)
        root, initial_mean = self._add_field("state_root", n * n), self._add_field("initial_mean", n)
        self._add_stage(_compile_stage(_draw_normal, n, initial_mean, root, angles=angles), START, *rows)
        if self.has_optimal_proposal:
            self._add_stage(_compile_stage(_copy_mean, n, initial_mean), OPTIMAL_START, *rows)
            self._add_stage(dynamics, OPTIMAL_PROPAGATE, *rows)
        self._add_stage(dynamics, PROPAGATE | PROPOSE | TRANSITION_LOG_DENSITY, self.previous_row, self.mean_row)
        add_noise = _compile_stage(_draw_normal, n, self._x_span, root, angles=angles)
        self._add_stage(add_noise, PROPAGATE, self.mean_row, self.state_row)

    def _add_transition_density(self) -> None:
        n = self.state_count
        spans = self._x_span, ("mean", "x", n, n), self._add_field("transition_density", n * n + 1)
        density = _compile_stage(_compute_log_density, 1, *spans, angles=self.state_angles)
        self._add_stage(density, PROPOSE | TRANSITION_LOG_DENSITY, self.state_row, self.density_row, 1)

    def _add_observation_stages(self, requested_mask: int) -> None:
        n, d, y, angles = self.state_count, self.column_count, self._y_span, self.observation_angles
        mean = "mean", "x", 0, d
        self._add_stage(self._observation, OBSERVATION_LOG_DENSITY | OBSERVE, self.state_row, self.mean_row)
        if requested_mask & OBSERVATION_LOG_DENSITY:
            terms = self._add_field("observation_density", d * d + 1)
            density = _compile_stage(_compute_log_density, 1, y, mean, terms, angles=angles)
            self._add_stage(density, OBSERVATION_LOG_DENSITY, self.mean_row, self.density_row, 1)
        if self.has_optimal_proposal:
            factors = self._add_field("gain", n * d), self._add_field("proposal_root", n * n)
            spans = self._x_span, ("predicted", "x", n, d), y, *factors
            sampler = _compile_stage(_draw_conditional, n, *spans, angles=self.state_angles)
            self._add_stage(sampler, OPTIMAL_START | OPTIMAL_PROPAGATE, self.state_row, self.state_row)
        if requested_mask & OBSERVE:
            add_noise = _compile_stage(_draw_normal, d, mean, self._add_field("noise_root", d * d), angles=angles)
            self._add_stage(add_noise, ADD_OBSERVATION_NOISE, self.mean_row, self.mean_row)

    def _add_field(self, name: str, size: int) -> ArgumentSpan:
        """Append `size` columns to the row table."""
        start = self._row_size
        self._fields[name], self._row_size = slice(start, start + size), start + size
        return name, "row", start, size

    def _write_field(self, rows: Floats, name: str, *stacks: Floats) -> None:
        """Fill a field with flattened arrays, each of shape (1 or rows, ...)."""
        start = self._fields[name].start
        for stack in stacks:
            rows[:, start : start + stack[0].size] = stack.reshape(len(stack), -1)
            start += stack[0].size

    def _write_observation_density(
        self, window: RowWindow, rows: Floats, observation: Floats | None, state_root: Floats, noise_root: Floats
    ) -> None:
        """Fill the fields for the density of each row's observed cells, and set its missing cells to zero."""
        y = rows[:, self._y_offset : self._y_offset + self.column_count]
        observed_mask = ~np.isnan(y)
        y[~observed_mask] = 0
        if self.has_optimal_proposal:
            if observation is None:
                observation = self._compute_observation_matrices(window, rows, observed_mask)
            factors = self._compute_factors(window, observation, state_root, noise_root, observed_mask)
            whitening, log_normalizer = factors.whitening, factors.log_normalizer
            self._write_field(rows, "gain", factors.gain)
            self._write_field(rows, "proposal_root", factors.covariance_root)
        else:
            whitening, log_normalizer = _invert_observed_roots(noise_root, observed_mask)
        self._write_field(rows, "observation_density", whitening, log_normalizer)
        if (singular_mask := log_normalizer == -np.inf).any():
            row = window.get_row_number(singular_mask.argmax())
            raise ModelError(
                t"{'observation_cov':parameter} is singular at row {row:row}, so no particle can match the data there. "
                t"Give it positive variance in every direction, or use a Kalman filter."
            )

    def _compute_observation_matrices(self, window: RowWindow, rows: Floats, observed_mask: Bools) -> Floats:
        """Return the Jacobian of an affine observation function, (rows or 1, d, n). Missing rows are not evaluated."""
        function, indices = self.model.get_functions().get("observation"), np.flatnonzero(observed_mask.any(axis=1))
        is_time_varying = function is not None and bool(list_accepted_arguments(function, ("t", "dt", "u")))
        matrices = np.zeros((len(rows) if is_time_varying else 1, self.column_count, self.state_count))
        points = _DIFFERENCE_STEP * np.eye(self.state_count, self.state_count + 1, 1)
        for index in indices if is_time_varying else indices[:1]:
            values = self._observation(rows[index], points, number=window.get_row_number(index))
            matrices[index if is_time_varying else 0] = (values[:, 1:] - values[:, :1]) / _DIFFERENCE_STEP
        return matrices

    def _compute_factors(
        self, window: RowWindow, observation: Floats, state_root: Floats, noise_root: Floats, observed_mask: Bools
    ) -> ProposalFactors:
        """Return the proposal's factors. A window lies within one sequence, so only its first row can be row 0."""
        patterns = observed_mask[:1] if observed_mask.all() else observed_mask
        factors = compute_proposal_factors(observation, state_root, noise_root, patterns)
        if window.transition_mask[0]:
            return factors
        initial = compute_proposal_factors(observation[:1], self._initial_root[None], noise_root[:1], observed_mask[:1])
        indices = np.minimum(np.arange(1, len(window)), len(factors.gain) - 1)
        pairs = zip(initial, factors, strict=True)
        return ProposalFactors(*(np.concatenate([first, stack[indices]]) for first, stack in pairs))


def _compile_stage(
    function: Callable[..., object], size: int, *leading: ArgumentSpan, angles: _Angles | None = None
) -> FunctionAdapter:
    """Compile one of the functions below, which returns `size` numbers."""
    return _compile_cached(function, size, tuple((f"_{i}", *span[1:]) for i, span in enumerate(leading)), angles)


@lru_cache(128)
def _compile_cached(
    function: Callable[..., object], size: int, leading: tuple[ArgumentSpan, ...], angles: _Angles | None
) -> FunctionAdapter:
    is_random, is_density = function in (_draw_normal, _draw_conditional), function is _compute_log_density
    name = "The Gaussian " + ("noise" if is_random else "density" if is_density else "mean")
    call = CallSignature(name, leading, size, random=is_random, log_density=is_density)
    bound = partial(function) if angles is None else partial(function, angles=angles)
    return FunctionAdapter(call, bound, width=VECTOR_WIDTH)


def _apply_affine(x: Floats, terms: Floats) -> Floats:
    """Apply `terms`, a flattened matrix followed by an offset."""
    size = len(terms) // (len(x) + 1)
    return terms[:-size].reshape(size, -1) @ x + terms[-size:]


def _draw_normal(mean: Floats, root: Floats, rng: np.random.Generator, angles: _Angles) -> Floats:
    z, root = rng.standard_normal(len(mean)), root.reshape(len(mean), -1)
    return _wrap_entries(mean + np.array([z[: k + 1] @ root[: k + 1, k] for k in range(len(mean))]), angles)


def _copy_mean(mean: Floats) -> Floats:
    return mean


def _draw_conditional(
    mean: Floats, predicted: Floats, y: Floats, gain: Floats, root: Floats, rng: np.random.Generator, angles: _Angles
) -> Floats:
    """Draw from the locally optimal proposal, given the predicted means of the state and of y."""
    return _draw_normal(mean + gain.reshape(len(mean), -1) @ (y - predicted), root, rng, angles)


def _compute_log_density(value: Floats, mean: Floats, terms: Floats, angles: _Angles) -> float:
    """Evaluate a normal log density whose `terms` are the results of `invert_roots`."""
    residual, whitening = _wrap_entries(value - mean, angles), terms[:-1].reshape(len(mean), -1)
    return terms[-1] - sum((residual[: k + 1] @ whitening[: k + 1, k]) ** 2 for k in range(len(mean))) / 2


def _wrap_entries(values: Floats, angles: _Angles) -> Floats:
    for k in angles:
        values[k] = wrap_angles(values[k])
    return values


def _invert_observed_roots(roots: Floats, observed_mask: Bools) -> tuple[Floats, Floats]:
    """Apply `invert_roots` to the marginal covariance of each row's observed cells."""
    if observed_mask.all():
        return invert_roots(roots)
    column_mask = observed_mask[:, None]
    stacked = np.hstack([roots * column_mask, np.eye(roots.shape[1]) * ~column_mask])
    return invert_roots(np.linalg.qr(stacked, mode="r"), observed_mask)
