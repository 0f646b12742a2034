"""Messages on standard error, and exit codes. The arguments that a library message names are rendered as flags."""

import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import NoReturn

from latentia.cli.options import HorizonOptions, InputOptions, ModelOptions, SearchOptions
from latentia.core.errors import FitWarning, LatentiaError
from latentia.core.messages import Field, Message, MessagePart, Option, Text

EXIT_BAD_INPUT = 2
EXIT_NOT_CONVERGED = 3
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141

# The Python arguments that have a flag of the same name.
FLAG_NAMES = frozenset(
    ["labels", "gate", "horizon", "start", "stride", "refit_every", "draws", "chains", "warmup"]
    + [field.name for group in (InputOptions, ModelOptions, SearchOptions, HorizonOptions) for field in fields(group)]
)
# An invalid value of one of these comes from a saved model, since the command line validates the flags itself.
_SAVED_PARAMETERS = frozenset(["model", "states", "order", "emission"])


def render_message(text: Text) -> str:
    """Render a message for the command line.

    Parameters
    ----------
    text : str or Template
        Message, possibly with options and fields.

    Returns
    -------
    str
        The text, with each option or parameter that has a flag replaced by it. Others keep their Python spelling.
    """
    return str(Message(text).map_parts(_render_part))


def print_message(text: Text) -> None:
    """Write a message to standard error.

    Parameters
    ----------
    text : str or Template
        Message, possibly with options and fields.
    """
    print(render_message(text), file=sys.stderr, flush=True)


def exit_with_message(text: Text, exit_code: int = EXIT_BAD_INPUT) -> NoReturn:
    """Write a message to standard error, and exit.

    Parameters
    ----------
    text : str or Template
        Reason for exiting.
    exit_code : int, optional
        Status of the process.
    """
    print_message(text)
    sys.exit(exit_code)


def to_kebab_case(class_name: str) -> str:
    """Convert a class name to its command-line spelling.

    Parameters
    ----------
    class_name : str
        Name such as "VonMises".

    Returns
    -------
    str
        Name such as "von-mises".
    """
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", class_name).lower()


@contextmanager
def handle_errors() -> Iterator[None]:
    """Convert an input error or an interruption to one message and an exit code, and a warning to one line.

    Yields
    ------
    None
        The block runs the command.
    """
    try:
        with warnings.catch_warnings(action="default"):
            warnings.showwarning = _print_warning
            yield
            sys.stdout.flush()
    except BrokenPipeError:
        with suppress(OSError):  # Otherwise Python reports the error again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_BROKEN_PIPE)
    except KeyboardInterrupt:
        exit_with_message("Interrupted.", EXIT_INTERRUPTED)
    except RuntimeError as error:
        if "interrupted" not in str(error).lower():  # DuckDB reports Ctrl-C as a plain RuntimeError.
            raise
        exit_with_message("Interrupted.", EXIT_INTERRUPTED)
    except MemoryError as error:
        exit_with_message(f"Error: Out of memory. {error}".strip())
    except OSError as error:
        exit_with_message(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
    except LatentiaError as error:
        row_note = "" if error.row is None else " (Rows count from 0, below the header.)"
        exit_with_message(t"Error: {error.message}{row_note}")
    except ImportError as error:
        exit_with_message(f"Error: {error}")


def _print_warning(message: Warning | str, category: type[Warning], *_arguments: object, **_keywords: object) -> None:
    if issubclass(category, UserWarning):
        print_message(t"Warning: {message.message if isinstance(message, FitWarning) else message}")


def _render_part(part: MessagePart) -> MessagePart:
    match part:
        case Option(name, value) if name in FLAG_NAMES:
            return _format_flag(name, value)
        case Field("parameter", str(name)) if name in FLAG_NAMES - _SAVED_PARAMETERS:
            return _format_flag(name, ...)
    return part


def _format_flag(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if value is ... or value is True:
        return f"--{flag}"
    if value is False:
        return f"--no-{flag}"
    if isinstance(value, list | tuple):
        return f"--{flag}={shlex.quote(','.join(map(str, value)))}"
    return f"--{flag} {shlex.quote(to_kebab_case(str(value)) if name == 'emission' else str(value))}"
