"""Options for reading a file, and the error that a malformed file raises."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from latentia.core.errors import DataError
from latentia.core.messages import Message, Text
from latentia.core.validation import validate_integer
from latentia.data.cell_formats import MISSING_NUMBERS, MISSING_WORDS, parse_number

type MissingCodes = Sequence[str | float] | str | float


class MalformedFileError(Exception):
    """A file cannot be read. The caller adds the file's name and raises `DataError`.

    Parameters
    ----------
    reason : str or Template
        Completes the sentence "Cannot read FILE: ...".
    """

    def __init__(self, reason: Text) -> None:
        self.reason = Message(reason)
        super().__init__(self.reason)


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a file. An option that is None is inferred, and ambiguity is an error.

    Attributes
    ----------
    separator : str
        One character. A space stands for any run of spaces and tabs.
    decimal : {".", ","}
        The decimal mark.
    encoding : str
        A Python codec name.
    header : bool
        Whether the table starts with column names.
    skip, skip_footer : int
        Number of lines above the table, and of rows below it.
    blank_rows : {"skip", "missing"}
        Whether a blank row is ignored, or is a step with no values.
    missing : str, float or sequence
        Codes for a missing cell. In text columns they replace the defaults.
    date_format : str
        A `strptime` format.
    sheet : str
        Name of a worksheet.
    """

    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    skip: int | None = None
    skip_footer: int | None = None
    blank_rows: Literal["skip", "missing"] | None = None
    missing: MissingCodes | None = None
    date_format: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise DataError(t"{'separator':parameter} must be one character; got {self.separator!r}.")
        for name, allowed in (("decimal", (".", ",")), ("blank_rows", ("skip", "missing"))):
            if (value := getattr(self, name)) not in (None, *allowed):
                raise DataError(t'{name:parameter} must be "{allowed[0]}" or "{allowed[1]}"; got {value!r}.')
        validate_integer("skip", self.skip or 0, 0, 1_000_000)
        validate_integer("skip_footer", self.skip_footer or 0, 0, 1_000_000)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise DataError(
                t'"{self.encoding}" is not an {"encoding":parameter}. Try "utf-8", "cp1252" or "utf-16".'
            ) from None

    @property
    def codec(self) -> str:
        """The codec for `encoding`, which skips a UTF-8 byte-order mark."""
        return "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding

    def list_missing_cells(self, is_numeric: bool) -> tuple[str, ...]:
        """List the texts that denote a missing cell.

        Parameters
        ----------
        is_numeric : bool
            Whether the column is numeric. If so, the texts are lower case and include the defaults.

        Returns
        -------
        tuple of str
        """
        codes = [self.missing] if isinstance(self.missing, str | int | float) else self.missing
        if is_numeric:
            return ("", *MISSING_NUMBERS, *(str(code).lower() for code in codes or ()))
        return ("", *(MISSING_WORDS if codes is None else map(str, codes)))

    def list_missing_numbers(self, mark: str) -> list[float]:
        """List the numeric missing codes, such as -999, which match in any number format.

        Parameters
        ----------
        mark : {".", ","}
            The decimal mark.

        Returns
        -------
        list of float
        """
        numbers = (parse_number(cell, mark if "," in cell else ".") for cell in self.list_missing_cells(True))
        return [number for number in numbers if number is not None]
