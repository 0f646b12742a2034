"""Scheduling of calls on partitions that stay on Dask workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client, Future


@dataclass(frozen=True)
class WorkerPartitions:
    """Partitions that the workers of a cluster hold.

    Attributes
    ----------
    client : distributed.Client
        The cluster's client.
    futures : list of distributed.Future
        The partitions.
    sizes : list of int
        Number of rows in each.
    """

    client: Client
    futures: list[Future]
    sizes: list[int]

    def map_partitions[T](self, calls: Mapping[int, Callable[..., T]]) -> dict[int, T]:
        """Call functions on partitions, in one task for each worker thread, since the scheduler's cost is per task.

        Parameters
        ----------
        calls : mapping of int to callable
            A picklable function for each partition index.

        Returns
        -------
        dict
            The result for each index, in the order of `calls`.
        """
        assignments = self._assign_partitions(list(calls)) if calls else []
        tasks = [
            self.client.submit(
                partial(_call_each, [calls[i] for i in indices]),
                *(self.futures[i] for i in indices),
                pure=False,
                workers=worker and [worker],
                allow_other_workers=bool(worker),
            )
            for worker, indices in assignments
        ]
        results: dict[int, T] = {}
        for (_, indices), values in zip(assignments, self.client.gather(tasks), strict=True):
            results.update(zip(indices, values, strict=True))
        return {i: results[i] for i in calls}

    def _assign_partitions(self, indices: list[int]) -> list[tuple[str | None, list[int]]]:
        """Return a worker and partitions for each thread. A partition moves only if its worker would be overloaded."""
        thread_counts, locations = self.client.nthreads(), self.client.who_has([self.futures[i] for i in indices])
        holders = {
            i: [worker for worker in locations.get(self.futures[i].key, ()) if worker in thread_counts] for i in indices
        }
        if not all(holders.values()):
            return [(None, [i]) for i in indices]  # Some are not computed yet, or are being recomputed.
        mean_load = sum(self.sizes) / sum(thread_counts.values())
        assigned: dict[str, list[int]] = {worker: [] for worker in thread_counts}
        loads, deferred = dict.fromkeys(thread_counts, 0.0), []  # A load is in rows per thread.

        def assign_partition(i: int, worker: str) -> None:
            assigned[worker].append(i)
            loads[worker] += self.sizes[i] / thread_counts[worker]

        for i in sorted(indices, key=lambda i: len(holders[i])):
            worker = min(holders[i], key=loads.__getitem__)
            if loads[worker] + self.sizes[i] / thread_counts[worker] / 2 <= mean_load or not assigned[worker]:
                assign_partition(i, worker)
            else:
                deferred.append(i)
        for i in deferred:
            assign_partition(i, min(loads, key=lambda worker: (loads[worker], worker not in holders[i])))
        return [
            (worker, partitions[thread :: thread_counts[worker]])
            for worker, partitions in assigned.items()
            for thread in range(min(thread_counts[worker], len(partitions)))
        ]


def _call_each[T](calls: list[Callable[..., T]], *partitions: object) -> list[T]:
    return [call(partition) for call, partition in zip(calls, partitions, strict=True)]
