"""Connection to a Dask cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy import distributed

from latentia.io.large.cluster_context import use_client
from latentia.io.large.dask_tables import require_dask

__all__ = ["connect"]


@contextmanager
def connect(address: str, timeout: float = 5) -> Iterator[distributed.Client]:
    """Run on a Dask cluster for the duration of a `with` block.

    Inside the block, the workers read large Parquet data, and run the starts and candidates of a search.

    Parameters
    ----------
    address : str
        Address of the scheduler, such as "tcp://10.0.0.5:8786".
    timeout : float, default 5
        Seconds to wait for the scheduler, and then for a first worker.

    Yields
    ------
    distributed.Client
        The connected client, which is closed at the end of the block.

    Raises
    ------
    ConnectionError
        If the scheduler is unreachable or has no workers.
    """
    require_dask()
    try:
        client = distributed.Client(address, timeout=timeout)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"Cannot reach a Dask scheduler at {address} ({error}). "
            "Check the address, and that `dask scheduler` is running there."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=timeout)
        except TimeoutError:
            raise ConnectionError(
                f"The Dask scheduler at {address} has no workers. Start some with `dask worker {address}`."
            ) from None
        with use_client(client):
            yield client
