"""The arithmetic of the HMM recursions, and the thresholds that every backend shares."""

import math

from latentia.core.arrays import Floats

# Sums of products of rescaled probabilities, the same on logarithms, and maxima of sums of logarithms (Viterbi).
SCALED, LOG, MAX_PLUS = 0, 1, 2

# SCALED is exact if no transition probability is below MIN_SCALED_PROBABILITY. Every predicted probability is then at
# least that large, so dropping a density below exp(-400) times its row's largest changes no result by more than 1e-50.
MIN_SCALED_PROBABILITY = 1e-60
MIN_SCALED_LOG_DENSITY = -400.0

# Two messages with this relative difference in every entry no longer depend on their initial values.
MESSAGE_TOLERANCE = 1e-13

# A smaller sum of probabilities may have lost terms to underflow, so it is recomputed from logarithms.
MIN_LINEAR_SUM = 1e-200


def select_semiring(matrices: Floats, log_message: Floats | None = None) -> int:
    """Select the fastest semiring in which the forward-backward algorithm is exact.

    Parameters
    ----------
    matrices : ndarray
        Transition probabilities.
    log_message : ndarray of shape (K,), optional
        A message computed under other transition probabilities, which may be too extreme for SCALED.

    Returns
    -------
    int
        SCALED or LOG.
    """
    if log_message is not None and log_message.min() < 2 * math.log(MIN_SCALED_PROBABILITY):
        return LOG
    return SCALED if matrices.min() >= MIN_SCALED_PROBABILITY else LOG
