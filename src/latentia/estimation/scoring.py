"""The scores of `lt.select`, made comparable across model types, lags, diffuse starts and rounded data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.emissions.base import SAMPLE_ROWS
from latentia.emissions.cells import integrate_over_cells
from latentia.emissions.resolution import detect_resolutions
from latentia.estimation.fit import FitOptions, run_fit
from latentia.estimation.objective import Objective
from latentia.estimation.result import Fit, compute_criterion
from latentia.estimation.specification import FitSpecification
from latentia.inference.hmm.results import Filtered
from latentia.inference.scored_rows import compute_proper_row_mask
from latentia.models.base import Model
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.hmm import HMM

_HOLDOUT_FRACTION = 0.2
_MIN_SEQUENCE_COUNT = 5  # For holding out entire sequences.


class ScoredFit[M: Model](NamedTuple):
    """A candidate's fit, its score, and the model that was scored, which may use cells or exclude held-out rows."""

    fit: Fit[M]
    scored_model: M
    score: float


def detect_column_resolutions(models: Sequence[Model], dataset: SequenceDataset) -> dict[Name, float]:
    """Detect the grid spacing of rounded columns.

    Parameters
    ----------
    models, dataset : sequence of model, SequenceDataset
        The candidates and their data.

    Returns
    -------
    dict
        Every column's resolution, which is 0 if it is not rounded. Empty if no score needs cell probabilities.
    """
    emissions = [model.emission for model in models if isinstance(model, HMM)]
    if not emissions or (len(emissions) == len(models) and all(emission.discrete for emission in emissions)):
        return {}
    resolutions = detect_resolutions(dataset.subsample(SAMPLE_ROWS).to_floats(), use_heaping=False)
    return dict(zip(dataset.columns, resolutions.tolist(), strict=True)) if resolutions.any() else {}


def fit_and_score[M: Model](
    criterion: str,
    options: FitOptions,
    resolutions: Mapping[Name, float],
    specification: FitSpecification[M, SequenceDataset],
) -> ScoredFit[M]:
    """Fit one candidate, and score it on every row that it can score.

    Parameters
    ----------
    criterion, options : str, FitOptions
        As in `lt.select`.
    resolutions : mapping
        The result of `detect_column_resolutions`.
    specification : FitSpecification
        The candidate and all of the data.

    Returns
    -------
    ScoredFit
    """
    if criterion != "holdout":
        fit = run_fit(specification, options)
        model, log_likelihood = _use_cell_probabilities(fit.model, resolutions), fit.log_likelihood
        if model is not fit.model:
            log_likelihood = _compute_log_likelihood(specification.create_objective(), model)
        return ScoredFit(fit, model, _compute_penalized_score(criterion, fit, model, log_likelihood, fit.n_scored))
    training = replace(specification, data=_select_training_rows(specification.data))
    trained_model = run_fit(training, options).model
    model = _use_cell_probabilities(trained_model, resolutions)
    full_objective, training_objective = specification.create_objective(), training.create_objective()
    loss = _compute_holdout_loss(
        _compute_log_likelihood(full_objective, model) - _compute_log_likelihood(training_objective, model),
        full_objective.scored_row_count - training_objective.scored_row_count,
    )
    return ScoredFit(run_fit(replace(specification, model=trained_model), replace(options, starts=1)), model, loss)


def score_on_common_rows[M: Model](
    criterion: str, results: Sequence[ScoredFit[M]], resolutions: Mapping[Name, float]
) -> list[float] | None:
    """Score the candidates again, on the rows to which they all give a proper density.

    Parameters
    ----------
    criterion : str
        As in `lt.select`.
    results : sequence of ScoredFit
        The results of `fit_and_score`.
    resolutions : mapping
        The result of `detect_column_resolutions`.

    Returns
    -------
    list of float or None
        None if the existing scores are already comparable.
    """
    log_densities = np.array([_compute_row_scores(each.scored_model, each.fit.data, resolutions) for each in results])
    common_mask, dataset = ~np.isnan(log_densities).any(axis=0), results[0].fit.data
    if np.isnan(log_densities[:, ~common_mask]).all() and not resolutions:
        return None
    if criterion == "holdout":
        offsets = dataset.sequence_offsets
        holdout_starts = np.repeat(offsets[:-1] + _count_training_rows(dataset), np.diff(offsets))
        common_mask &= dataset.to_input_order(np.arange(len(dataset)) >= holdout_starts)
    totals, row_count = log_densities[:, common_mask].sum(axis=1).tolist(), int(common_mask.sum())
    if criterion == "holdout":
        return [_compute_holdout_loss(total, row_count) for total in totals]
    if not row_count:
        raise DataError("No row can be scored by every candidate. Use smaller models, or longer sequences.")
    return [
        _compute_penalized_score(criterion, result.fit, result.scored_model, total, row_count)
        for result, total in zip(results, totals, strict=True)
    ]


def _use_cell_probabilities[M: Model](model: M, resolutions: Mapping[Name, float]) -> M:
    """Return an HMM, for scoring only, with cell probabilities in its rounded columns. Other models are unchanged."""
    if resolutions and isinstance(model, HMM):
        return model.replace_unchecked(emission=integrate_over_cells(model.emission, resolutions))
    return model


def _compute_log_likelihood[M, S](objective: Objective[M, S], model: M) -> float:
    return objective.get_reported_log_likelihood(model, objective.compute_log_likelihood(model))


def _compute_penalized_score[M: Model](
    criterion: str, fit: Fit[M], model: M, log_likelihood: float, row_count: int
) -> float:
    if criterion == "icl" and isinstance(model, HMM):
        log_likelihood += model.decode(fit.data).log_prob - model.log_likelihood(fit.data)
    return compute_criterion(criterion, log_likelihood, fit.n_params, row_count)


def _compute_holdout_loss(log_likelihood: float, row_count: int) -> float:
    if not row_count:
        raise DataError(t"No row that would be held out can be scored. Use {Option('criterion', 'bic')}, or more data.")
    return -log_likelihood / row_count


def _compute_row_scores(model: Model, dataset: SequenceDataset, resolutions: Mapping[Name, float]) -> Floats:
    """Return each row's log density or log cell probability given earlier rows, or NaN if it has no proper one."""
    prediction = model.predictive(dataset) if isinstance(model, GaussianModel) else None
    log_densities = (cast(Filtered, model.filter(dataset)) if prediction is None else prediction).log_densities
    assert log_densities is not None
    scored_mask = log_densities != 0
    if prediction is not None:
        scored_mask &= compute_proper_row_mask(dataset, prediction.covariances)
    scores = np.where(scored_mask, log_densities, np.nan)
    if not resolutions or isinstance(model, HMM):
        return scores
    spacings = np.array([resolutions[name] for name in dataset.columns])
    rounded_mask, values = spacings > 0, dataset.to_input_order(dataset.to_floats())
    if prediction is None:
        return np.asarray(scores + ~np.isnan(values[:, rounded_mask]) @ np.log(spacings[rounded_mask]))
    errors, deviations = values - prediction.means, np.sqrt(prediction.covariances.diagonal(axis1=1, axis2=2))
    log_ratios = _compute_log_cell_ratios(errors[:, rounded_mask], deviations[:, rounded_mask], spacings[rounded_mask])
    return np.asarray(scores + np.nansum(log_ratios, axis=1))


@np.errstate(invalid="ignore", divide="ignore")
def _compute_log_cell_ratios(errors: Floats, deviations: Floats, resolutions: Floats) -> Floats:
    """Return log(cell probability / density) for Gaussian prediction errors with standard deviations `deviations`."""
    scores, half_widths = -abs(errors) / deviations, resolutions / deviations / 2
    upper, lower = special.log_ndtr(scores + half_widths), special.log_ndtr(scores - half_widths)
    log_probabilities: Floats = upper + np.log(-np.expm1(lower - upper))
    return np.asarray(log_probabilities + scores**2 / 2 + np.log(np.sqrt(2 * np.pi) * deviations))


def _count_training_rows(dataset: SequenceDataset) -> Ints:
    """Return the number of leading rows of each sequence that are not held out."""
    lengths = np.diff(dataset.sequence_offsets)
    if len(lengths) < _MIN_SEQUENCE_COUNT:
        return lengths - (_HOLDOUT_FRACTION * lengths).astype(np.int64)
    lengths[len(lengths) - int(_HOLDOUT_FRACTION * len(lengths)) :] = 0
    return lengths


def _select_training_rows(dataset: SequenceDataset) -> SequenceDataset:
    row_counts = _count_training_rows(dataset)
    if len(row_counts) >= _MIN_SEQUENCE_COUNT:
        return dataset.get_window(0, int(row_counts.sum()))
    ranges = zip(dataset.sequence_offsets[:-1], row_counts, strict=True)
    return dataset.take_rows(np.concatenate([start + np.arange(count) for start, count in ranges]))
