"""Detection of fits whose likelihood is unbounded because the model predicts the data exactly."""

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.messages import Message
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.method import KALMAN
from latentia.inference.row_window import RowWindow
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrix_model import COLUMNS_OPTION


def detect_exact_prediction(model: GaussianModel, start: GaussianModel, dataset: SequenceDataset) -> Diagnostic | None:
    """Test whether the predictive variance of a column, or of a combination of columns, has fallen to zero.

    Parameters
    ----------
    model, start : GaussianModel
        The fitted model and the starting model.
    dataset : SequenceDataset
        Observed rows, of which the first 1,000 are examined.

    Returns
    -------
    Diagnostic or None
        A degenerate diagnostic, if so.
    """
    sample = dataset.get_window(0, min(len(dataset), 1000))
    if isinstance(model, LinearGaussian) and _has_regular_noise(model, sample):
        return None
    values = sample.to_input_order(sample.to_floats())
    covariances = model.predictive(sample).covariances
    exact_counts = (np.sqrt(covariances.diagonal(axis1=1, axis2=2)) <= 1e-13 * abs(values)).sum(axis=0)
    if (is_exact := exact_counts > (~np.isnan(values)).sum(axis=0) / 2).any():
        name = sample.columns[is_exact.argmax()]
        text = t"The model predicts column {name:column} exactly, so the likelihood has no maximum."
    elif _are_mostly_singular(covariances) and not _are_mostly_singular(start.predictive(sample).covariances):
        text = (
            t"The model predicts a linear combination of the columns exactly, so the likelihood has no maximum. "
            t"Remove the redundant column with {COLUMNS_OPTION}."
        )
    else:
        return None
    return Diagnostic(Message(text), degenerate=True)


def lacks_required_noise(model: GaussianModel, dataset: SequenceDataset) -> bool:
    """Test whether a diffuse model has almost no state noise, and singular observation noise that the data excludes.

    Fits try such a model at a boundary. Scoring it would compile the square-root filter for that one trial.

    Parameters
    ----------
    model : GaussianModel
    dataset : SequenceDataset

    Returns
    -------
    bool
        True only if the log-likelihood is -inf, or far below that with slightly more noise.
    """
    if not (isinstance(model, LinearGaussian) and model.is_fully_diffuse) or dataset.store or model.has_time_axis:
        return False
    roots = model.noise_roots
    if len(roots) < 2 or np.count_nonzero(roots["observation_cov"][0].diagonal()) == roots["observation_cov"].shape[1]:
        return False
    if abs(roots["dynamics_cov"]).max() > 1e-3 * abs(roots["observation_cov"]).max():
        return False
    # Without residuals in the null space of the noise, the likelihood increases as a ridge shrinks.
    sample, covariance = dataset.get_window(0, min(len(dataset), 1000)), np.asarray(model.observation_cov)
    ridge = np.diag(1e-5 * covariance.diagonal() + (1e-8 * np.fmax.reduce(abs(sample.to_floats()), initial=0)) ** 2)
    trials = (model.replace_unchecked(observation_cov=covariance + scale * ridge) for scale in (1, 10))
    smaller, larger = (KALMAN.log_likelihood(trial, sample) for trial in trials)
    return smaller < larger - len(sample)


def _has_regular_noise(model: LinearGaussian, sample: SequenceDataset) -> bool:
    """Test whether one step's noise, a lower bound on the predictive covariance, rules out exact predictions."""
    window, min_sd = RowWindow.from_start(sample), 1e-10 * np.fmax.reduce(abs(sample.to_floats()), axis=None)
    if isinstance(noise := model.observation_cov, np.ndarray) and noise.size == 1 and noise.item() ** 0.5 > min_sd:
        return True
    _, observation, dynamics_root, observation_root, _, _ = model.evaluate_matrices(window)
    loadings = dynamics_root @ observation.mT
    covariances = (
        observation_root.mT @ observation_root + (window.transition_mask.mean() > 0.5) * loadings.mT @ loadings
    )
    sd = np.sqrt(covariances.diagonal(axis1=1, axis2=2))[:, :, None]
    if not (sd > min_sd).all():
        return False
    return sd.shape[1] == 1 or bool(np.linalg.eigvalsh((covariances / (sd * sd.mT))[-20:]).min() > 1e-4)


def _are_mostly_singular(covariances: Floats) -> bool:
    """Test whether most of the last finite matrices of a stack have correlations that are singular to rounding."""
    if covariances.shape[1] == 1:
        return False
    covariances = covariances[np.isfinite(covariances).all(axis=(1, 2))][-20:]
    sd = np.sqrt(covariances.diagonal(axis1=1, axis2=2))[:, :, None]
    eigenvalues = np.linalg.eigvalsh(covariances / np.where((scales := sd * sd.mT) > 0, scales, 1))
    return bool(np.count_nonzero(eigenvalues[:, 0] < 1e-14) > len(covariances) / 2)
