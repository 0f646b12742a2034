"""Observation of a running fit: the progress bar, the best model so far and the checkpoint."""

import threading
from collections.abc import Callable
from typing import NamedTuple, override

from latentia.estimation.em import EMRun, Stage
from latentia.estimation.objective import Objective
from latentia.estimation.progress import ProgressBar
lazy from latentia.core.threads import raise_if_interrupted
lazy from latentia.estimation.checkpoint import Checkpoint, compute_stage_key


class _Leader[M, S](NamedTuple):
    score: tuple[int, int, float]  # Scored rows, negated count of degenerate states, log posterior.
    run: EMRun[M, S]


class Monitor[M, S]:
    """Receives the states of all runs, from any thread.

    A pickled copy on another machine only restores runs. Their final states are recorded by the original.

    Parameters
    ----------
    progress_bar : ProgressBar
        Advanced after every update.
    checkpoint : Checkpoint or None
        Where runs are recorded and restored from.
    """

    def __init__(self, progress_bar: ProgressBar, checkpoint: Checkpoint | None) -> None:
        self.is_cancelled = False
        self._progress_bar, self._checkpoint = progress_bar, checkpoint
        self._leaders: dict[bool, _Leader[M, S]] = {}  # Keyed by whether the run has finished a stage.
        self._lock = threading.Lock()

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return Monitor, (ProgressBar(False), self._checkpoint and self._checkpoint.copy_read_only())

    def begin_stage(
        self, objective: Objective[M, S], run: EMRun[M, S], stage: Stage
    ) -> tuple[EMRun[M, S], Callable[[EMRun[M, S]], None]]:
        """Start or resume a stage.

        Parameters
        ----------
        objective, run, stage : Objective, EMRun, Stage
            The stage's objective, its run before the stage, and its limits.

        Returns
        -------
        tuple of (EMRun, callable)
            The run to continue from, and the callback for its `EMOptimizer`.
        """
        key = compute_stage_key(objective, run, stage) if self._checkpoint else ""
        update_count = run.update_count

        def observe_update(updated_run: EMRun[M, S]) -> None:
            nonlocal update_count
            if self.is_cancelled:
                raise KeyboardInterrupt
            raise_if_interrupted()
            self._record_run(objective, key, updated_run, None, updated_run.update_count - update_count)
            update_count = updated_run.update_count

        return self._checkpoint.restore_run(key, objective, run) if self._checkpoint else run, observe_update

    def end_stage(
        self, objective: Objective[M, S], run: EMRun[M, S], stage: Stage, final_run: EMRun[M, S], degenerate_count: int
    ) -> None:
        """Record the result of a stage.

        Parameters
        ----------
        objective, run, stage : Objective, EMRun, Stage
            The arguments of `begin_stage`.
        final_run, degenerate_count : EMRun, int
            The run after the stage, and its number of degenerate states.
        """
        key = compute_stage_key(objective, run, stage) if self._checkpoint else ""
        self._record_run(objective, key, final_run, degenerate_count)

    def _record_run(
        self,
        objective: Objective[M, S],
        key: str,
        run: EMRun[M, S],
        degenerate_count: int | None,
        update_count: int = 0,
    ) -> None:
        assert run.e_step is not None
        score = objective.scored_row_count, -(degenerate_count or 0), run.log_posterior
        is_finished = degenerate_count is not None
        with self._lock:
            if is_finished not in self._leaders or score > self._leaders[is_finished].score:
                self._leaders[is_finished] = _Leader(score, EMRun(run.model, run.history.copy(), run.e_step_count))
                self._progress_bar.log_likelihood_per_row = run.e_step.log_likelihood / objective.scored_row_count
            if self._checkpoint:
                self._checkpoint.record_run(key, run)
            self._progress_bar.count_steps(update_count)

    def get_best_run(self, is_degenerate: Callable[[EMRun[M, S]], bool]) -> EMRun[M, S] | None:
        """Return the best run so far.

        Parameters
        ----------
        is_degenerate : callable
            Tests an unfinished run, which has no diagnostics yet.

        Returns
        -------
        EMRun or None
            None before the first E-step has completed.
        """
        unfinished, finished = self._leaders.get(False), self._leaders.get(True)
        if unfinished and (not finished or (unfinished.score > finished.score and not is_degenerate(unfinished.run))):
            return unfinished.run
        return finished.run if finished else None

    def close(self) -> None:
        """Write the checkpoint's final state."""
        with self._lock:
            if self._checkpoint:
                self._checkpoint.write_file()
