"""The registry agrees with the saveable classes and with the files that earlier releases wrote."""

import inspect
import json
from pathlib import Path

import pytest

import latentia as lt
from latentia.io.saved_types import SAVED_TYPES
from latentia.io.serialization import Serializable
from latentia.loading import get_saved_class

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
BUILTIN_KEYS = {"mapping": {"items"}, "float": {"text"}, "function": {"name"}}


def iterate_objects(data):
    if isinstance(data, dict):
        if "type" in data:
            yield data
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from iterate_objects(item)


@pytest.mark.parametrize("name", SAVED_TYPES)
def test_keys_match_constructor_arguments(name):
    saved_class = get_saved_class(name)
    assert vars(saved_class)["saved_type"] == name
    parameters = inspect.signature(saved_class).parameters.values()
    named_arguments = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
    registered_arguments = set(SAVED_TYPES[name].values())
    assert len(registered_arguments) == len(SAVED_TYPES[name])
    if len(named_arguments) == len(parameters):
        assert registered_arguments == named_arguments
    else:
        assert registered_arguments >= named_arguments


def test_every_public_serializable_class_is_registered():
    classes = {name: getattr(lt, name) for name in lt.__all__ if isinstance(getattr(lt, name), type)}
    unregistered = {
        name
        for name, cls in classes.items()
        if issubclass(cls, Serializable) and vars(cls).get("saved_type") not in SAVED_TYPES
    }
    assert unregistered == {"Emission"}  # The base class of users' emissions.


def test_every_key_in_released_files_is_registered():
    unknown_types, key_count = set(), 0
    for path in SAVED_DIRECTORY.glob("*/*.json"):
        for item in iterate_objects(json.loads(path.read_text())):
            known_keys = BUILTIN_KEYS.get(item["type"], SAVED_TYPES.get(item["type"]))
            if known_keys is None:
                unknown_types.add((path.name.partition(".")[0], item["type"]))
            else:
                assert item.keys() - {"type"} <= set(known_keys), path
                key_count += len(item) - 1
    assert key_count > 1000
    assert unknown_types == {("custom_emission", "Laplace")}
