"""Engines: a dataset prepared for a model structure, on which any parameters of that structure can run."""

from typing import Protocol, override

import numpy as np

from latentia.backends.protocols import HMMPass
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm import forward_backward
from latentia.inference.hmm.outputs import RowOperation, RowResults, collect_rows
from latentia.inference.hmm.parameters import HMMParameters, HMMStatistics
from latentia.inference.hmm.tiles import Tiles
lazy from latentia.inference.hmm.remote import RemoteTiles


class Engine(Protocol):
    """A dataset prepared for repeated inference. Per-row results are in the dataset's row order.

    Except in `compute_log_likelihood`, a row that the model cannot produce raises DataError. A log density of NaN or
    +inf raises ModelError. `forward_backward.create_row_error` creates both.

    Attributes
    ----------
    dataset : SequenceDataset
        The data.
    tiles : Tiles
        The same data for the CPU backend, for computations that this protocol does not cover. Tiles are packed on
        demand, so they cost nothing unless used.
    """

    dataset: SequenceDataset
    tiles: Tiles

    def compute_log_likelihood(self, parameters: HMMParameters) -> float:
        """Run the forward algorithm.

        Parameters
        ----------
        parameters : HMMParameters
            The model.

        Returns
        -------
        float
            The log-likelihood, which is -inf for impossible data.
        """

    def filter(self, parameters: HMMParameters) -> RowResults:
        """Run the forward algorithm and keep each row's results.

        Parameters
        ----------
        parameters : HMMParameters
            The model.

        Returns
        -------
        log_likelihood : float
            Log-likelihood of the data.
        arrays : list of ndarray
            Filtered probabilities (rows, K), predicted probabilities (rows, K) and log densities (rows,).
        """

    def smooth(self, parameters: HMMParameters, with_pairs: bool = False) -> RowResults:
        """Run the forward-backward algorithm.

        Parameters
        ----------
        parameters : HMMParameters
            The model.
        with_pairs : bool, default False
            Whether to compute the probabilities of the transitions too.

        Returns
        -------
        log_likelihood : float
            Log-likelihood of the data.
        arrays : list of ndarray
            Smoothed probabilities (rows, K) and, if requested, pair probabilities (rows, K, K).
        """

    def decode(self, parameters: HMMParameters) -> RowResults:
        """Run the Viterbi algorithm.

        Parameters
        ----------
        parameters : HMMParameters
            The model.

        Returns
        -------
        log_prob : float
            Joint log probability of the data and the most probable path.
        arrays : list of ndarray
            One array: the state indices (rows,).
        """

    def run_e_step(self, parameters: HMMParameters) -> tuple[float, HMMStatistics]:
        """Compute the expected sufficient statistics.

        Parameters
        ----------
        parameters : HMMParameters
            The model.

        Returns
        -------
        log_likelihood : float
            Log-likelihood of the data.
        statistics : tuple
            Statistics of the initial distribution, the transitions and the emission.
        """


class TileEngine(Engine):
    """The CPU engine, which runs tile by tile on threads or on Dask workers.

    Parameters
    ----------
    tiles : Tiles
        The data.
    """

    def __init__(self, tiles: Tiles) -> None:
        self.dataset, self.tiles = tiles.dataset, tiles

    @override
    def compute_log_likelihood(self, parameters: HMMParameters) -> float:
        return forward_backward.run_on_tiles(parameters, self.tiles, None).log_likelihood

    @override
    def filter(self, parameters: HMMParameters) -> RowResults:
        shape = parameters.initial.shape
        return run_row_operation(parameters, self.tiles, RowOperation(_compute_filtered, (shape, shape, ())))

    @override
    def smooth(self, parameters: HMMParameters, with_pairs: bool = False) -> RowResults:
        shape = parameters.initial.shape
        if with_pairs:
            return run_row_operation(parameters, self.tiles, RowOperation(_compute_pairs, (shape, shape + shape)))
        return run_row_operation(parameters, self.tiles, RowOperation(_compute_smoothed, (shape,)))

    @override
    def decode(self, parameters: HMMParameters) -> RowResults:
        return run_row_operation(parameters, self.tiles, _DECODE)

    @override
    def run_e_step(self, parameters: HMMParameters) -> tuple[float, HMMStatistics]:
        return forward_backward.run_e_step(parameters, self.tiles)


def run_row_operation(parameters: HMMParameters, tiles: Tiles, operation: RowOperation) -> RowResults:
    """Run an operation, and store its results where the data is: in memory, on disk or on the workers.

    Parameters
    ----------
    parameters, tiles, operation
        Model, data and operation.

    Returns
    -------
    log_likelihood : float
        Log-likelihood of the data.
    arrays : list of array
        Results in the dataset's row order.
    """
    # Testing the store first avoids importing the remote module for data in memory.
    if tiles.dataset.store and isinstance(tiles, RemoteTiles):
        return tiles.collect_rows(parameters, operation)
    return collect_rows(parameters, tiles, operation)


def _compute_filtered[Packed](recursions: HMMPass[Packed]) -> tuple[Packed, ...]:
    return *recursions.compute_filtered(), recursions.row_log_densities


def _compute_smoothed[Packed](recursions: HMMPass[Packed]) -> tuple[Packed, ...]:
    return (recursions.weights,)


def _compute_pairs[Packed](recursions: HMMPass[Packed]) -> tuple[Packed, ...]:
    return recursions.weights, recursions.compute_pair_probabilities()


def _trace_path[Packed](recursions: HMMPass[Packed]) -> tuple[Packed, ...]:
    return (recursions.trace_path(),)


_DECODE = RowOperation(_trace_path, ((),), np.int64, is_viterbi=True)
