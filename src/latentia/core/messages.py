"""Structured text for errors, warnings and diagnostics.

A message is written as a template string. The format specifications `parameter`, `column`, `row` and `state` mark
fields, and an interpolated `Option` marks a suggested fix::

    DataError(t"Column {name:column} has no value at row {index:row}. Pass {Option('missing', -999)}.")

Callers read the fields, and the command line renders each `Option` as a flag, without parsing text.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from string.templatelib import Interpolation, Template, convert
from typing import Self, override

FIELD_KINDS = ("parameter", "column", "row", "state")


@dataclass(frozen=True)
class Option:
    """An argument that a message suggests.

    Attributes
    ----------
    name : str
        Name of the keyword argument.
    value : object, optional
        Suggested value. The default, `...`, suggests none.
    code : str, optional
        Python spelling of the suggestion, where that is not ``name=value``.
    """

    name: str
    value: object = ...
    code: str | None = None

    @override
    def __str__(self) -> str:
        if self.code is not None:
            return self.code
        value = "" if self.value is ... else f'"{self.value}"' if isinstance(self.value, str) else self.value
        return f"{self.name}={value}"


@dataclass(frozen=True)
class Field:
    """The parameter, column, row or state that a message refers to.

    Attributes
    ----------
    kind : str
        One of `FIELD_KINDS`.
    value : str or int
        Name or index. The names of columns and states are rendered in quotes.
    """

    kind: str
    value: str | int

    @override
    def __str__(self) -> str:
        is_quoted = isinstance(self.value, str) and self.kind in ("column", "state")
        return f'"{self.value}"' if is_quoted else str(self.value)


type MessagePart = str | Field | Option
type Text = str | Template


class Message(str):
    """A string that retains the fields and options that it was rendered from.

    Parameters
    ----------
    *texts : str or Template
        Text to concatenate. Interpolated messages and templates keep their structure.
    """

    parts: tuple[MessagePart, ...]

    def __new__(cls, *texts: Text | MessagePart) -> Self:
        parts = tuple(part for text in texts for part in _iterate_parts(text))
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def get_field(self, kind: str) -> str | int | None:
        """Return the value of the first field of one kind.

        Parameters
        ----------
        kind : str
            One of `FIELD_KINDS`.

        Returns
        -------
        str or int or None
            None if the message has no such field.
        """
        return next((part.value for part in self.parts if isinstance(part, Field) and part.kind == kind), None)

    def map_parts(self, function: Callable[[MessagePart], Text | MessagePart]) -> Message:
        """Replace each part of the message.

        Parameters
        ----------
        function : callable
            Takes a literal string, `Field` or `Option`, and returns its replacement.

        Returns
        -------
        Message
            The concatenated replacements.
        """
        return Message(*map(function, self.parts))


def _iterate_parts(text: Text | MessagePart | Interpolation[object]) -> Iterator[MessagePart]:
    match text:
        case Message():
            yield from text.parts
        case Template():
            for item in text:
                yield from _iterate_parts(item)
        case Interpolation(value, _, _, kind) if kind in FIELD_KINDS:
            yield Field(kind, int(value) if isinstance(value, Integral) else str(value))
        case Interpolation(Message() | Template() | Option() | Field() as value, _, None, ""):
            yield from _iterate_parts(value)
        case Interpolation(value, _, conversion, specification):
            yield format(convert(value, conversion), specification)
        case _:
            yield text
