"""Out-of-core data, which stays on disk or on Dask workers and is read one partition at a time.

A `LargeTable` lists its partitions, and a `PartitionLoader` validates each one. `PartitionLayout` joins them into a
`PartitionedDataset`, which reads its rows from a `Store`.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client

# The Dask client that files are read through, if any.
scheduler: ContextVar[Client | None] = ContextVar("scheduler", default=None)


@dataclass(frozen=True)
class Limits:
    """Size limits in cells (rows × columns).

    Attributes
    ----------
    loaded : int
        Data up to this size is loaded into memory.
    partition : int
        Size of a partition.
    sequence : int
        The longest sequence that is loaded, for algorithms that cannot split one.
    regrouped : int
        Data up to this size is loaded if its sequences are interleaved or its times descend.
    """

    loaded: int = 1 << 24
    partition: int = 1 << 20
    sequence: int = 1 << 24
    regrouped: int = 1 << 27


LIMITS = Limits()
