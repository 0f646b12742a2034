"""The error for a feature whose optional dependencies are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Replace a failed import in a `with` block by an ImportError that gives the command to install an extra.

    Parameters
    ----------
    extra : str
        Name of the extra in pyproject.toml.
    feature : str
        What requires it, as the subject of a sentence.

    Yields
    ------
    None
    """
    try:
        yield
    except ImportError as error:
        raise ImportError(f'{feature} requires an extra: pip install "latentia[{extra}]" ({error})') from None
