"""Findings about a fitted model that are reported to the user."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnostic:
    """A finding about a fitted model.

    Attributes
    ----------
    text : str
        The description, usually a `Message`.
    degenerate : bool
        Whether it reports a degenerate state, which disqualifies the start that produced the model.
    """

    text: str
    degenerate: bool = False
