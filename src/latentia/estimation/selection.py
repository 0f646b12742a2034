"""`lt.select`: fit several candidate models and rank them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np

from latentia.core.arrays import DataSource
from latentia.core.errors import ModelError
from latentia.core.threads import distributed_map
from latentia.core.validation import validate_choice
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.data.tables import to_frame
from latentia.estimation.fit import FitOptions, issue_warnings, run_fit
from latentia.estimation.naming import create_model_labels
from latentia.estimation.result import Fit, Reportable
from latentia.estimation.scoring import detect_column_resolutions, fit_and_score, score_on_common_rows
from latentia.estimation.specification import FitSpecification
from latentia.models.base import Model
from latentia.models.hmm import HMM
lazy from latentia.estimation.checkpoint import Checkpoint
lazy from latentia.models.continuous.state_space import StateSpace

_MAX_CONCURRENT_CELLS = 1 << 22


@dataclass(frozen=True, eq=False, repr=False)
class Selection[M: Model](Reportable):
    """The fits of several candidates, best first. Degenerate fits rank last, whatever their scores.

    Attributes
    ----------
    criterion : str
        Name of the score.
    fits, scores, labels : tuple
        Each candidate's `Fit`, its score (lower is better) and a short description.
    resolutions : mapping
        Grid spacing of each column that is scored by cell probabilities.
    """

    criterion: str
    fits: tuple[Fit[M], ...]
    scores: tuple[float, ...]
    labels: tuple[str, ...]
    resolutions: Mapping[Name, float]

    @property
    def best(self) -> Fit[M]:
        """The highest-ranked fit."""
        return self.fits[0]

    @property
    def flaws(self) -> list[str]:
        """For each fit, the reason that its score is unreliable, or an empty string."""
        return ["collapsed" if fit.degenerate else "" if fit.converged else "not converged" for fit in self.fits]

    def get_columns(self) -> dict[str, list[object]]:
        """Return the table of `to_frame` without requiring a dataframe library.

        Returns
        -------
        dict of list
        """
        names = ("log_likelihood", "n_params", "converged", "degenerate")
        metrics = {name: [getattr(fit, name) for fit in self.fits] for name in names}
        return {"model": list(self.labels), self.criterion: list(self.scores), **metrics}

    def to_frame(self) -> Any:
        """Tabulate the ranking.

        Returns
        -------
        dataframe
            One row per candidate: its label, score, `log_likelihood`, `n_params`, `converged` and `degenerate`.
        """
        return to_frame(self.get_columns(), self.best.data.frame_backend)


def select[M: Model](
    models: Iterable[M], data: DataSource, *, criterion: Literal["bic", "aic", "icl", "holdout"] = "bic", **options: Any
) -> Selection[M]:
    """Fit several models to the same data, and rank the fits.

    All candidates are scored on the same rows, because otherwise the units of the data would decide. These are the rows
    that the highest autoregressive order can score and where no candidate's state is diffuse, so a score can differ
    from its fit's `bic` or `aic`. If the data is rounded and a candidate is an HMM, scores use the probability of each
    value's grid cell, which makes densities comparable with probabilities of counts.

    Parameters
    ----------
    models : iterable of model
        The candidates.
    data : array_like, table, path or Data
        The observations.
    criterion : {"bic", "aic", "icl", "holdout"}, default "bic"
        "icl" is the BIC of the most probable path, which favors well-separated states. "holdout" is the log loss in
        nats per row of the last fifth of the sequences, or of each sequence's rows if there are fewer than five; the
        returned fits are then continued on all of the data.
    **options
        Keyword arguments of `lt.fit`. One `checkpoint` file holds all candidates, and a later call may add others.

    Returns
    -------
    Selection

    Examples
    --------
    >>> ranked = lt.select([lt.HMM(k, lt.Poisson()) for k in (1, 2)], [1, 3] * 25 + [28, 32] * 25)
    >>> ranked.labels
    ('2 states', '1 state')
    """
    validate_choice("criterion", criterion, ("bic", "aic", "icl", "holdout"))
    learn = options.pop("learn", None)
    fit_options = parse_fit_options("lt.select", "criterion", options)
    models = _validate_models(models)
    if any(not isinstance(model, HMM) and isinstance(model, StateSpace) for model in models):
        return _select_by_particle_fits(models, data, criterion, learn, fit_options)
    specifications, lag_count, costs, use_threads = [], 0, [], False
    for model in models:
        objective = FitSpecification(model, data, learn).create_objective()
        specifications.append(FitSpecification(model, objective.dataset, learn))
        lag_count = max(lag_count, objective.max_lag)
        costs.append(objective.e_step_cost)
        use_threads = use_threads or (_is_small(objective.dataset) and objective.gains_from_threads())
    _require_equal_columns([specification.data for specification in specifications])
    specifications = [replace(specification, lag_count=lag_count) for specification in specifications]
    candidates = [specification.model for specification in specifications]

    resolutions = detect_column_resolutions(candidates, specifications[0].data)
    if fit_options.checkpoint is not None:
        saved_options = fit_options.get_checkpoint_options(learn)
        checkpoint = Checkpoint(fit_options.checkpoint, "selection", specifications[0].data, saved_options)
        fit_options = replace(fit_options, shared_checkpoint=checkpoint)
    score_candidate = partial(fit_and_score, criterion, fit_options, resolutions)
    # A generator is shared by the fits, so their order matters. Otherwise the longest starts first.
    use_threads &= isinstance(fit_options.seed, Integral | None)
    indices = np.argsort(np.negative(costs) * use_threads, kind="stable")
    # Only this process can write a checkpoint, so the cluster then gets each candidate's starts instead.
    results = distributed_map(
        score_candidate, [specifications[i] for i in indices], use_threads, cluster=fit_options.checkpoint is None
    )
    results = [results[i] for i in indices.argsort()]
    scores = [result.score for result in results]
    if not all(isinstance(model, HMM) for model in candidates):
        scores = score_on_common_rows(criterion, results, resolutions) or scores

    labels, order = create_model_labels(candidates), np.lexsort((scores, [each.fit.degenerate for each in results]))
    selection = Selection(
        criterion,
        fits=tuple(results[i].fit for i in order),
        scores=tuple(scores[i] for i in order),
        labels=tuple(labels[i] for i in order),
        resolutions={name: resolution for name, resolution in resolutions.items() if resolution},
    )
    issue_warnings(selection.best.warnings)
    return selection


def _select_by_particle_fits[M: Model](
    models: list[M], data: DataSource, criterion: str, learn: Sequence[str] | None, options: FitOptions
) -> Selection[M]:
    """Rank `StateSpace` models, each of which scores every observed row."""
    if criterion not in ("bic", "aic") or not all(isinstance(model, StateSpace) for model in models):
        raise ModelError(
            t"A StateSpace has no exact likelihood, so it is ranked only among others of its type, and with "
            t'{"criterion":parameter} "bic" or "aic".'
        )
    datasets = [model.prepare_data(data) for model in models]
    _require_equal_columns(datasets)
    fits = [run_fit(FitSpecification(*pair, learn), options) for pair in zip(models, datasets, strict=True)]
    scores, labels = [fit.bic if criterion == "bic" else fit.aic for fit in fits], create_model_labels(models)
    order = np.argsort(scores, kind="stable")
    issue_warnings(fits[order[0]].warnings)
    return Selection(
        criterion,
        fits=tuple(fits[i] for i in order),
        scores=tuple(scores[i] for i in order),
        labels=tuple(labels[i] for i in order),
        resolutions={},
    )


def _require_equal_columns(datasets: list[SequenceDataset]) -> None:
    if len({frozenset(dataset.columns) for dataset in datasets}) > 1:
        raise ModelError("The candidates observe different columns, so their likelihoods cannot be compared.")


def _is_small(dataset: SequenceDataset) -> bool:
    """Return whether every thread can hold a packed copy of the data. A fit to more uses all threads by itself."""
    return not (dataset.store or dataset.device) and dataset.values.size <= _MAX_CONCURRENT_CELLS


def _validate_models[M: Model](models: Iterable[M]) -> list[M]:
    constraint = (
        t"{'models':parameter} must be a list of models, as in lt.select([lt.HMM(2, lt.Gaussian()), ...], data)"
    )
    if not isinstance(models, Iterable):
        raise ModelError(t"{constraint}; got a value of type {type(models).__name__}. For one model, use lt.fit.")
    validated = []
    for index, model in enumerate(models):
        if not isinstance(model, Model):
            raise ModelError(t"{constraint}, but item {index} is of type {type(model).__name__}.")
        validated.append(model)
    if not validated:
        raise ModelError(t"{'models':parameter} must contain at least one model; got none.")
    return validated


def parse_fit_options(function_name: str, own_option: str, options: dict[str, Any]) -> FitOptions:
    """Validate the options that a function passes to each of several fits.

    Parameters
    ----------
    function_name, own_option : str
        The public function and its other keyword argument, for error messages.
    options : dict
        Keyword arguments of `lt.fit`, without `learn`.

    Returns
    -------
    FitOptions
    """
    names = [field.name for field in fields(FitOptions) if field.name != "shared_checkpoint"]
    if unknown_names := options.keys() - names:
        raise ModelError(
            t"{function_name} has no option {min(unknown_names):parameter}=. "
            t"It has {own_option}, learn, {', '.join(names)}."
        )
    return FitOptions(**options)
