"""The constructor options that turn any family into a generalized linear model."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

from numpy.typing import ArrayLike

from latentia.data.roles import Name
from latentia.emissions.inputs import LevelsArgument
from latentia.parameters.tied import Tied

type InputNames = Name | Iterable[Name] | Mapping[str, Name | Iterable[Name]] | None


class RegressionOptions(TypedDict, total=False):
    """Options that every family with one value of each parameter per state and column takes.

    Attributes
    ----------
    inputs : str, list of str or mapping
        Regressors of the first parameter, or of each parameter by name. The link is the logarithm for a positive
        parameter, the log odds for probabilities and the identity otherwise. A text column is categorical.
    exposure : str
        A positive input that multiplies the mean.
    tied : str or list of str
        The parameters that all states share.
    levels : mapping
        The values of each categorical input, reference first. `lt.fit` finds those of text columns.
    offsets : mapping
        Parameters on the scale of their links, where the inputs are 0.
    input_coefficients : array_like of shape (K, D, terms), or mapping
        Slopes on the scale of the link, by parameter name if `inputs` is a mapping.
    """

    inputs: InputNames
    exposure: Name | None
    tied: Tied
    levels: LevelsArgument
    offsets: Mapping[str, ArrayLike] | None
    input_coefficients: ArrayLike | Mapping[str, ArrayLike] | None


def is_unset_option(name: str, value: object) -> bool:
    """Test whether a keyword argument is one of `RegressionOptions` and requests nothing.

    Parameters
    ----------
    name, value : str, object
        The argument.

    Returns
    -------
    bool
    """
    is_empty = value is None or value is False or (isinstance(value, list | tuple | Mapping) and not value)
    return is_empty and name in RegressionOptions.__optional_keys__
