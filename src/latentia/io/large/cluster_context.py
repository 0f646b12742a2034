"""Routing of distributed work to a Dask client."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, override

lazy import cloudpickle

from latentia.core import threads
from latentia.data.dataset import SequenceDataset
from latentia.io import large
from latentia.io.large.dask_store import DaskStore
from latentia.io.large.stores import Store

if TYPE_CHECKING:
    from distributed import Client


class _PartitionedDataError(Exception):
    """An object refers to partitioned data, and so must not be sent to a worker."""


def use_data_cluster(dataset: SequenceDataset) -> AbstractContextManager[None]:
    """Send `distributed_map` calls to the cluster that holds a dataset.

    Parameters
    ----------
    dataset : SequenceDataset
        The data that is being fitted.

    Returns
    -------
    context manager
        It does nothing unless the data is on Dask workers.
    """
    return use_client(dataset.store.client) if isinstance(dataset.store, DaskStore) else nullcontext()


@contextmanager
def use_client(client: Client) -> Iterator[None]:
    """Read large files and run `distributed_map` calls on a cluster.

    Parameters
    ----------
    client : distributed.Client
        The cluster's client.

    Returns
    -------
    context manager
    """
    with large.scheduler.set(client), threads.executor.set(partial(_map_on_workers, client)):
        yield


def _map_on_workers[T, R](client: Client, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map on the workers. Calls on partitioned data run locally instead, since each of them uses the whole cluster."""
    items = list(items)
    try:
        pickled_function, pickled_items = _pickle_task(function), [_pickle_task(item) for item in items]
    except _PartitionedDataError:
        return [function(item) for item in items]
    shared_function = client.submit(partial(bytes, pickled_function), pure=False)  # It is sent only once.
    futures = [client.submit(partial(_call_pickled, item), shared_function, pure=False) for item in pickled_items]
    return client.gather(futures)


def _call_pickled(item: bytes, function: bytes) -> object:
    return pickle.loads(function)(pickle.loads(item))


def _pickle_task(value: object) -> bytes:
    class Pickler(cloudpickle.Pickler):
        @override
        def reducer_override(self, member: object) -> object:
            if isinstance(member, Store):
                raise _PartitionedDataError
            return super().reducer_override(member)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
