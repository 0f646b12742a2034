"""EM from one start, with backtracking and SQUAREM acceleration."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from latentia.backends.em_rules import (
    CONVERGED,
    DECLINED,
    MIN_STEP_LENGTH,
    STATIONARY,
    compute_ascent_threshold,
    estimate_remaining_gain,
    needs_stabilization,
    update_max_step_length,
)
from latentia.core.arrays import Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import LatentiaError
from latentia.estimation.objective import Objective
from latentia.numerics.line_search import backtrack_step

_BACKTRACKING_DIVISOR = 3
_MAX_BACKTRACKING_TRIALS = 12
# A complete update that gains less than this multiple of the tolerance, up to this many nats, has converged.
_RIDGE_TOLERANCE_FACTOR, _MAX_RIDGE_GAIN = 1e4, 0.01
# A compiled loop returns after about this many nanoseconds, for Ctrl-C, the progress bar and the checkpoint.
_LOOP_COST, _MIN_LOOP_UPDATES = 5e7, 32
_DECLINED_CYCLE_COUNT = 16  # Cycles on the general path before the next attempt, since the cause usually persists.


class Stage(NamedTuple):
    """The iteration limit and tolerance to which a run is advanced."""

    max_iter: int
    tol: float


@dataclass(frozen=True)
class EStepResult[M, S]:
    """A model with its log-likelihood, log posterior and E-step statistics.

    If `is_regular`, the model is known to have no diagnostics.
    """

    model: M
    log_likelihood: float
    log_posterior: float
    statistics: S
    is_regular: bool = False

    def list_diagnostics(self, objective: Objective[M, S]) -> list[Diagnostic]:
        """List the model's defects.

        Parameters
        ----------
        objective : Objective
            The objective of this E-step.

        Returns
        -------
        list of Diagnostic
        """
        return [] if self.is_regular else objective.list_diagnostics(self.model, self.statistics)


@dataclass
class EMRun[M, S]:
    """The state of EM from one start.

    Attributes
    ----------
    model : model
        The current parameters.
    history : list of float
        Log posterior at the start and after each update. It never decreases.
    e_step_count : int
        Number of E-steps so far.
    max_step_length : float
        Bound on the next SQUAREM step.
    converged : bool
        Whether the stopping criterion was met.
    e_step : EStepResult or None
        The E-step of `model`, once it is computed.
    """

    model: M
    history: list[float] = field(default_factory=list)
    e_step_count: int = 0
    max_step_length: float = 4.0
    converged: bool = False
    e_step: EStepResult[M, S] | None = None

    @property
    def update_count(self) -> int:
        """Number of updates so far."""
        return max(len(self.history) - 1, 0)

    @property
    def log_posterior(self) -> float:
        """Log posterior of `model`."""
        return self.history[-1]


class EMOptimizer[M, S]:
    """Advances a copy of an EM run.

    Parameters
    ----------
    objective : Objective
        The function to maximize.
    run : EMRun
        The run to continue.
    callback : callable
        Receives the run in states from which it can be resumed exactly, including the last.
    is_concurrent : bool, default False
        Whether this is one of several runs that share the threads.

    Attributes
    ----------
    current : EStepResult
        The E-step of the run's model, once `maximize_objective` has started.
    """

    current: EStepResult[M, S]

    def __init__(
        self,
        objective: Objective[M, S],
        run: EMRun[M, S],
        callback: Callable[[EMRun[M, S]], None],
        is_concurrent: bool = False,
    ) -> None:
        self.objective, self.callback = objective, callback
        self.run = replace(run, history=run.history.copy())
        self._compiled_loop = objective.create_compiled_loop(is_concurrent)

    def maximize_objective(self, max_iter: int, tol: float) -> EMRun[M, S]:
        """Update the run until it converges or reaches the iteration limit.

        Parameters
        ----------
        max_iter : int
            Maximum number of updates, including those already made.
        tol : float
            Stop once the estimated remaining gain is below this many nats per scored row. With 0, never stop early.

        Returns
        -------
        EMRun
        """
        objective, run = self.objective, self.run
        min_gain = tol * objective.scored_row_count
        if objective.has_complete_updates:
            min_gain = max(min_gain, min(_RIDGE_TOLERANCE_FACTOR * min_gain, _MAX_RIDGE_GAIN))
        stationary_gain = min_gain if tol > 0 else -math.inf
        while (outcome := self._run_compiled_loop(max_iter, stationary_gain)) is not None:
            is_current = outcome not in (STATIONARY, DECLINED)
            if outcome == CONVERGED:
                run.converged = True
            elif outcome == STATIONARY:
                run.converged = is_current = not self._try_boundary_escape(max_iter)
            elif outcome == DECLINED:
                for _ in range(_DECLINED_CYCLE_COUNT):
                    if run.update_count < max_iter and not run.converged:
                        self._run_cycle(max_iter, min_gain, tol)
            self.callback(run)
            # The last E-step is always the loop's own, so that a resumed run has the same statistics bit for bit.
            if is_current and (run.converged or run.update_count >= max_iter):
                return run

        self.current = run.e_step = run.e_step or evaluate_model(objective, run.model)
        if not run.history:
            run.history, run.e_step_count = [self.current.log_posterior], 1
        self.callback(run)
        while run.update_count < max_iter and not run.converged:
            self._run_cycle(max_iter, min_gain, tol)
            self.callback(run)
        return run

    def _run_compiled_loop(self, max_iter: int, stationary_gain: float) -> int | None:
        """Advance the run in compiled code. Return why that stopped, or None if it does not apply to the model."""
        if not self._compiled_loop:
            return None
        objective, run = self.objective, self.run
        last_gain = run.history[-1] - run.history[-2] if run.update_count else 0.0
        settings = (
            run.update_count,
            0 if run.converged else max_iter,
            objective.accelerate,
            objective.scored_row_count,
            stationary_gain,
            last_gain,
            float(run.max_step_length),
        )
        update_limit = max(int(_LOOP_COST / objective.e_step_cost), _MIN_LOOP_UPDATES)
        if not (progress := self._compiled_loop(run.model, settings, update_limit)):
            return None
        run.model, run.max_step_length, history = progress.model, progress.max_step_length, progress.history
        self.current = run.e_step = EStepResult(
            run.model, progress.log_likelihood, history[-1], progress.statistics, progress.is_regular
        )
        run.e_step_count += progress.e_step_count + (not run.history)
        run.history += history[bool(run.history) :]
        return progress.outcome

    def _run_cycle(self, max_iter: int, min_gain: float, tol: float) -> None:
        """Make one EM update and, if the run is accelerated, one SQUAREM step. Then test for convergence."""
        objective, run, origin = self.objective, self.run, self.current
        self._accept_update(self._ensure_ascent(origin, self._run_m_step(origin)))
        is_solved = objective.has_complete_updates and self.current.log_posterior - origin.log_posterior <= min_gain
        remaining_gain = 0.0 if is_solved else self._estimate_remaining_gain()
        if objective.accelerate and 2 <= run.update_count < max_iter and remaining_gain > 0:
            remaining_gain = self._take_squarem_step(origin)
        if tol > 0 and remaining_gain <= min_gain and self.current.log_posterior - origin.log_posterior <= min_gain:
            run.converged = not self._try_boundary_escape(max_iter)

    def _run_m_step(self, result: EStepResult[M, S]) -> M:
        return self.objective.run_m_step(result.model, result.statistics)

    def _accept_update(self, result: EStepResult[M, S]) -> None:
        self.current = self.run.e_step = result
        self.run.model = result.model
        self.run.history.append(result.log_posterior)

    def _ensure_ascent(self, origin: EStepResult[M, S], proposal: M) -> EStepResult[M, S]:
        """Evaluate `proposal`, and backtrack toward `origin` if the log posterior fell, as after a Newton step."""
        threshold = compute_ascent_threshold(origin.log_posterior, self.objective.scored_row_count)
        if (result := self._try_model(lambda: proposal)) and result.log_posterior >= threshold:
            return result
        _, result, is_accepted = backtrack_step(
            partial(self._try_step, origin.model),
            lambda trial: trial is not None and trial.log_posterior >= threshold,
            self.objective.to_unconstrained(origin.model, proposal) / _BACKTRACKING_DIVISOR,
            divisor=_BACKTRACKING_DIVISOR,
            max_trials=_MAX_BACKTRACKING_TRIALS,
        )
        return result if result and is_accepted else origin

    def _try_step(self, base: M, step: Floats) -> EStepResult[M, S] | None:
        return self._try_model(partial(self.objective.from_unconstrained, base, step))

    def _try_model(self, create_model: Callable[[], M]) -> EStepResult[M, S] | None:
        """Return a trial model's E-step, or None if the model is invalid or gives the data probability zero."""
        try:
            with np.errstate(all="ignore"):
                model = create_model()
                self.run.e_step_count += 1
                result = evaluate_model(self.objective, model)
        except LatentiaError, np.linalg.LinAlgError:
            return None
        return result if math.isfinite(result.log_posterior) else None

    def _estimate_remaining_gain(self) -> float:
        history = self.run.history
        previous_gain = history[-2] - history[-3] if len(history) > 2 else 0.0
        return estimate_remaining_gain(history[-1] - history[-2], previous_gain, self.objective.scored_row_count)

    def _take_squarem_step(self, origin: EStepResult[M, S]) -> float:
        """Extrapolate along two EM updates, and return the estimated gain that remained before the step.

        With first difference r, second difference v and length α = |r| / |v|, the step is 2 α r + α² v.
        """
        objective, run, first = self.objective, self.run, self.current
        second_model = self._run_m_step(first)
        r = objective.to_unconstrained(origin.model, first.model)
        v = objective.to_unconstrained(origin.model, second_model) - 2 * r
        unbounded_length = math.sqrt(r @ r / (v @ v)) if v @ v > 0 else 1.0
        length, result = min(unbounded_length, run.max_step_length), None
        if length > MIN_STEP_LENGTH:
            result = self._try_step(origin.model, 2 * length * r + length**2 * v)
            if result and needs_stabilization(length, result.log_posterior < first.log_posterior):
                result = self._try_model(partial(self._run_m_step, result))
            if result and result.log_posterior < first.log_posterior:
                result = None
            run.max_step_length = update_max_step_length(run.max_step_length, length, result is not None)
        self._accept_update(result or self._ensure_ascent(first, second_model))
        return (first.log_posterior - origin.log_posterior) * unbounded_length

    def _try_boundary_escape(self, max_iter: int) -> bool:
        """Apply `Objective.escape_boundary`, and return whether it increases the log posterior."""
        proposal = self.objective.escape_boundary(self.current.model, self.current.statistics)
        result = None if proposal is None else self._try_model(lambda: proposal)
        if result is None or result.log_posterior <= self.current.log_posterior:
            return False
        if self.run.update_count < max_iter:
            self._accept_update(result)
        return True


def evaluate_model[M, S](objective: Objective[M, S], model: M) -> EStepResult[M, S]:
    """Run one E-step and add the log prior.

    Parameters
    ----------
    objective, model : Objective, model
        The objective, and the parameters at which to evaluate it.

    Returns
    -------
    EStepResult
    """
    log_likelihood, statistics = objective.run_e_step(model)
    return EStepResult(model, log_likelihood, log_likelihood + objective.compute_log_prior(model), statistics)
