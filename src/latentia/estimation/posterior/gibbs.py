"""The Gibbs sampler of an HMM or a mixture, which alternates between the state path and the parameters."""

import math
from collections.abc import Callable
from typing import override

import numpy as np

from latentia.backends.cpu.gibbs.conditionals import SimplexRows
from latentia.backends.cpu.gibbs.sweeps import FREE_START, MIXTURE, STATIONARY_START, PathWorkspace
from latentia.backends.cpu.hmm import passes
from latentia.backends.cpu.hmm.transition_operator import TransitionOperator
from latentia.backends.semirings import SCALED, select_semiring
from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.scratch import get_scratch
from latentia.estimation.hmm.mixture import MixtureObjective
from latentia.estimation.hmm.objective import HMMObjective
from latentia.estimation.posterior.conjugate import (
    NotConjugateError,
    create_conjugate_emission,
    create_simplex_rows,
)
from latentia.estimation.posterior.density import PosteriorDensity
from latentia.estimation.posterior.priors import PRIORS_OPTION
from latentia.estimation.posterior.sampler import Chain, ProgressReporter, Sampler, Summarizer, spawn_generators
from latentia.estimation.posterior.values import replace_parameters
from latentia.models.hmm import HMM
from latentia.transitions.initial import Initial, Stationary
from latentia.transitions.markov import Markov
from latentia.transitions.weights import ConstantWeights

_WARMUP_DRAWS = 400
_MAX_WINDOW_COUNT = 3
# In nanoseconds: per retained draw, the cost that is always spent and the most that thinning adds; and per kernel call.
_MIN_DRAW_COST, _MAX_DRAW_COST, _CALL_COST = 2e4, 1e6, 5e7
_MAX_INITIAL_THINNING, _MIN_THINNING_LIMIT = 5, 10
_MAX_DRAWS_PER_CALL = 250


class GibbsSampler(Sampler[Chain]):
    """Chains that start at the estimate. A position holds all parameter values. Raises `NotConjugateError`.

    Parameters
    ----------
    density : PosteriorDensity
        The model, its priors and the data.
    chain_count : int
        Number of chains.
    rng : numpy.random.Generator
        Source of each chain's generator.
    report_progress : callable
        As in `Sampler`.

    Attributes
    ----------
    step_cost : float
        Approximate nanoseconds per sweep, computed from sizes alone.
    """

    _name = "Gibbs, on sampled state paths"

    def __init__(
        self,
        density: PosteriorDensity[HMM],
        chain_count: int,
        rng: np.random.Generator,
        report_progress: ProgressReporter,
    ) -> None:
        objective, space, self._density = density.objective, density.space, density
        if not isinstance(objective, HMMObjective) or type(objective) not in (HMMObjective, MixtureObjective):
            raise NotConjugateError
        if objective.dataset.store or not (tile := objective.engine.tiles.get_whole_tile()):
            raise NotConjugateError
        model = replace_parameters(space.model, space.to_values(density.start)[0])
        self._layout, self._lane_count = tile.layout, tile.batch.lane_count
        self._emission = create_conjugate_emission(model.emission, space.blocks, tile.batch)
        self._read_chain(model)
        state_count, emission = model.n_states, self._emission
        row_cost = 4 + state_count * (2 + state_count / 4) * (1 if self._semiring == SCALED else 5) + emission.row_cost
        self.step_cost = tile.batch.size * row_cost + state_count * (40 * state_count + emission.state_cost)
        self._max_thinning = max(int(_MAX_DRAW_COST / self.step_cost), _MIN_THINNING_LIMIT)
        start = np.append(self._rows.probs, emission.vector)
        super().__init__(
            [Chain(each, start.copy()) for each in spawn_generators(rng, chain_count)], True, report_progress
        )

    def _read_chain(self, model: HMM) -> None:
        blocks, transitions = self._density.space.blocks, model.transitions
        if type(transitions) is ConstantWeights:
            self._start_kind, matrix_block, initial_block = MIXTURE, None, blocks.get("transitions.weights")
        elif type(transitions) is Markov and type(model.initial) in (Initial, Stationary):
            self._start_kind = STATIONARY_START if isinstance(model.initial, Stationary) else FREE_START
            matrix_block, initial_block = blocks.get("transitions.matrix"), blocks.get("initial.probs")
        else:
            raise NotConjugateError
        matrix = transitions.get_matrix()
        self._semiring = select_semiring(matrix)
        if self._start_kind == STATIONARY_START and self._semiring != SCALED:
            raise NotConjugateError
        parts = create_simplex_rows(matrix, matrix_block), create_simplex_rows(model.initial.probs, initial_block)
        self._rows = SimplexRows._make(map(np.vstack, zip(*parts, strict=True)))

    def to_values(self, vectors: Floats) -> dict[str, Floats]:
        """Split positions into the free parameters.

        Parameters
        ----------
        vectors : ndarray of shape (..., size)
            Draws.

        Returns
        -------
        dict of str to ndarray
        """
        size = self._rows.probs.size
        probs = vectors[..., :size].reshape(*vectors.shape[:-1], *self._rows.probs.shape)
        values = self._emission.to_values(vectors[..., size:]) | {"transitions.matrix": probs[..., :-1, :]}
        values["initial.probs"] = values["transitions.weights"] = probs[..., -1, :]
        if "emission.covariances" in self._density.space.blocks:
            self._density.reject_collapse({"emission.covariances": values["emission.covariances"]})
        return {name: values[name] for name in self._density.space.blocks}

    @override
    def run_warmup(self, step_count: int | None = None, summarize: Summarizer = np.asarray) -> None:
        """Run windows until the thinning is stable. Each discards its first quarter, so slow chains warm up longer."""
        self.thinning = min(math.ceil(_MIN_DRAW_COST / self.step_cost), _MAX_INITIAL_THINNING)
        draw_count = step_count or _WARMUP_DRAWS
        for _ in range(_MAX_WINDOW_COUNT):
            previous, draws = self.thinning, self._run_window(draw_count, 1 / _MAX_WINDOW_COUNT)
            self.autocorrelation_time = self._estimate_autocorrelation_time(summarize(draws[:, draw_count // 4 :]))
            self._tune_thinning()
            if self.thinning <= 3 * previous:
                break

    @override
    def _get_block_size(self) -> int:
        return min(math.ceil(_CALL_COST / (self.step_cost * self.thinning)), _MAX_DRAWS_PER_CALL)

    def _create_workspace(self, probs: Floats) -> PathWorkspace:
        layout, state_count = self._layout, probs.shape[1]
        matrix = probs[:-1] if self._semiring == SCALED else np.where(probs[:-1] > 0, 0.0, -np.inf)  # Gives the band.
        forward, backward = TransitionOperator(matrix.copy(), self._semiring).oriented
        likelihoods = get_scratch("evidence", state_count, len(layout.start_mask))
        return PathWorkspace(
            self._rows._replace(probs=probs),
            self._start_kind,
            passes.Chain(self._semiring, np.empty(state_count), *forward, *backward),
            passes.get_pass_buffers(layout.start_mask, layout.owned_mask, likelihoods, self._lane_count),
            np.empty(len(layout.start_mask)),
            np.empty(len(layout.start_mask)),
            np.empty(probs.shape),
            np.empty((state_count + 2, state_count)),
        )

    @override
    def _extend_chain(self, chain: Chain, draw_count: int, is_warmup: bool, count_draws: Callable[[int], bool]) -> None:
        vector, size, block_size = chain.position, self._rows.probs.size, self._get_block_size()
        workspace = self._create_workspace(vector[:size].reshape(self._rows.probs.shape))
        arrays = self._emission.create_arrays(vector[size:])
        for start in range(0, draw_count, block_size):
            draws = np.empty((min(block_size, draw_count - start), len(vector)))
            if not self._emission.run_sweeps(arrays, workspace, vector, self.thinning, chain.rng, draws):
                raise ModelError(t"A draw gave the data a likelihood of zero. Pass narrower {PRIORS_OPTION}.")
            chain.draws.extend(draws)
            if not count_draws(len(draws)):
                return
