"""The interface of a backend: arrays in, arrays out."""

from typing import Protocol

from latentia.core.arrays import Array, Floats, Ints


class HMMPass[PackedArray](Protocol):
    """A completed forward pass over one packed batch, and the quantities that follow from it.

    The last axis of a `PackedArray` runs over the packed rows, in an order that the backend chooses. Of that axis,
    the last `size` entries are the rows, so a backend can return its messages without removing the incoming ones.
    Results may share memory: use a pass for only one of filtering, smoothing and decoding.

    Attributes
    ----------
    log_likelihood : float
        Log-likelihood of the batch or, in MAX_PLUS, the joint log probability of the most probable path.
    """

    log_likelihood: float

    @property
    def row_log_densities(self) -> PackedArray:
        """Packed log p(y_t | earlier rows), of shape (size,)."""

    @property
    def weights(self) -> PackedArray:
        """Packed P(s_t | all rows), of shape (K, size), and 0 in the padding. Runs the backward pass once."""

    def compute_filtered(self) -> tuple[PackedArray, PackedArray]:
        """Compute the filtered and the predicted state probabilities.

        Returns
        -------
        filtered, predicted : packed array of shape (K, size)
            P(s_t | rows up to t) and P(s_t | rows before t).
        """

    def compute_pair_probabilities(self) -> PackedArray:
        """Compute the posterior probability of each transition into each row.

        Returns
        -------
        packed array of shape (K, K, size)
            P(s_t-1, s_t | all rows), and 0 where a sequence starts.
        """

    def compute_counts(self) -> tuple[Floats, Floats]:
        """Sum the posterior probabilities of the initial states and of the transitions.

        Returns
        -------
        initial_counts : ndarray of shape (K,)
            Expected number of sequences that start in each state.
        transition_counts : ndarray of shape (K, K)
            Expected number of each transition.
        """

    def trace_path(self) -> PackedArray:
        """Trace the most probable path of a pass in MAX_PLUS. Ties go to the lowest state index.

        Returns
        -------
        packed array of shape (size,)
            State indices.
        """


class DeviceCopy(Protocol):
    """The rows of a dataset in the memory of an accelerator."""

    def is_copy_of(self, values: Array, inputs: Floats | None, sequence_offsets: Ints) -> bool:
        """Test whether some arrays are the uploaded ones. Those of a subsample or a transformed dataset are not.

        Parameters
        ----------
        values, inputs, sequence_offsets
            The arrays of a dataset.

        Returns
        -------
        bool
        """
