"""Recognition of the HMMs that the Gibbs kernels can sample, and the translation of their parameters and priors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, override

import numpy as np

from latentia.backends.cpu.emissions.gaussian import get_block_buffer
from latentia.backends.cpu.fused.gaussian import FLOORS
from latentia.backends.cpu.gibbs import conditionals
from latentia.backends.cpu.gibbs.conditionals import SimplexRows
from latentia.backends.cpu.gibbs.discrete import CountArrays, SymbolArrays, run_count_sweeps, run_symbol_sweeps
from latentia.backends.cpu.gibbs.gaussian import GaussianArrays, run_gaussian_sweeps
from latentia.backends.cpu.gibbs.sweeps import SweepKernel
from latentia.core.arrays import Floats, Ints
from latentia.data.batch import PackedBatch
from latentia.emissions.base import Emission
from latentia.emissions.binomial import Bernoulli, Binomial
from latentia.emissions.categorical import Categorical
from latentia.emissions.gaussian import Autoregressive, Gaussian
from latentia.emissions.higher_order import HigherOrderCategorical
from latentia.emissions.large_counts import LARGE_COUNT
from latentia.emissions.poisson import Poisson
from latentia.estimation.posterior.blocks import Block, CovarianceBlock, ScalarBlock, SimplexBlock
from latentia.estimation.posterior.density import COLLAPSE_RATIO
from latentia.estimation.posterior.priors import PriorTerms

_MIN_POSITIVE = 1e-300
_FLOOR_MARGIN = 1e-4  # An estimate may be on the floor of rounded data, but a chain must start above it.


class NotConjugateError(Exception):
    """A model or a prior has a feature that the Gibbs kernels lack."""


class ConjugateEmission[Arrays](ABC):
    """An emission's part of a sweep. Constructors raise `NotConjugateError`.

    Attributes
    ----------
    vector : ndarray
        All parameters at the start, constant ones included.
    run_sweeps : SweepKernel
        The kernel.
    row_cost, state_cost : float
        Approximate nanoseconds per sweep for each row, and for each state.
    """

    vector: Floats
    run_sweeps: SweepKernel[Arrays]
    row_cost: float
    state_cost: float

    @abstractmethod
    def create_arrays(self, vector: Floats) -> Arrays:
        """Create the kernel's first argument, for use on the calling thread.

        Parameters
        ----------
        vector : ndarray
            A chain's copy of `vector`, which the kernel updates.

        Returns
        -------
        NamedTuple
        """

    @abstractmethod
    def to_values(self, vectors: Floats) -> dict[str, Floats]:
        """Split vectors into the emission's parameters.

        Parameters
        ----------
        vectors : ndarray of shape (..., len(vector))
            Draws.

        Returns
        -------
        dict of str to ndarray
            Values by the names of the model's `get_parameters`.
        """


def create_conjugate_emission(
    emission: Emission, blocks: Mapping[str, Block], batch: PackedBatch
) -> ConjugateEmission[Any]:
    """Prepare an emission for the kernels, or raise `NotConjugateError`. A subclass may have another density.

    Parameters
    ----------
    emission : Emission
        The starting values.
    blocks : mapping of str to Block
        The model's free parameters.
    batch : PackedBatch
        All rows.

    Returns
    -------
    ConjugateEmission
    """
    if type(emission) is Poisson and emission.rates.max() < LARGE_COUNT:
        return _Counts("emission.rates", emission.rates, 0.0, blocks, batch)
    if isinstance(emission, Binomial) and type(emission) in (Binomial, Bernoulli):
        trials = emission.trials
        if isinstance(trials, int) and 0 < trials < LARGE_COUNT and emission.probs.max() < 1:
            return _Counts("emission.probs", emission.probs, float(trials), blocks, batch)
    if isinstance(emission, Categorical) and type(emission) in (Categorical, HigherOrderCategorical):
        return _Symbols(emission, blocks, batch)
    if isinstance(emission, Autoregressive) and type(emission) in (Autoregressive, Gaussian):
        return _LinearGaussian(emission, blocks, batch)
    raise NotConjugateError


def create_simplex_rows(probs: Floats, block: Block | None) -> SimplexRows:
    """Describe probabilities and their prior.

    Parameters
    ----------
    probs : ndarray of shape (..., outcomes)
        The starting values.
    block : Block or None
        Their coordinates, unless they are constant.

    Returns
    -------
    SimplexRows
    """
    rows = probs.reshape(-1, probs.shape[-1]).copy()
    if not isinstance(block, SimplexBlock):
        return SimplexRows(rows, np.ones(rows.shape), np.zeros(rows.shape, bool))
    return SimplexRows(
        rows, block.concentrations.reshape(rows.shape).copy(), block.free_mask.reshape(rows.shape).copy()
    )


def _tabulate_terms(block: Block | None, entry_count: int) -> tuple[Ints, Floats]:
    """Return each entry's group, and a table of the groups' priors."""
    if block is None:
        return np.full(entry_count, -1), np.empty((0, conditionals.HIGH + 1))
    if not (isinstance(block, ScalarBlock) and isinstance(terms := block.prior.compute_log_densities, PriorTerms)):
        raise NotConjugateError
    table = np.zeros((block.size, conditionals.HIGH + 1))
    for index, column in enumerate([*vars(terms).values(), block.prior.low, block.prior.high]):
        table[:, index] = 0 if column is None else column
    return block.groups.flatten(), table


class _Counts(ConjugateEmission[CountArrays]):
    def __init__(
        self, name: str, start: Floats, trials: float, blocks: Mapping[str, Block], batch: PackedBatch
    ) -> None:
        self._name, self._shape, self._trials, self._values = name, start.shape, trials, batch.values
        self._groups, self._terms = _tabulate_terms(blocks.get(name), start.size)
        self._terms[:, conditionals.LOW] = np.maximum(self._terms[:, conditionals.LOW], _MIN_POSITIVE)
        self.vector, self.run_sweeps = start.flatten(), run_count_sweeps
        self.row_cost, self.state_cost = start.size / 2, 300.0 * start.shape[1]

    @override
    def create_arrays(self, vector: Floats) -> CountArrays:
        zeros, terms = np.zeros(self._values.shape[1]), np.array([self._terms, self._terms])
        return CountArrays(self._values, zeros, self._trials, vector, self._groups, terms, np.empty((2, *self._shape)))

    @override
    def to_values(self, vectors: Floats) -> dict[str, Floats]:
        return {self._name: vectors.reshape(*vectors.shape[:-1], *self._shape)}


class _Symbols(ConjugateEmission[SymbolArrays]):
    def __init__(self, emission: Categorical, blocks: Mapping[str, Block], batch: PackedBatch) -> None:
        self._rows, self._shape = (
            create_simplex_rows(emission.probs, blocks.get("emission.probs")),
            emission.probs.shape,
        )
        if isinstance(emission, HigherOrderCategorical):
            self._codes = emission.get_words(batch)
        else:
            self._codes = emission.create_iterates(batch)[1].codes
        self.vector, self.run_sweeps = self._rows.probs.ravel(), run_symbol_sweeps
        self.row_cost, self.state_cost = 2.0 + len(emission.probs), 40.0 * emission.probs[0].size

    @override
    def create_arrays(self, vector: Floats) -> SymbolArrays:
        rows, state_count = self._rows._replace(probs=vector.reshape(self._rows.probs.shape)), self._shape[0]
        return SymbolArrays(self._codes, rows, np.empty((state_count, len(vector) // state_count + 1)))

    @override
    def to_values(self, vectors: Floats) -> dict[str, Floats]:
        return {"emission.probs": vectors.reshape(*vectors.shape[:-1], *self._shape)}


class _LinearGaussian(ConjugateEmission[GaussianArrays]):
    def __init__(self, emission: Autoregressive, blocks: Mapping[str, Block], batch: PackedBatch) -> None:
        if (prepared := emission.create_iterates(batch)) is None:  # Rows are partly missing, or coefficients tied.
            raise NotConjugateError
        self._design, self._shape, affine = (
            prepared[1].design,
            emission.affine_coefficients.shape,
            emission.affine_coefficients,
        )
        state_count, column_count, term_count = self._shape
        self._floors, lag_term_count = prepared[1].scales[FLOORS, :column_count].copy(), emission.order * column_count
        self._indices: dict[str, slice | int] = {
            "emission.means" if isinstance(emission, Gaussian) else "emission.offsets": -1,
            "emission.coefficients": slice(lag_term_count),
            "emission.input_coefficients": slice(lag_term_count, -1),
        }
        self._means, self._precisions = affine.copy(), np.full(self._shape, np.inf)
        for name, index in self._indices.items():
            self._read_normal_prior(blocks.get(name), self._means[..., index], self._precisions[..., index])
        self._width = column_count if emission.structure == "full" else 1
        variances = emission.covariances.diagonal(axis1=1, axis2=2)
        self._read_covariance_prior(blocks.get("emission.covariances"), variances)
        increments = _FLOOR_MARGIN * variances * (self._groups >= 0).reshape(variances.shape)
        sigma = variances + increments
        if self._width > 1:
            sigma = emission.covariances + increments[:, :, None] * np.eye(column_count)
        self.vector, self.run_sweeps = np.append(affine, sigma), run_gaussian_sweeps
        self.row_cost = state_count * column_count * (self._width / 2 + term_count) / 2
        self.state_cost = column_count * (400.0 * self._width + (self._width * term_count) ** 3 / self._width)

    @staticmethod
    def _read_normal_prior(block: Block | None, means: Floats, precisions: Floats) -> None:
        groups, table = _tabulate_terms(block, means.size)
        if np.isfinite(table[:, [conditionals.LOW, conditionals.HIGH]]).any():  # Any other family has a bound.
            raise NotConjugateError
        free_mask, rows = groups.reshape(means.shape) >= 0, table[groups[groups >= 0]]
        means[free_mask], precisions[free_mask] = rows[:, conditionals.MEAN], rows[:, conditionals.PRECISION]

    def _read_covariance_prior(self, block: Block | None, variances: Floats) -> None:
        size = variances.shape[1]
        self._weight, self._scatter = 0.0, np.zeros((size, size))
        if not isinstance(block, CovarianceBlock):
            self._groups, self._terms = _tabulate_terms(None, variances.size)
            return
        self._groups, self._terms = groups, terms = _tabulate_terms(block.variances, variances.size)
        free_mask = (groups.reshape(variances.shape) >= 0).T
        if self._width > 1:  # Each matrix must be entirely free or constant.
            free_mask = np.vstack([free_mask, (block.groups >= 0)[:, ~np.eye(size, dtype=bool)].T])
        prior = block.matrix_prior
        if (self._width > 1 and (free_mask != free_mask[0]).any()) or (prior and not prior.is_inverse):
            raise NotConjugateError
        for (state, column), group in np.ndenumerate(groups.reshape(variances.shape)):
            if group < 0:
                continue
            floor = max(self._floors[column], 1e-3 * COLLAPSE_RATIO * variances[state, column])
            terms[group, conditionals.LOW] = max(terms[group, conditionals.LOW], floor)
            if prior and self._width == 1 and state in prior.indices:
                terms[group, conditionals.POWER] -= prior.weight / 2
                terms[group, conditionals.SCALE] += prior.scatter[column, column] / 2
        if prior:
            self._weight, self._scatter = float(prior.weight), np.array(prior.scatter, float, order="C")
        else:  # The Jacobian from variances and correlations to the matrix.
            terms[:, conditionals.POWER] -= (self._width - 1) / 2

    @override
    def create_arrays(self, vector: Floats) -> GaussianArrays:
        state_count, column_count, term_count = self._shape
        size, system_size = column_count + term_count - 1, self._width * term_count
        return GaussianArrays(
            self._design,
            vector[: self._means.size].reshape(self._shape),
            vector[self._means.size :],
            self._means,
            self._precisions,
            self._groups,
            np.array([self._terms, self._terms]),
            self._weight,
            self._scatter,
            self._floors,
            factors=np.empty((4, state_count, column_count, self._width)),
            log_det=np.empty(state_count),
            counts=np.empty(state_count),
            means=np.zeros((state_count, size)),
            scatter=np.empty((state_count, size, size if self._width > 1 else term_count + 1)),
            centers=np.empty((state_count, size)),
            is_pending=np.zeros(state_count, bool),
            buffer=get_block_buffer(2 * size + 1),
            wishart_factors=np.empty((3, 4, 1, self._width, self._width)),
            system_factors=np.empty((4, 1, system_size, system_size)),
            system_vectors=np.empty((2, system_size)),
        )

    @override
    def to_values(self, vectors: Floats) -> dict[str, Floats]:
        affine = vectors[..., : self._means.size].reshape(*vectors.shape[:-1], *self._shape)
        sigma = vectors[..., self._means.size :].reshape(*affine.shape[:-1], self._width)
        values = {name: affine[..., index] for name, index in self._indices.items()}
        return values | {"emission.covariances": sigma if self._width > 1 else sigma * np.eye(self._shape[1])}
