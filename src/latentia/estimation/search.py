"""The search over starts. Decisions depend on counts and sizes, never on the clock, so a seed fixes the result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from operator import call
from typing import NamedTuple

import numpy as np

from latentia.core.errors import CollapseError
from latentia.core.threads import executor, get_thread_count, parallel_map, pipelined_map
from latentia.estimation.em import EMOptimizer, EMRun, Stage
from latentia.estimation.monitor import Monitor
from latentia.estimation.objective import Objective, SearchableObjective

_BATCH_SIZE, _SURVIVOR_COUNT = 8, 4  # Starts screened at a time, and how many continue after the short run.
_SHORT_RUN_UPDATES, _COMPARISON_RUN_UPDATES = 8, 150
_TREND_WEIGHT = 4  # A short run is ranked by its log posterior plus this multiple of its last two updates' gain.
_COST_BUDGET = 1e10  # In units of `Objective.e_step_cost`.
_MIN_E_STEP_BUDGET, _MAX_E_STEP_BUDGET = 400, 12_000
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 30_000, 250_000
_MAX_UNDISCOVERED_FRACTION = 0.07  # Of the starts, the expected fraction that lead to optima not yet found.
_MAX_ROUNDS_WITHOUT_GAIN = 8
_MAX_COLLAPSED_STARTS = 40
_MAX_DEFICIT_PER_ROW = 0.02  # Nats.
_FINALIST_COUNT = 3
_RARE_STATE_FRACTION = 0.01  # A state with a smaller fraction of the rows may be missing from a sample.


class SearchResult[M, S](NamedTuple):
    """The best run, the number of starts tried, and how many of them reached its optimum."""

    run: EMRun[M, S]
    start_count: int
    best_start_count: int


class _Candidate[M, S](NamedTuple):
    run: EMRun[M, S]
    degenerate_count: int


class Search[M, S]:
    """Screens many starts by short runs on a sample, and refines the best by split-merge proposals.

    Parameters
    ----------
    objective : SearchableObjective
        The function to maximize, on all of the data.
    max_iter, tol : int, float
        As in `lt.fit`.
    rng : numpy.random.Generator
        Source of randomness.
    monitor : Monitor
        Observer of every run.
    """

    def __init__(
        self,
        objective: SearchableObjective[M, S],
        max_iter: int,
        tol: float,
        rng: np.random.Generator,
        monitor: Monitor[M, S],
    ) -> None:
        self.objective, self.max_iter, self.tol, self.rng, self.monitor = objective, max_iter, tol, rng, monitor
        self.sample = objective  # The objective on which starts are compared.
        self.tie_margin = 0.0  # Log posteriors closer than this belong to one optimum.
        self.candidates: list[_Candidate[M, S]] = []  # Finished runs on the sample, best first.
        self._known_best: list[_Candidate[M, S]] = []  # For a branch, the first candidate of its parent.
        self.start_count = self.e_step_count = 0
        self.collapse_error: CollapseError | None = None

    def find_best_run(self, start_count: int | None) -> SearchResult[M, S]:
        """Search over starts, and then test the search space's alternative model.

        Parameters
        ----------
        start_count : int or None
            Number of starts, or None to choose it adaptively.

        Returns
        -------
        SearchResult
        """
        result = self._search_starts(start_count)
        if self.tol > 0 and (alternative := self.objective.propose_alternative(result.run.model)):
            model, required_gain = alternative
            run = self._converge_best([EMRun(model)])[0]
            if run.log_posterior - run.history[0] > required_gain:
                return result._replace(run=run)
        return result

    def _search_starts(self, start_count: int | None) -> SearchResult[M, S]:
        objective = self.objective
        if start_count == 1 or (start_count is None and (objective.has_single_start or objective.max_auto_starts == 1)):
            return SearchResult(self._converge_best([EMRun(next(objective.generate_starts(self.rng)))])[0], 1, 1)
        self.sample = objective.subsample(min(max(len(objective.dataset) // 20, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS))
        self.tie_margin = max(0.02, 5e-6 * self.sample.scored_row_count)
        if start_count is None:
            self._search_adaptively()
            if run := self._find_rare_state_run():
                return SearchResult(self._converge_best([run])[0], self.start_count + 1, 1)
        else:
            starts = objective.generate_starts(self.rng)
            for _ in range(0, start_count, _BATCH_SIZE):
                self._screen_starts(islice(starts, start_count - self.start_count))
        return self._select_finalist()

    def _is_within_budget(self, extra_count: float = 0) -> bool:
        budget = min(max(_COST_BUDGET / self.sample.e_step_cost, _MIN_E_STEP_BUDGET), _MAX_E_STEP_BUDGET)
        best = self.candidates[0] if self.candidates else None
        e_step = best.run.e_step if best and not best.degenerate_count else None
        if e_step and (occupancy := self.sample.compute_occupancy(e_step.model, e_step.statistics)):
            # The number of optima grows steeply with the states, so few states on few rows need few E-steps.
            budget = min(budget, max(len(occupancy.row_counts), 3) ** 6 * self.sample.scored_row_count / 300)
        return self.e_step_count + extra_count < budget

    def _search_adaptively(self) -> None:
        """Alternate split-merge proposals with new starts, which idle threads screen before they are needed."""
        starts_rng = deepcopy(self.rng)  # How early a start is drawn must not affect the other draws.
        starts = islice(self.objective.generate_starts(starts_rng), self.objective.max_auto_starts)
        rounds_without_gain, has_starts, get_next_batch = 0, self._screen_starts(starts), None
        self.rng.bit_generator.state = starts_rng.bit_generator.state
        can_overlap = get_thread_count() > 1 and not executor.get() and self.sample.gains_from_threads()
        while has_starts and self._is_within_budget() and not self._is_exhausted(rounds_without_gain):
            incumbent = self.candidates[0] if self.candidates else None
            get_next_batch = get_next_batch or self._defer_batch(starts)
            if incumbent:
                tasks: list[Callable[[], object]] = [partial(self._screen_starts, self._propose_split_merge())]
                if can_overlap and self._is_within_budget(self.e_step_count / self.start_count * _BATCH_SIZE):
                    tasks.append(get_next_batch)
                parallel_map(call, tasks)
            if not incumbent or (self._is_within_budget() and not self._is_better(self.candidates[0], incumbent)):
                has_starts, get_next_batch = self._merge_branch(get_next_batch()), None
            has_gained = incumbent and self._is_better(self.candidates[0], incumbent)
            rounds_without_gain = 0 if has_gained else rounds_without_gain + 1

    def _defer_batch(self, starts: Iterator[M]) -> Callable[[], Search[M, S] | CollapseError]:
        """Return a function that screens one batch on its first call, in a branch that leaves this search unchanged."""
        branch = Search(self.objective, self.max_iter, self.tol, self.rng, self.monitor)
        branch.sample, branch.tie_margin, branch._known_best = self.sample, self.tie_margin, self.candidates[:1]

        @cache
        def get_batch() -> Search[M, S] | CollapseError:
            try:
                branch._screen_starts(starts)
            except CollapseError as error:
                return error
            return branch

        return get_batch

    def _merge_branch(self, branch: Search[M, S] | CollapseError) -> bool:
        """Add the result of `_defer_batch` to this search, and return whether it had any starts."""
        if isinstance(branch, CollapseError):
            raise branch
        self.candidates = _sort_candidates(self.candidates + branch.candidates)
        self.start_count += branch.start_count
        self.e_step_count += branch.e_step_count
        self.collapse_error = self.collapse_error or branch.collapse_error
        return branch.start_count > 0

    def _is_exhausted(self, rounds_without_gain: int) -> bool:
        """Return whether more starts are unlikely to find a better optimum."""
        if rounds_without_gain >= _MAX_ROUNDS_WITHOUT_GAIN:
            return True
        if not self.candidates:
            return self.start_count > _MAX_COLLAPSED_STARTS
        run_count, optimum_count = len(self.candidates), len(self._group_by_optimum())
        # Boender and Rinnooy Kan's estimate of the fraction of starts that lead to a new optimum.
        is_covered = optimum_count * (optimum_count + 1) < _MAX_UNDISCOVERED_FRACTION * run_count * (run_count - 1)
        is_stable = optimum_count == 1 or rounds_without_gain >= 2
        return is_covered and is_stable and not self.candidates[0].degenerate_count

    def _find_rare_state_run(self) -> EMRun[M, S] | None:
        """Return a run that is better on all of the data because of a state that the sample missed, if there is one."""
        if not self.candidates:
            return None
        incumbent_model = self.candidates[0].run.model
        if not (segments := self.objective.select_extreme_segments(incumbent_model)):
            return None
        search = Search(segments, self.max_iter, self.tol, self.rng, self.monitor)
        search.tie_margin = self.tie_margin
        with suppress(CollapseError):
            search._screen_starts(chain([incumbent_model], segments.generate_starts(self.rng)))
        if not search.candidates:
            return None
        search._screen_starts(search._propose_split_merge())
        model = search.candidates[0].run.model
        occupancy = self.sample.compute_occupancy(model, self.sample.run_e_step(model)[1])
        if not occupancy or occupancy.row_counts.min() > _RARE_STATE_FRACTION * self.sample.scored_row_count:
            return None
        stage = Stage(min(_SHORT_RUN_UPDATES, self.max_iter), self.tol)
        challengers = self._advance_runs(self.objective, [EMRun(model)], stage)
        incumbents = self._advance_runs(self.objective, [EMRun(incumbent_model)], stage)
        if challengers and (not incumbents or self._is_better(challengers[0], incumbents[0])):
            return challengers[0].run
        return None

    def _propose_split_merge(self) -> Iterator[M]:
        e_step = self.candidates[0].run.e_step
        return self.sample.propose_split_merge(e_step.model, e_step.statistics, self.rng) if e_step else iter(())

    def _screen_starts(self, starts: Iterator[M]) -> bool:
        """Run one batch of `starts`, add the results to the candidates, and return whether there were any starts."""
        previous_count, tol = self.start_count, max(self.tol, self.tie_margin / 10 / self.sample.scored_row_count)
        stage = Stage(min(_SHORT_RUN_UPDATES, self.max_iter), tol)
        screened = self._advance_runs(self.sample, map(self._create_run, starts), stage)
        converged = [candidate for candidate in screened if candidate.run.converged]
        unconverged = _sort_candidates([each for each in screened if not each.run.converged], _TREND_WEIGHT)
        best = _sort_candidates(self._known_best + self.candidates + screened)[:1]
        survivors = [each.run for each in unconverged[:_SURVIVOR_COUNT] if not self._is_outpaced(each, best[0])]
        survivors.sort(key=lambda run: run.history[-3:][0] - run.log_posterior)  # The longest runs probably first.
        continued = self._advance_runs(self.sample, survivors, Stage(min(_COMPARISON_RUN_UPDATES, self.max_iter), tol))
        self.candidates = _sort_candidates(self.candidates + converged + continued)
        return self.start_count > previous_count

    def _is_outpaced(self, candidate: _Candidate[M, S], best: _Candidate[M, S]) -> bool:
        """Return whether a run is too far behind to justify more E-steps, where those would exhaust the budget."""
        if (
            best.degenerate_count
            or 2 * _SURVIVOR_COUNT * _COMPARISON_RUN_UPDATES * self.sample.e_step_cost < _COST_BUDGET
        ):
            return False
        deficit = _compute_sort_key(candidate, best, _TREND_WEIGHT)[1]
        return deficit > _MAX_DEFICIT_PER_ROW * self.sample.scored_row_count

    def _create_run(self, start: M) -> EMRun[M, S]:
        self.start_count += 1
        return EMRun(start)

    def _advance_runs(
        self, objective: Objective[M, S], runs: Iterable[EMRun[M, S]], stage: Stage
    ) -> list[_Candidate[M, S]]:
        """Advance one batch of `runs` in parallel, and return those that did not collapse, best first."""
        is_concurrent = not isinstance(runs, list) or len(runs) > 1
        use_threads = is_concurrent and objective.gains_from_threads()
        advance_run = partial(_advance_run, objective, self.monitor, stage, is_concurrent)
        candidates = []
        for run, result in pipelined_map(advance_run, iter(runs), _BATCH_SIZE, use_threads):
            if isinstance(result, CollapseError):
                self.collapse_error = self.collapse_error or result
            else:
                self.monitor.end_stage(objective, run, stage, result.run, result.degenerate_count)
                self.e_step_count += result.run.e_step_count - run.e_step_count
                candidates.append(result)
        return _sort_candidates(candidates)

    def _is_better(self, candidate: _Candidate[M, S], other: _Candidate[M, S]) -> bool:
        if candidate.degenerate_count != other.degenerate_count:
            return candidate.degenerate_count < other.degenerate_count
        return candidate.run.log_posterior > other.run.log_posterior + self.tie_margin

    def _group_by_optimum(self) -> list[list[_Candidate[M, S]]]:
        groups: list[list[_Candidate[M, S]]] = []
        for candidate in self.candidates:
            if not groups or self._is_better(groups[-1][0], candidate):
                groups.append([])
            groups[-1].append(candidate)
        return groups

    def _select_finalist(self) -> SearchResult[M, S]:
        """Converge the best few optima on all of the data, since a sample or a loose tolerance can misorder them."""
        is_full_dataset, groups = self.sample is self.objective, self._group_by_optimum()
        margin = 5 * self.tie_margin if is_full_dataset else 1e-3 * self.sample.scored_row_count
        # Rounding would decide which run at an optimum ended highest, so take the one that started highest.
        runs = [max((each.run for each in group), key=lambda run: run.history[0]) for group in groups[:_FINALIST_COUNT]]
        indices = [
            i
            for i, run in enumerate(runs)
            if run.log_posterior > runs[0].log_posterior - margin
            or not (run.converged or self._is_outpaced(groups[i][0], groups[0][0]))
        ]
        finalists = [replace(runs[i], converged=False) if is_full_dataset else EMRun(runs[i].model) for i in indices]
        best_run, best_index = self._converge_best(finalists)
        return SearchResult(best_run, self.start_count, len(groups[indices[best_index]]))

    def _converge_best(self, runs: list[EMRun[M, S]]) -> tuple[EMRun[M, S], int]:
        """Converge `runs` on all of the data, and return the best one and its index."""
        finished = {
            index: candidate
            for index, run in enumerate(runs)
            for candidate in self._advance_runs(self.objective, [run], Stage(self.max_iter, self.tol))
        }
        if not finished:
            assert self.collapse_error is not None
            raise self.collapse_error
        reference = next(iter(finished.values()))
        best_index = min(finished, key=lambda index: _compute_sort_key(finished[index], reference))
        return finished[best_index].run, best_index


def _advance_run[M, S](
    objective: Objective[M, S], monitor: Monitor[M, S], stage: Stage, is_concurrent: bool, run: EMRun[M, S]
) -> _Candidate[M, S] | CollapseError:
    try:
        optimizer = EMOptimizer(objective, *monitor.begin_stage(objective, run, stage), is_concurrent)
        run = optimizer.maximize_objective(stage.max_iter, stage.tol)
    except CollapseError as error:
        return error
    diagnostics = optimizer.current.list_diagnostics(objective)
    return _Candidate(run, sum(diagnostic.degenerate for diagnostic in diagnostics))


def _compute_sort_key[M, S](
    candidate: _Candidate[M, S], reference: _Candidate[M, S], trend_weight: float = 0
) -> tuple[int, float]:
    """Order by fewest degenerate states, then by highest log posterior. Differences at rounding level are ties."""
    run = candidate.run
    recent_gain = run.log_posterior - run.history[-3:][0]
    deficit = reference.run.log_posterior - run.log_posterior - trend_weight * recent_gain
    return candidate.degenerate_count, round(deficit, 4)


def _sort_candidates[M, S](candidates: list[_Candidate[M, S]], trend_weight: float = 0) -> list[_Candidate[M, S]]:
    return sorted(candidates, key=lambda candidate: _compute_sort_key(candidate, candidates[0], trend_weight))
