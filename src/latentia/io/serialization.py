"""Lossless conversion of models and streams to and from JSON. Decoding runs no code other than constructors."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from latentia.core.atomic_write import PathLike, replace_atomically
from latentia.core.errors import ModelError
from latentia.io.saved_types import SAVED_TYPES

FORMAT_VERSION = 1


@runtime_checkable
class Serializable(Protocol):
    """An object that its class can recreate from keyword arguments."""

    def get_arguments(self) -> Mapping[str, object]:
        """Return the constructor arguments that recreate this object.

        Returns
        -------
        mapping
            Values by argument name.
        """


def save_value(value: Serializable, path: PathLike, *, is_editable: bool = False) -> None:
    """Write an object to a file. If writing fails, an existing file is unchanged.

    Parameters
    ----------
    value : Serializable
        A model, a stream or a posterior.
    path : path-like
        The file.
    is_editable : bool, default False
        Whether to omit the checksum. A model's constructors validate every value, but a filter's state can be wrong
        without being invalid.
    """
    content = encode_value(value, functions={})
    checksum = {} if is_editable else {"checksum": compute_checksum(content)}
    document = {"format": "latentia", "version": FORMAT_VERSION, **checksum, "content": content}
    text = json.dumps(document, allow_nan=False)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def compute_checksum(content: object) -> int:
    """Compute a checksum of JSON data that does not depend on its layout or on the order of its keys.

    Parameters
    ----------
    content : object
        The result of `encode_value`.

    Returns
    -------
    int
    """
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def encode_value(value: object, name: str = "", functions: dict[str, object] | None = None) -> object:
    """Convert a value to JSON data.

    Parameters
    ----------
    value : object
        A `Serializable`, array, mapping, sequence, function or scalar.
    name : str, optional
        The argument that holds `value`. A function is stored as this name.
    functions : dict, optional
        Collects the functions by their stored names, so that different functions get different names.

    Returns
    -------
    object
        Nested dicts, lists and finite scalars.
    """
    if issubclass(type(value), Serializable):  # Unlike isinstance, this is cached, and is false for a class.
        return _encode_object(cast("Serializable", value), functions)
    if isinstance(value, np.ndarray | np.generic):
        is_json_safe = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if is_json_safe else encode_value(value.tolist())
    if isinstance(value, Mapping):
        items = [[key, encode_value(item, str(key), functions)] for key, item in value.items()]
        return {"type": "mapping", "items": items}
    if isinstance(value, list | tuple):
        return [encode_value(item, name, functions) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "text": str(value)}
    if not callable(value):
        return value
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    unique_name = name if functions is None else next(key for key in names if functions.setdefault(key, value) == value)
    return {"type": "function", "name": unique_name}


def decode_value(data: object, functions: Mapping[str, object], get_class: Callable[[str], type]) -> object:
    """Invert `encode_value`.

    Parameters
    ----------
    data : object
        Parsed JSON.
    functions : mapping
        The user's functions by argument name, and classes by class name.
    get_class : callable
        Maps a key of `SAVED_TYPES` to its class.

    Returns
    -------
    object
        The value. Arrays outside of objects remain lists.
    """
    if isinstance(data, list):
        return [decode_value(item, functions, get_class) for item in data]
    if not isinstance(data, dict):
        return data
    fields: dict[str, Any] = {
        key: decode_value(item, functions, get_class) for key, item in data.items() if key != "type"
    }
    match data["type"]:
        case "mapping":
            return dict(fields["items"])
        case "float":
            return float(fields["text"])
        case "function" if fields["name"] in functions:
            return functions[fields["name"]]
        case "function":
            raise ModelError(
                f'it refers to a function, which files do not store. Pass functions={{"{fields["name"]}": ...}}.'
            )
    name = data["type"]
    if name not in functions and name in SAVED_TYPES:
        return get_class(name)(**{SAVED_TYPES[name][key]: value for key, value in fields.items()})
    user_class = functions.get(name)
    if not (isinstance(user_class, type) and issubclass(user_class, Serializable)):
        raise ModelError(f'"{name}" is not part of latentia. If it is yours, pass functions={{"{name}": {name}}}.')
    return user_class(**fields)


def _encode_object(value: Serializable, functions: dict[str, object] | None) -> dict[str, object]:
    arguments = value.get_arguments()
    # `saved_type` is not inherited: a user's subclass is saved under its own class and argument names.
    if (name := vars(type(value)).get("saved_type")) is not None:
        keys = {argument: key for key, argument in SAVED_TYPES[name].items()}
        arguments = {keys[argument]: item for argument, item in arguments.items()}
    fields = {key: encode_value(item, key, functions) for key, item in arguments.items()}
    return {"type": name or type(value).__name__, **fields}
