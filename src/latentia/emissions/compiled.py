"""The optional role of an emission whose operations run inside the kernels of `backends.cpu.fused`."""

from abc import abstractmethod
from typing import Self

from latentia.data.batch import PackedBatch
lazy from latentia.backends.cpu.fused.em import EMKernel
lazy from latentia.backends.cpu.fused.sequence import SequenceKernel


class CompiledEmission[Iterates, Arrays]:
    """A mixin for the emissions that `ValueObject.is_compilable` admits. Every other one takes the general path."""

    @abstractmethod
    def create_iterates(self, batch: PackedBatch) -> tuple[EMKernel[Iterates], Iterates] | None:
        """Prepare the compiled EM loop.

        Parameters
        ----------
        batch : PackedBatch
            All of the data.

        Returns
        -------
        tuple or None
            The loop, and iterates for any values of this emission's parameters. None if the loop does not apply.
        """

    @abstractmethod
    def write_iterate(self, iterates: Iterates) -> None:
        """Store this emission's parameters in iterate 0, from which the loop starts.

        Parameters
        ----------
        iterates : object
            From `create_iterates` of an emission that differs from this one only in its parameters' values.
        """

    @abstractmethod
    def read_iterate(self, iterates: Iterates, iterate: int) -> tuple[Self, object]:
        """Read a result of the compiled EM loop.

        Parameters
        ----------
        iterates, iterate
            The iterates, and the index of the result.

        Returns
        -------
        tuple
            A copy with that iterate's parameters, and the statistics that `compute_statistics` would return for it.
        """

    @abstractmethod
    def get_sequence_kernel(self) -> tuple[SequenceKernel[Arrays], Arrays] | None:
        """Prepare the kernel for one short sequence of numbers.

        Returns
        -------
        tuple or None
            The kernel and its first argument. None if it does not apply.
        """
