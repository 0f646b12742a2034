"""The interface through which the switching filters read a model."""

from collections.abc import Sequence
from typing import Protocol

from latentia.backends.cpu.switching.mixtures import Mixtures
from latentia.data.dataset import SequenceDataset
from latentia.inference.systems import ContinuousSystem, LinearSystem
from latentia.transitions.base import TransitionModel


class SwitchingSystem(ContinuousSystem, Protocol):
    """Linear Gaussian models of one state, between which a hidden Markov chain switches."""

    @property
    def regimes(self) -> Sequence[LinearSystem]:
        """The K linear models."""

    @property
    def regime_names(self) -> Sequence[str] | None:
        """Their names, if they have any."""

    @property
    def transitions(self) -> TransitionModel:
        """The Markov chain."""

    @property
    def observed_column_count(self) -> int | None:
        """The dimension d of the observation, or None if only the data determines it."""

    @property
    def has_time_axis(self) -> bool:
        """Whether some matrix is an array with one entry per row."""

    def get_dimensions(self, dataset: SequenceDataset, /) -> tuple[int, int]:
        """Check that the model can run on a dataset, and return its dimensions.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        state_count, column_count : int
        """

    def get_initial_mixture(self) -> Mixtures:
        """Return the distribution of the regime and the state at row 0.

        Returns
        -------
        Mixtures
            With a first axis of length 1.
        """
