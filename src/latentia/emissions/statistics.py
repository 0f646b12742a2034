"""The base class of composite statistics."""

from typing import Self

from latentia.core.arrays import add_statistics


class AdditiveStatistics:
    """Fieldwise `+` for a dataclass of statistics, so that the E-step can sum them over batches."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add_statistics, vars(self).values(), vars(other).values(), strict=True))
