"""Transition probabilities that depend on inputs, by multinomial logistic regression."""

from collections.abc import Iterable
from functools import cached_property
from numbers import Real
from typing import Literal, Self, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.transitions import softmax
from latentia.core.arrays import Array, Bools, DataSource, Floats, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.core.scratch import allocate_aligned, get_scratch
from latentia.core.threads import limit_blas_threads
from latentia.core.validation import to_finite_array, validate_integer
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.parameters.constraints import REAL, Constraint, VectorReader
from latentia.parameters.group import Fixed, parse_input_names
from latentia.parameters.priors import Dirichlet
from latentia.transitions.base import Transitions, is_exchangeable

type Prior = Dirichlet | float | Literal["auto"] | None
type _Statistics = tuple[Floats, Floats, Floats]  # Transition counts, gradient and curvature.

MAX_CURVATURE_ENTRIES = 20_000_000  # states³ × (inputs + 1)²
_DEFAULT_PRIOR_SCALE = 1000.0  # Too wide to affect a regular fit, but it gives separable data a finite maximum.
_SAMPLE_ROWS, _SAMPLE_SEGMENT_COUNT = 1 << 18, 1024


class Logistic(Transitions[_Statistics]):
    """Transitions with log(P(i → j) / P(i → i)) = offsets[i, j] + coefficients[i, j] · inputs.

    Parameters
    ----------
    inputs : str, int or list of them
        Names of the input columns.
    lag : {0, 1}, default 0
        Whether a row's inputs determine the transition into it (0) or out of it (1).
    offsets : array_like of shape (states, states), optional
        Log odds where the inputs are zero; -inf forbids a transition. The diagonal is normalized to zero.
    coefficients : array_like of shape (states, states, inputs), optional
        Slopes in the inputs' own units. The diagonal is normalized to zero.
    prior : "auto", float, Dirichlet or None, default "auto"
        "auto" keeps the coefficients finite when an input predicts a transition perfectly. A number is the standard
        deviation of a normal prior on each input's effect per standard deviation of that input. A `Dirichlet` adds
        transition counts at the inputs' mean. None gives maximum likelihood.
    fixed : str, list or mapping, optional
        The parameters, or masks of their entries, that `lt.fit` must not change.

    Examples
    --------
    >>> transitions = lt.Logistic("rain", offsets=[[0, -2], [-2, 0]], coefficients=[[0, 1], [0, 0]])
    >>> transitions.at({"rain": [0, 2]})[:, 0, 1].round(2)
    array([0.12, 0.5 ])
    """

    saved_type = "Logistic"

    offsets: Floats
    coefficients: Floats

    def __init__(
        self,
        inputs: Name | Iterable[Name],
        *,
        lag: int = 0,
        offsets: ArrayLike | None = None,
        coefficients: ArrayLike | None = None,
        prior: Prior = "auto",
        fixed: Fixed = None,
    ) -> None:
        self.inputs = self.input_names = parse_input_names(inputs)
        if not self.inputs:
            raise ModelError(
                t"{'inputs':parameter} must be at least one column. For a constant matrix, use lt.Markov()."
            )
        self.lag = self.max_lag = validate_integer("lag", lag, 0)
        if self.lag > 1:
            raise ModelError(
                t"{'lag':parameter} must be 0 or 1; got {lag}. For older values, add a shifted column as an input."
            )
        self._set_parameters(len(self.inputs), offsets, coefficients, prior, fixed)

    def _set_parameters(
        self, input_count: int, offsets: ArrayLike | None, coefficients: ArrayLike | None, prior: Prior, fixed: Fixed
    ) -> None:
        if isinstance(prior, Real) and not isinstance(prior, bool) and 1e-100 < float(prior) < np.inf:
            prior = float(prior)
        elif not (prior is None or isinstance(prior, Dirichlet) or (isinstance(prior, str) and prior == "auto")):
            raise ModelError(
                t'{"prior":parameter} must be a standard deviation, lt.Dirichlet(...), "auto" or None; got {prior!r}.'
            )
        # An unset parameter is None, which every operation rejects before it reads the value.
        self.offsets = cast(Floats, None) if offsets is None else _parse_offsets(offsets)
        self.coefficients = cast(Floats, None) if coefficients is None else _parse_slopes(coefficients, input_count)
        self.prior, self.fixed = prior, self._parse_fixed(fixed)
        self._standardization = np.array([np.zeros(input_count), np.ones(input_count)])  # Centers and scales.
        self._input_correlations = np.eye(input_count)

    def at(self, table: DataSource) -> Floats:
        """Compute the transition matrix at each row of a table.

        Parameters
        ----------
        table : array_like, table or Data
            The inputs, or the times for `Seasonal`.

        Returns
        -------
        ndarray of shape (rows, states, states)
            With ``lag=1``, the matrix of the transition out of each row.
        """
        return self.evaluate_table(table)

    def get_term_names(self) -> list[str]:
        """Return the name of the regressor that each coefficient multiplies.

        Returns
        -------
        list of str
        """
        return [f"{name} lag 1" if self.lag else str(name) for name in self.inputs]

    @override
    def remove_lag(self) -> Self:
        return self.replace_unchecked(lag=0)

    def _get_design_matrix(self, batch: PackedBatch) -> Floats:
        """Return the finite regressors of the transition into each row, with shape (inputs, batch.size)."""
        return batch.get_cached(_pack_inputs, self.inputs, self.lag)

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {"offsets": REAL, "coefficients": REAL}

    @override
    def with_state_count(self, state_count: int) -> Self:
        if isinstance(self.prior, Dirichlet):
            self.prior.validate_shape((state_count, state_count))
        if (size := state_count**3 * (len(self._input_correlations) + 1) ** 2) > MAX_CURVATURE_ENTRIES:
            raise ModelError(
                f"states³ × (inputs + 1)² is {size:,}, which is past the limit of {MAX_CURVATURE_ENTRIES:,}. "
                "Use fewer states or inputs."
            )
        return super().with_state_count(state_count)

    @override
    def distinguishes_states(self) -> bool:
        prior_arrays = [self.prior.concentration] if isinstance(self.prior, Dirichlet) else []
        return not all(map(is_exchangeable, [*self.get_parameters().values(), *prior_arrays]))

    @override
    def reorder(self, order: Ints) -> Self:
        prior = self.prior.reorder(order, 2) if isinstance(self.prior, Dirichlet) else self.prior
        return super().reorder(order).replace_unchecked(prior=prior)

    @override
    def _reorder_value(self, name: str, value: Array, order: Ints) -> Array:
        return value[np.ix_(order, order)]

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        batch = PackedBatch(dataset.subsample(_SAMPLE_ROWS, _SAMPLE_SEGMENT_COUNT))
        inputs, observations = batch.get_inputs(self.inputs)[:, : batch.n_rows], batch.values[:, : batch.n_rows]
        for name, values in zip(self.inputs, inputs, strict=True):
            if (
                not self.lag
                and name in dataset.columns
                and np.array_equal(values, observations[dataset.columns.index(name)])
            ):
                raise DataError(
                    t"Column {name:column} is observed, so it cannot determine the transition into its own row. "
                    t"Use {Option('lag', 1)}, or remove it from the observed columns."
                )
        # Rescaling to [0, 1] first keeps the squares finite in any units.
        minima, ranges = inputs.min(axis=1), np.ptp(inputs, axis=1)
        constant_mask = ranges == 0
        rescaled = (inputs - minima[:, None]) / (ranges + constant_mask)[:, None]
        centers = minima + ranges * rescaled.mean(axis=1)
        scales = np.where(constant_mask, abs(minima) + (minima == 0), ranges * rescaled.std(axis=1))
        centered = rescaled - rescaled.mean(axis=1, keepdims=True)
        centered /= np.linalg.norm(centered, axis=1, keepdims=True) + constant_mask[:, None]
        with limit_blas_threads():  # Its threads would spin afterward, on the cores that the first E-steps need.
            correlations = centered @ centered.T + np.diag(constant_mask)
        return self.replace_unchecked(_standardization=np.array([centers, scales]), _input_correlations=correlations)

    @override
    def initialize_from_matrix(self, matrix: Floats) -> Self:
        centers, offsets = self._standardization[0], self.offsets
        coefficients = np.zeros((*matrix.shape, len(centers))) if self.coefficients is None else self.coefficients
        if offsets is None:
            log_matrix = np.log(np.maximum(matrix, 1e-20))
            offsets = log_matrix - log_matrix.diagonal()[:, None] - coefficients @ centers
        return self.replace_unchecked(offsets=offsets, coefficients=coefficients)

    @cached_property
    def _weights(self) -> Floats:
        return np.concatenate([self.offsets[:, :, None], self.coefficients], axis=2)

    @cached_property
    def _allowed_mask(self) -> Bools:
        return self.offsets > -np.inf

    @cached_property
    def _standardized_weights(self) -> Floats:
        """The weights on standardized inputs, which are 0 for a forbidden transition."""
        centers, scales = self._standardization
        weights: Floats = self._weights * np.append(1, scales)
        weights[:, :, 0] += self.coefficients @ centers
        weights[~self._allowed_mask] = 0
        return weights

    @cached_property
    def _free_mask(self) -> Bools:
        fixed_mask = np.dstack([self.get_fixed_mask("offsets"), self.get_fixed_mask("coefficients")])
        return ~fixed_mask & (self._allowed_mask & ~np.eye(len(fixed_mask), dtype=bool))[:, :, None]

    @override
    def compute_matrices(self, batch: PackedBatch) -> Floats:
        matrices = allocate_aligned(*self.offsets.shape, batch.size)
        softmax.compute_probabilities(self._weights, self._get_design_matrix(batch), matrices)
        return matrices

    @override
    def compute_log_matrices(self, batch: PackedBatch) -> Floats:
        log_matrices = allocate_aligned(*self.offsets.shape, batch.size)
        softmax.compute_log_probabilities(self._weights, self._get_design_matrix(batch), log_matrices)
        return log_matrices

    @override
    def compute_statistics(self, batch: PackedBatch, pair_probs: Floats) -> _Statistics:
        state_count, _, width = shape = self._weights.shape
        statistics = np.zeros(shape[:2]), np.zeros(shape), np.zeros((*shape, state_count, width))
        inputs = self._get_design_matrix(batch)
        scratch = get_scratch("softmax", state_count + width + 2, softmax.BLOCK_SIZE)
        softmax.accumulate_derivatives(self._weights, inputs, self._standardization, pair_probs, scratch, statistics)
        return statistics

    @override
    def get_transition_counts(self, statistics: _Statistics) -> Floats:
        return statistics[0]

    @cached_property
    def _prior_precision(self) -> Floats:
        """The precision matrix of the normal prior on each transition's standardized weights.

        The default prior is on the mean square of the log odds, so it does not shrink nearly collinear inputs' slopes.
        """
        input_count = len(self._input_correlations)
        precision = np.eye(input_count + 1) / _DEFAULT_PRIOR_SCALE**2
        if isinstance(self.prior, float):
            precision[1:, 1:] = np.eye(input_count) / self.prior**2
        else:
            precision[1:, 1:] = self._input_correlations / _DEFAULT_PRIOR_SCALE**2
        return np.zeros_like(precision) if self.prior is None else precision

    def _compute_log_matrix_at_center(self) -> Floats:
        logits = np.where(self._allowed_mask, self._standardized_weights[:, :, 0], -np.inf)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    @override
    def compute_log_prior(self) -> float:
        weights = self._standardized_weights
        log_prior = -float((weights @ self._prior_precision * weights).sum()) / 2
        if isinstance(self.prior, Dirichlet):
            log_matrix = np.where(self._allowed_mask, self._compute_log_matrix_at_center(), 0)
            log_prior += float(((self.prior.concentration - 1) * log_matrix).sum())
        return log_prior

    @override
    def update_parameters(self, statistics: _Statistics) -> Self:
        # One damped Newton step for the transitions out of each state.
        gradient, curvature = self._add_prior_derivatives(statistics)
        state_count, _, width = shape = gradient.shape
        basis, diagonal = self._compute_free_basis(), np.arange(state_count * width)
        system = basis.mT @ curvature @ basis
        system[:, diagonal, diagonal] += ~self._free_mask.reshape(state_count, -1)
        step = np.linalg.solve(system, basis.mT @ gradient.reshape(state_count, -1, 1))
        # r is the largest root-mean-square change of a log odds, over the rows where the transition is uncertain.
        # Damping it to log(1 + r) keeps quadratic convergence, and is the exact step up from a tiny probability.
        changes = (basis @ step).reshape(shape)
        blocks = np.einsum("ijajb->ijab", curvature.reshape(*shape, state_count, width))
        mean_squares = np.einsum("ija,ijab,ijb->ij", changes, blocks, changes) / blocks[:, :, 0, 0]
        r = np.sqrt(mean_squares.max(axis=1).clip(1e-300))
        return self._apply_step(step.reshape(shape) * (np.log1p(r) / r)[:, None, None])

    def _add_prior_derivatives(self, statistics: _Statistics) -> tuple[Floats, Floats]:
        """Return the gradient of the log posterior, and its symmetric negated Hessian for each source state."""
        counts, gradient, curvature = statistics
        state_count, _, width = shape = gradient.shape
        states, diagonal = np.arange(state_count), np.arange(state_count * width)
        curvature = curvature.reshape(state_count, len(diagonal), len(diagonal))
        curvature = np.tril(curvature) + np.tril(curvature, -1).mT
        gradient = gradient - self._standardized_weights @ self._prior_precision
        curvature.reshape(*shape, state_count, width)[:, states, :, states] += self._prior_precision
        # This ridge keeps the system solvable when the probabilities have saturated or the inputs are collinear.
        curvature[:, diagonal, diagonal] += 1e-13 * (1 + counts.sum(axis=1, keepdims=True))
        if isinstance(self.prior, Dirichlet):
            prior_counts = (self.prior.concentration - 1) * self._allowed_mask
            probs = np.exp(self._compute_log_matrix_at_center())
            expected_counts = prior_counts.sum(axis=1, keepdims=True) * probs
            gradient[:, :, 0] += prior_counts - expected_counts
            curvature[:, ::width, ::width] += expected_counts[:, :, None] * (np.eye(state_count) - probs[:, None, :])
        return gradient, curvature

    def _compute_free_basis(self) -> Floats:
        """Return, for each source state, the Jacobian of its standardized weights in the free coordinates."""
        free_mask = self._free_mask
        state_count, _, width = free_mask.shape
        basis = np.eye(state_count * width) * free_mask.reshape(state_count, 1, -1)
        if self.fixed:  # With a fixed offset, a slope pivots about zero and not about the center of the inputs.
            centers, scales = self._standardization
            i, j, p = np.nonzero(free_mask[:, :, 1:] & ~free_mask[:, :, :1])
            basis[i, j * width, j * width + p + 1] = (centers / scales)[p]
        return basis

    def _apply_step(self, step: Floats) -> Self:
        centers, scales = self._standardization
        slope_changes = step[:, :, 1:] / scales
        offsets = self.offsets + (step[:, :, 0] - slope_changes @ centers) * self._free_mask[:, :, 0]
        return self.replace_unchecked(offsets=offsets, coefficients=self.coefficients + slope_changes)

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        other = other.replace_unchecked(_standardization=self._standardization)
        return (other._standardized_weights - self._standardized_weights)[self._free_mask]

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        return self._apply_step(REAL.from_unconstrained(np.zeros(self._free_mask.shape), reader, ~self._free_mask))

    @override
    def compute_gradient(self, other: Self, statistics: _Statistics) -> Floats:
        gradient = other._add_prior_derivatives(statistics)[0]
        projected = np.vecmat(gradient.reshape(len(gradient), -1), self._compute_free_basis())
        return np.asarray(projected.reshape(gradient.shape)[self._free_mask])


def _pack_inputs(batch: PackedBatch, names: tuple[Name, ...], lag: int) -> Floats:
    inputs = batch.get_inputs(names, lag)
    inputs[np.isnan(inputs)] = 0  # Only at the first row of a sequence, which has no transition.
    return inputs


def _parse_offsets(value: ArrayLike) -> Floats:
    entries = np.array(value, object)
    forbidden_mask = entries == -np.inf
    offsets = to_finite_array("offsets", np.where(forbidden_mask, 0, entries))
    if offsets.ndim != 2 or offsets.shape[0] != offsets.shape[1]:
        raise ModelError(t"{'offsets':parameter} has shape {offsets.shape}, but it must be (states, states).")
    if forbidden_mask.diagonal().any():
        raise ModelError(
            t"{'offsets':parameter} has -inf on its diagonal, but the self-transition is the reference category and "
            t"must be possible."
        )
    return np.where(forbidden_mask, -np.inf, offsets - offsets.diagonal()[:, None])


def _parse_slopes(value: ArrayLike, input_count: int) -> Floats:
    array = to_finite_array("coefficients", value)
    slopes = array[:, :, None] if array.ndim == 2 and input_count == 1 else array
    if slopes.ndim != 3 or slopes.shape[1:] != (len(slopes), input_count):
        raise ModelError(
            t"{'coefficients':parameter} has shape {array.shape}, but it must be (states, states, {input_count})."
        )
    return slopes - slopes.diagonal().T[:, None, :]
