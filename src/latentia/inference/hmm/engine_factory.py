"""Selection of the engine for a model and a dataset."""

from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.engine import Engine, TileEngine
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.tiles import Tiles
lazy from latentia.inference.hmm.cuda_engine import CudaEngine
lazy from latentia.inference.hmm.expanded import ExpandedEngine
lazy from latentia.inference.hmm.remote import RemoteTiles
lazy from latentia.inference.hmm.sequential.engine import create_sequential_engine
lazy from latentia.transitions.history import HistoryTransitions


def create_engine(
    model: DiscreteStateModel, dataset: SequenceDataset, *, max_lag: int = 0, is_reused: bool = False
) -> Engine:
    """Select the engine for a model and a dataset.

    Parameters
    ----------
    model : DiscreteStateModel
        Determines the structure. Its parameters may be unset.
    dataset : SequenceDataset
        Result of `model.prepare_data`.
    max_lag : int, default 0
        Number of earlier rows to make available, if that exceeds `model.max_lag`.
    is_reused : bool, default False
        Whether many operations will run, so that caching the packed data pays.

    Returns
    -------
    Engine
        The prepared dataset.
    """
    if model.is_sequential:
        return create_sequential_engine(model, dataset, max_lag, is_reused)
    is_remote = dataset.store and dataset.store.is_remote and dataset.matches_store
    tiles_type = RemoteTiles if is_remote else Tiles
    if state_lag := model.emission.state_lag:
        transitions, count = HistoryTransitions(model.transitions, model.n_states, state_lag), model.n_states**state_lag
        tiles = tiles_type(dataset, model.n_states * count, max(model.max_lag, max_lag), transitions, is_reused)
        return ExpandedEngine(TileEngine(tiles))
    tiles = tiles_type(dataset, model.n_states, max(model.max_lag, max_lag), model.transitions, is_reused)
    if dataset.input_levels or model.initial.is_row_dependent:  # The device's kernels support neither.
        return TileEngine(tiles)
    if dataset.device and dataset.device.is_copy_of(dataset.values, dataset.inputs, dataset.sequence_offsets):
        return CudaEngine(tiles)
    return TileEngine(tiles)
