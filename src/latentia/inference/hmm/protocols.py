"""What HMM inference requires of a model."""

from typing import Protocol

from latentia.core.arrays import Floats
from latentia.data.roles import DataRequirements, Name, Roles
from latentia.emissions.base import Emission
from latentia.inference.hmm.parameters import HMMParameters
from latentia.transitions.base import Transitions
from latentia.transitions.initial import Initial


class DiscreteStateModel(Protocol):
    """A model whose hidden state is a Markov chain on finitely many states. `HMM` and its subclasses satisfy it."""

    @property
    def n_states(self) -> int:
        """Number of hidden states, K."""

    @property
    def states(self) -> int | tuple[Name, ...]:
        """The state names if the user gave any, and otherwise K."""

    @property
    def names(self) -> tuple[Name, ...]:
        """The state names, which default to the state indices."""

    @property
    def emission(self) -> Emission:
        """Distribution of an observation given its state."""

    @property
    def transitions(self) -> Transitions:
        """Distribution of a state given the previous state."""

    @property
    def final(self) -> Floats | None:
        """Weights of each sequence's last state, if there are any."""

    @property
    def is_sequential(self) -> bool:
        """Whether the model needs the `SequentialEngine`."""

    @property
    def hmm_parameters(self) -> HMMParameters:
        """The components as the recursions take them. Raises ModelError if a parameter is unset."""

    @property
    def initial(self) -> Initial:
        """Distribution of the first state."""

    @property
    def history_model(self) -> DiscreteStateModel:
        """The equivalent model whose emission depends on the current state alone."""

    @property
    def max_lag(self) -> int:
        """Number of earlier rows that the emission or the transitions read."""

    @property
    def requirements(self) -> DataRequirements:
        """The columns, inputs and times that the model reads."""

    @property
    def roles(self) -> Roles:
        """Column roles of the data that the model was fitted to."""
