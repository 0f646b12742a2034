"""`lt.fit` and its options."""

import os
import warnings
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from typing import Literal, cast

import numpy as np

from latentia.core.arrays import DataSource, Seed
from latentia.core.atomic_write import PathLike
from latentia.core.errors import FitWarning, ModelError
from latentia.core.messages import Message, Option
from latentia.core.validation import create_generator, validate_choice, validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.missing_codes import reject_undeclared_codes
from latentia.estimation.em import EMRun, evaluate_model
from latentia.estimation.monitor import Monitor
from latentia.estimation.objective import Objective
from latentia.estimation.progress import ProgressBar
from latentia.estimation.result import Fit
from latentia.estimation.search import Search, SearchResult
from latentia.estimation.specification import FitSpecification
from latentia.io.large.cluster_context import use_data_cluster
from latentia.io.snapshots import is_aliased, require_unchanged, snapshot_data
from latentia.models.base import Model
from latentia.models.hmm import HMM
lazy from latentia.estimation.checkpoint import Checkpoint
lazy from latentia.estimation.outliers import run_gated_fit
lazy from latentia.estimation.particles.fit import fit_state_space
lazy from latentia.models.continuous.state_space import StateSpace

_MAX_STARTS = 100_000
_CONTINUE_OPTION = Option("model", code="lt.fit(fit.model, data)")

type _SharedCheckpoint = Checkpoint | None  # Unlike a field's annotation, an alias does not trigger the lazy import.


class FitInterrupted(KeyboardInterrupt):
    """Raised by Ctrl-C during `lt.fit`. At a prompt, the best fit so far is ``sys.last_value.fit``.

    Parameters
    ----------
    create_fit : callable
        Computes the attribute `fit` on first use.
    """

    def __init__[M: Model](self, create_fit: Callable[[], Fit[M]]) -> None:
        super().__init__("The best fit so far is this exception's .fit (at a prompt: sys.last_value.fit).")
        self._create_fit = cast("Callable[[], Fit[Model]]", create_fit)

    @cached_property
    def fit(self) -> Fit[Model]:
        """The best model so far, scored on all of the data."""
        return self._create_fit()


@dataclass(frozen=True)
class FitOptions:
    """The validated optimizer options of `lt.fit`, which documents them."""

    starts: int | Literal["auto"] = "auto"
    max_iter: int = 2000
    tol: float = 1e-8
    accelerate: bool = True
    seed: Seed = 0
    progress: bool | Literal["auto"] = "auto"
    checkpoint: PathLike | None = None
    shared_checkpoint: _SharedCheckpoint = None  # That file, if a selection has opened it for all of its fits.

    def __post_init__(self) -> None:
        if isinstance(self.starts, str):
            validate_choice("starts", self.starts, ("auto",))
        else:
            validate_integer("starts", self.starts, 1, _MAX_STARTS)
        validate_integer("max_iter", self.max_iter, 0)
        if not isinstance(self.tol, Real) or not self.tol >= 0:
            raise ModelError(t"{'tol':parameter} must be a non-negative number; got {self.tol!r}.")
        validate_choice("accelerate", self.accelerate, (True, False))
        validate_choice("progress", self.progress, (True, False, "auto"))
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ModelError(
                t'{"checkpoint":parameter} must be a file path, such as "fit.json"; got {self.checkpoint!r}.'
            )

    def get_checkpoint_options(self, learn: Sequence[str] | None) -> dict[str, object]:
        """Return the options that a checkpoint must match. Their keys and order are part of its format.

        Parameters
        ----------
        learn : sequence of str or None
            The argument of `lt.fit`.

        Returns
        -------
        dict
        """
        return {
            "starts": None if self.starts == "auto" else int(self.starts),
            "accelerate": bool(self.accelerate),
            "learn": repr(learn),
            "seed": repr(create_generator(self.seed).bit_generator.state),
        }


def fit[M: Model](
    model: M,
    data: DataSource,
    *,
    starts: int | Literal["auto"] = FitOptions.starts,
    max_iter: int = FitOptions.max_iter,
    tol: float = FitOptions.tol,
    accelerate: bool = FitOptions.accelerate,
    learn: Sequence[str] | None = None,
    seed: Seed = FitOptions.seed,
    progress: bool | Literal["auto"] = FitOptions.progress,
    checkpoint: PathLike | None = None,
    gate: float | None = None,
) -> Fit[M]:
    """Estimate a model's parameters by maximizing their posterior density.

    Parameters
    ----------
    model : model
        The model to fit, which is not modified. Its given values are the starting point.
    data : array_like, table, path or Data
        The observations.
    starts : int or "auto", default "auto"
        Number of starts. "auto" uses one for a fully specified model, and otherwise an adaptive search.
    max_iter : int, default 2000
        Maximum number of updates per run. Reaching it issues a `FitWarning`, unless `tol` is 0.
    tol : float, default 1e-8
        Stop once the estimated remaining gain is below this many nats per scored row.
    accelerate : bool, default True
        Whether to extrapolate the EM updates. With False, ``tol=0`` and a fully specified model, exactly `max_iter`
        plain EM updates are made.
    learn : sequence of str, optional
        For a continuous-state model, the names of the parameters to estimate.
    seed : int or numpy.random.Generator, default 0
        Seed of the random starts.
    progress : bool or "auto", default "auto"
        Whether to draw a progress bar. "auto" draws one after a second, in a terminal or notebook.
    checkpoint : path-like, optional
        File that stores the state of the fit. Repeating the call resumes from it, with the same result.
    gate : float, optional
        For a Kalman or switching model, the probability, such as 0.9999, that a row which follows the model is
        accepted. The fit is repeated without the rows that it rejects.

    Returns
    -------
    Fit
        The fitted model, of the same type as `model`, with its scores and diagnostics.

    Examples
    --------
    >>> fit = lt.fit(lt.HMM(2, lt.Poisson()), [1, 3] * 25 + [28, 32] * 25)
    >>> fit.model.emission.rates.round()
    array([[ 2.],
           [30.]])
    """
    options = FitOptions(starts, max_iter, tol, accelerate, seed, progress, checkpoint)
    if gate is None:
        result = run_fit(FitSpecification(model, data, learn), options)
    elif checkpoint is not None:
        raise ModelError(t"Pass either {Option('gate')} or {Option('checkpoint')}, not both.")
    else:
        result = run_gated_fit(FitSpecification(model, data, learn), gate, partial(run_fit, options=options))
    issue_warnings(result.warnings)
    return result


def issue_warnings(messages: Sequence[str]) -> None:
    """Issue one `FitWarning`, attributed to the code that called the caller.

    Parameters
    ----------
    messages : sequence of str
        The value of `Fit.warnings`. If it is empty, nothing is issued.
    """
    if messages:
        text = Message(messages[0], *(t" {message}" for message in messages[1:]))
        warnings.warn(FitWarning(text), stacklevel=3)


def run_fit[M: Model](specification: FitSpecification[M], options: FitOptions) -> Fit[M]:
    """Run `lt.fit` without issuing its warnings.

    Parameters
    ----------
    specification, options : FitSpecification, FitOptions
        The arguments of `lt.fit`.

    Returns
    -------
    Fit
    """
    start_count = None if options.starts == "auto" else int(options.starts)
    # The first test avoids importing the continuous-state models for an HMM.
    if not isinstance(specification.model, HMM) and isinstance(specification.model, StateSpace):
        return cast("Fit[M]", _run_particle_fit(specification.model, specification, options, start_count))
    rng, objective = create_generator(options.seed), specification.create_objective()
    if not specification.model.requirements.reads_log_likelihoods:
        reject_undeclared_codes(objective.dataset)
    snapshot = FitSpecification(
        specification.model, snapshot_data(objective.dataset), copy(specification.learn), specification.lag_count
    )
    objective.accelerate = bool(options.accelerate)
    checkpoint = None
    if options.shared_checkpoint:
        checkpoint = options.shared_checkpoint.create_view(snapshot.model, objective.dataset)
    elif options.checkpoint is not None:
        saved_options = options.get_checkpoint_options(snapshot.learn) | {"accelerate": objective.accelerate}
        checkpoint = Checkpoint(options.checkpoint, snapshot.model, objective.dataset, saved_options)
    with ProgressBar(options.progress) as progress_bar, use_data_cluster(objective.dataset):
        search = Search(objective, int(options.max_iter), float(options.tol), rng, Monitor(progress_bar, checkpoint))
        try:
            best = search.find_best_run(start_count)
        except KeyboardInterrupt:
            search.monitor.is_cancelled = True
            if not search.monitor.get_best_run(lambda _: False):
                raise
            raise FitInterrupted(partial(_create_interrupted_fit, snapshot, search)) from None
        finally:
            search.monitor.close()
    if best.start_count == 1 and objective.screened_start_counts:
        best = SearchResult(best.run, *objective.screened_start_counts)
    warning = None
    if options.tol > 0 and not best.run.converged:
        warning = Message(
            t"The fit had not converged after {best.run.update_count} updates. "
            t"Raise {Option('max_iter', code='max_iter')}, or continue with {_CONTINUE_OPTION}."
        )
    result = _create_fit(snapshot, objective, best, warning)
    if is_aliased(snapshot.data):
        _ = result.notes  # Cache them now, because the caller may modify the data before printing the fit.
    return result


def _run_particle_fit[M: Model](
    model: StateSpace, specification: FitSpecification[M], options: FitOptions, start_count: int | None
) -> Fit[StateSpace]:
    if options.checkpoint is not None:
        raise ModelError(t"{'checkpoint':parameter} is not supported for a StateSpace.")
    dataset = model.prepare_data(specification.data)
    reject_undeclared_codes(dataset)
    snapshot = FitSpecification(model, snapshot_data(dataset), copy(specification.learn))
    with ProgressBar(options.progress) as progress_bar:
        rng = create_generator(options.seed)
        return fit_state_space(snapshot, start_count, int(options.max_iter), rng, progress_bar)


def _create_interrupted_fit[M: Model, S](
    specification: FitSpecification[M, SequenceDataset], search: Search[M, S]
) -> Fit[M]:
    require_unchanged(specification.data)
    objective = specification.create_objective()

    def is_degenerate(run: EMRun[M, S]) -> bool:
        diagnostics = objective.list_diagnostics(run.model, objective.run_e_step(run.model)[1])
        return any(diagnostic.degenerate for diagnostic in diagnostics)

    run = search.monitor.get_best_run(is_degenerate)
    assert run is not None
    warning = Message(t"The fit was interrupted. Continue it with {_CONTINUE_OPTION}.")
    return _create_fit(specification, objective, SearchResult(run, max(search.start_count, 1), 1), warning)


def _create_fit[M: Model, S](
    specification: FitSpecification[M, SequenceDataset],
    objective: Objective[M, S],
    best: SearchResult[M, S],
    convergence_warning: Message | None,
) -> Fit[M]:
    run, model = best.run, objective.finalize_model(best.run.model)
    e_step = run.e_step if run.e_step and model is run.model else evaluate_model(objective, model)
    diagnostics = e_step.list_diagnostics(objective)
    degeneracies = tuple(diagnostic.text for diagnostic in diagnostics if diagnostic.degenerate)
    return Fit(
        model=model,
        log_likelihood=objective.get_reported_log_likelihood(model, e_step.log_likelihood),
        history=np.array(run.history),
        converged=run.converged,
        n_iter=run.update_count,
        n_params=len(objective.to_unconstrained(model, model)),
        n_scored=objective.scored_row_count,
        n_starts=best.start_count,
        n_best=best.best_start_count,
        e_steps=run.e_step_count,
        degenerate=bool(degeneracies),
        warnings=(*degeneracies, convergence_warning) if convergence_warning else degeneracies,
        occupancy=objective.compute_occupancy(model, e_step.statistics),
        _objective_notes=tuple(diagnostic.text for diagnostic in diagnostics if not diagnostic.degenerate),
        _specification=specification,
    )
