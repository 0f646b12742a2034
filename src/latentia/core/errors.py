"""Exception and warning types. Every error is a ValueError."""

from latentia.core.messages import Message, Option, Text


class _Structured(Exception):
    def __init__(self, message: Text) -> None:
        self.message = Message(message)
        super().__init__(self.message)


class LatentiaError(_Structured, ValueError):
    """Input that latentia cannot use.

    Parameters
    ----------
    message : str or Template
        Names the parameter, the constraint, the value received and the fix.

    Examples
    --------
    >>> try:
    ...     lt.fit(lt.HMM(2, lt.Poisson()), {"count": [4, 1, -3, 7]})
    ... except lt.LatentiaError as error:
    ...     print(error.column, error.row)
    count 2
    """

    @property
    def parameter(self) -> str | int | None:
        """Name of the invalid parameter or argument, or None."""
        return self.message.get_field("parameter")

    @property
    def column(self) -> str | int | None:
        """Name or index of the invalid column, or None."""
        return self.message.get_field("column")

    @property
    def row(self) -> str | int | None:
        """Index of the invalid row in the input, counted from 0, or None."""
        return self.message.get_field("row")

    @property
    def state(self) -> str | int | None:
        """Name or index of the hidden state concerned, or None."""
        return self.message.get_field("state")

    @property
    def option(self) -> Option | None:
        """First argument that the message suggests as a fix, with `name` and `value`, or None."""
        return next((part for part in self.message.parts if isinstance(part, Option)), None)


class DataError(LatentiaError):
    """The data is malformed, or has probability zero under the model."""


class ModelError(LatentiaError):
    """A model, one of its parameters, an option or a saved file is invalid."""


class CollapseError(ModelError):
    """A state's variance fell to zero on a few rows, where the likelihood is unbounded."""


class FitWarning(_Structured, UserWarning):
    """A fit stopped before it converged, or ended with a degenerate state."""
