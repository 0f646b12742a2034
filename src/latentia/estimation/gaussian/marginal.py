"""The marginal likelihood of Francke, Koopman and de Vos (2010), for learning matrices under a diffuse start.

With y = X δ + noise for the diffuse initial states δ, it is the diffuse log-likelihood plus ½ log det XᵀX. Unlike
the diffuse likelihood, it is invariant to the parameterization of δ, so it stays bounded where X loses rank.
"""

import math
from collections.abc import Mapping

import numpy as np
lazy from scipy.optimize import approx_fprime

from latentia.core.arrays import Bools, Floats
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.method import KALMAN, GaussianMethod
from latentia.models.continuous.linear import LinearGaussian

_NOISE_TO_DATA_RATIO = 1e10
_DIFFERENCE_STEP = 1e-7


class MarginalCorrection:
    """The term ½ log det XᵀX on one dataset.

    It is minus the diffuse log-likelihood of the same model without state noise and with white observation noise,
    up to a constant, provided that this noise is so large that the residuals contribute nothing.

    Parameters
    ----------
    dataset : SequenceDataset
        Observed rows.
    method : GaussianMethod, optional
        The Kalman filter.
    """

    def __init__(self, dataset: SequenceDataset, method: GaussianMethod = KALMAN) -> None:
        self.dataset, self._method = dataset, method
        cell_counts, magnitudes = zip(*dataset.map_windows(_summarize_cells), strict=True)
        self.cell_count: int = sum(cell_counts)
        self.noise_sd: float = _NOISE_TO_DATA_RATIO * (max(magnitudes) or 1.0)

    def compute_value(self, model: LinearGaussian) -> float:
        """Compute the correction.

        Parameters
        ----------
        model : LinearGaussian
            A model with diffuse states.

        Returns
        -------
        float
            ½ log det XᵀX, summed over the sequences.
        """
        auxiliary = self.build_auxiliary_model(model)
        diffuse_count = int(model.get_initial_state().diffuse_mask.sum()) * (len(self.dataset.sequence_offsets) - 1)
        constant = (diffuse_count - self.cell_count) * math.log(self.noise_sd)
        constant -= self.cell_count * math.log(2 * math.pi) / 2
        return constant - self._method.compute_log_likelihood(auxiliary, self.dataset)

    def compute_gradients(self, model: LinearGaussian, fixed_masks: Mapping[str, Bools]) -> dict[str, Floats]:
        """Differentiate `compute_value`.

        Parameters
        ----------
        model : LinearGaussian
            A model with diffuse states.
        fixed_masks : mapping of str to ndarray of bool
            Fixed entries of each matrix to estimate.

        Returns
        -------
        dict of str to ndarray
            Gradients with respect to `dynamics` and `observation`, if those are estimated.
        """
        auxiliary, is_diffuse, gradients = (
            self.build_auxiliary_model(model),
            model.get_initial_state().diffuse_mask,
            {},
        )
        if "observation" in fixed_masks:
            covariances = auxiliary.smooth(self.dataset).covariances
            covariances = np.where(np.isfinite(covariances), covariances, 0) / self.noise_sd**2
            is_observed = ~np.isnan(self.dataset.to_input_order(self.dataset.to_floats()))
            gradients["observation"] = np.einsum(
                "ij,ijk->ik", np.asarray(model.observation), np.tensordot(is_observed.T, covariances, 1)
            )
        if "dynamics" in fixed_masks:
            is_free = ~fixed_masks["dynamics"] & np.outer(is_diffuse, is_diffuse)

            def evaluate_entries(entries: Floats) -> float:
                dynamics = np.array(model.dynamics)
                dynamics[is_free] = entries
                return self.compute_value(auxiliary.replace_unchecked(dynamics=dynamics))

            gradients["dynamics"] = np.zeros(is_free.shape)
            if is_free.any():
                gradients["dynamics"][is_free] = approx_fprime(
                    np.asarray(model.dynamics)[is_free], evaluate_entries, _DIFFERENCE_STEP
                )
        return gradients

    def build_auxiliary_model(self, model: LinearGaussian) -> LinearGaussian:
        """Build the model whose negative log-likelihood is the correction, up to a constant.

        Parameters
        ----------
        model : LinearGaussian

        Returns
        -------
        LinearGaussian
        """
        state_count = model.n_states
        return model.replace_unchecked(
            dynamics_cov=np.zeros((state_count, state_count)),
            observation_cov=self.noise_sd**2 * np.eye(len(self.dataset.columns)),
            initial_mean=np.zeros(state_count),
            initial_cov=np.diag(np.where(model.get_initial_state().diffuse_mask, np.inf, 0)),
            control=None,
            dynamics_offset=None,
            observation_offset=None,
        )


def _summarize_cells(dataset: SequenceDataset) -> tuple[int, float]:
    """Return the count of observed cells and their largest magnitude."""
    values = dataset.to_floats()
    observed = values[~np.isnan(values)]
    return observed.size, float(abs(observed).max(initial=0))
