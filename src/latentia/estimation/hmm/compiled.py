"""The compiled EM loop of an HMM whose components are all compilable."""

import threading
from typing import cast

import numpy as np

from latentia.backends.cpu.fused.em import ITERATE_COUNT, ChainWorkspace, EMKernel, LoopSettings
from latentia.backends.cpu.fused.simplex import create_simplex_iterates
from latentia.backends.cpu.hmm.banded import find_diagonal_offsets
from latentia.backends.cpu.hmm.passes import Chain, get_pass_buffers
from latentia.backends.cpu.hmm.tile_pass import MIN_BLAS_STATE_COUNT
from latentia.backends.cpu.hmm.transition_operator import TransitionOperator
from latentia.backends.semirings import SCALED, select_semiring
from latentia.core.scratch import get_scratch
from latentia.emissions.compiled import CompiledEmission
from latentia.estimation.objective import LoopProgress
from latentia.inference.hmm.parameters import HMMStatistics
from latentia.inference.hmm.tiles import Tile, Tiles
from latentia.models.hmm import HMM
from latentia.transitions.markov import Markov

# A chain with zeros may never mix. On longer sequences, the general path then links the lanes faster.
_MAX_UNMIXED_ROW_COUNT, _MAX_UNMIXED_LENGTH = 4096, 512

type _LoopArrays = tuple[EMKernel[object], object, ChainWorkspace]  # With the emission's kernel and iterates first.


def select_loop_tile(model: HMM, tiles: Tiles) -> Tile | None:
    """Pack the data for the compiled loop, if that is the faster path on one thread.

    Parameters
    ----------
    model : HMM
        Determines the structure. It and its components must be compilable.
    tiles : Tiles
        The data.

    Returns
    -------
    Tile or None
        A tile with all rows.
    """
    if tiles.dataset.store:
        return None
    tile = tiles.get_whole_tile()
    if not tile or (tile.batch.lane_count > 1 and model.n_states >= MIN_BLAS_STATE_COUNT):
        return None
    emission = cast("CompiledEmission[object, object]", model.emission)
    return tile if tile.batch.is_complete or emission.create_iterates(tile.batch) else None


class HMMLoop[M: HMM]:
    """The `CompiledLoop` of models that differ only in their parameters' values. Each thread reuses its arrays.

    Parameters
    ----------
    tile : Tile
        Result of `select_loop_tile`.
    """

    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self._arrays_by_thread: dict[int, _LoopArrays] = {}

    def __call__(self, model: M, settings: LoopSettings, update_limit: int) -> LoopProgress[M, HMMStatistics] | None:
        if not (arrays := self._prepare_arrays(model)):
            return None
        (run_em, iterates, workspace), history = arrays, np.empty(update_limit + 2)
        emission, chain = cast("CompiledEmission[object, object]", model.emission), workspace.iterates
        emission.write_iterate(iterates)
        chain.probs[0, :-1], chain.probs[0, -1] = cast("Markov", model.transitions).matrix, model.initial.probs
        outcome, iterate, update_count, e_step_count, max_step_length, is_regular = run_em(
            iterates, workspace, settings, history
        )
        if iterate < 0:
            return None
        (new_emission, statistics), counts = emission.read_iterate(iterates, iterate), chain.counts[iterate].copy()
        if update_count:
            probs = chain.probs[iterate]
            model = model.replace_unchecked(
                initial=model.initial.replace_unchecked(probs=probs[-1].copy()),
                transitions=model.transitions.replace_unchecked(matrix=probs[:-1].copy()),
                emission=new_emission,
            )
        return LoopProgress(
            outcome,
            model,
            float(workspace.scores[iterate, 0]),
            (counts[-1], counts[:-1], statistics),
            history[: update_count + 1].tolist(),
            e_step_count,
            max_step_length,
            is_regular and min(counts.sum(axis=0).tolist()) >= 1,  # A state with fewer rows may count as empty.
        )

    def _prepare_arrays(self, model: M) -> _LoopArrays | None:
        """In logarithms, the arrays depend on the matrix's zeros, so they are not reused."""
        semiring, thread = select_semiring(cast("Markov", model.transitions).matrix), threading.get_ident()
        if semiring == SCALED and thread in self._arrays_by_thread:
            return self._arrays_by_thread[thread]
        emission, workspace = model.emission, _create_workspace(model, self._tile, semiring)
        if not workspace or not (
            prepared := cast("CompiledEmission[object, object]", emission).create_iterates(self._tile.batch)
        ):
            return None
        arrays = *prepared, workspace
        return self._arrays_by_thread.setdefault(thread, arrays) if semiring == SCALED else arrays


def _create_workspace(model: HMM, tile: Tile, semiring: int) -> ChainWorkspace | None:
    state_count, batch, layout = model.n_states, tile.batch, tile.layout
    initial, transitions = model.initial, cast("Markov", model.transitions)
    matrix = transitions.matrix
    if semiring != SCALED:
        is_long = batch.n_rows > max(_MAX_UNMIXED_ROW_COUNT, _MAX_UNMIXED_LENGTH * len(layout.start_indices))
        if is_long or find_diagonal_offsets(matrix) is not None:
            return None
        matrix = np.where(matrix > 0, 0.0, -np.inf)  # Only its band is used.
    forward, backward = TransitionOperator(matrix, semiring).oriented

    iterates = create_simplex_iterates((ITERATE_COUNT, state_count + 1, state_count))
    for rows, group, name in ((slice(-1), transitions, "matrix"), (-1, initial, "probs")):
        if group.prior:
            iterates.pseudo_counts[rows] = group.prior.concentration - 1
        if group.fixed:
            iterates.fixed_mask[rows] = group.get_fixed_mask(name)

    log_probs, likelihoods = np.empty((state_count + 1, state_count)), get_scratch("evidence", state_count, batch.size)
    buffers = get_pass_buffers(layout.start_mask, layout.owned_mask, likelihoods, batch.lane_count)
    vectors = np.empty((3, log_probs.size + sum(value.size for value in model.emission.get_parameters().values())))
    chain = Chain(semiring, log_probs[-1], *forward, *backward)
    return ChainWorkspace(
        iterates, chain, buffers, log_probs, layout.start_indices, np.empty((ITERATE_COUNT, 2)), vectors
    )
