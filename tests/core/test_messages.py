import pickle

import numpy as np

import latentia as lt
from latentia.core.messages import Message, Option


def create_error():
    fix = t"Pass {Option('decimal', ',')} or {Option('skip', 2)}."
    return lt.DataError(t"Column {'skip=1':column} has {2.5:.2f} ({'a'!r}) at row {np.int64(7):row}. {fix}")


def test_error_renders_text_and_exposes_fields():
    error = create_error()
    assert str(error) == """Column "skip=1" has 2.50 ('a') at row 7. Pass decimal="," or skip=2."""
    assert (error.column, error.row, error.parameter, error.option) == ("skip=1", 7, None, Option("decimal", ","))


def test_fields_survive_pickling():
    error = pickle.loads(pickle.dumps(create_error()))
    assert error.message.parts == create_error().message.parts


def test_only_options_are_rewritten_in_a_nested_message():
    message = Message(t"Cannot read: {create_error().message}")
    rewritten = message.map_parts(lambda part: f"--{part.name}" if isinstance(part, Option) else part)
    assert rewritten == """Cannot read: Column "skip=1" has 2.50 ('a') at row 7. Pass --decimal or --skip."""
