"""Text formats of numbers and missing values."""

import re

# In a text column, "-" or "none" may be a category, so they mean missing only in a numeric column.
MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N")
MISSING_NUMBERS = (
    *(word.lower() for word in MISSING_WORDS),
    *("none", "nil", "missing", "n.a.", "n.a", "#na", "#nv", "#null!", "-", "--", "---", "–", "—", ".", "..", "?"),
)

# Keyed by decimal mark. The patterns must be valid in both Python and DuckDB.
_COMMON_GROUP_SEPARATORS = " '’\u00a0\u202f"
GROUP_SEPARATORS = {".": "," + _COMMON_GROUP_SEPARATORS, ",": "." + _COMMON_GROUP_SEPARATORS}
NUMBER_PATTERNS = {
    mark: rf"[-+−]?(?:(?:[1-9]\d?\d?(?:[{separators}]\d\d\d)+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+−]?\d+)?"
    for mark, separators in GROUP_SEPARATORS.items()
}
ESCAPED_FORMULA = r"^'([-+=@])"  # Written output has an apostrophe before text that looks like a formula.
JSON_OBJECT = r"""\s*\{\s*(?:["'}]|$)"""  # The start of an object, but not of a cell such as {x}.
_ANY_NUMBER = re.compile("|".join([*NUMBER_PATTERNS.values(), "(?i:[-+]?inf(?:inity)?|true|false)"]))


def is_number(cell: str) -> bool:
    """Test whether a cell is a boolean, or a number in any supported format.

    Parameters
    ----------
    cell : str
        Stripped text.

    Returns
    -------
    bool
    """
    return _ANY_NUMBER.fullmatch(cell) is not None


def parse_number(cell: str, mark: str) -> float | None:
    """Parse a number, which may have thousands separators.

    Parameters
    ----------
    cell : str
        Stripped text.
    mark : {".", ","}
        The decimal mark.

    Returns
    -------
    int, float or None
        None if `cell` is not a number with that mark.
    """
    if not re.fullmatch(NUMBER_PATTERNS[mark], cell):
        return None
    digits = cell.translate(str.maketrans("−" + mark, "-.", GROUP_SEPARATORS[mark]))
    return int(digits) if len(digits) < 20 and digits.lstrip("-+").isdecimal() else float(digits)


def infer_decimal_marks(cells: list[str]) -> set[str]:
    """Find the decimal marks that some cell requires: 1,5 and 0.125 each require one, and 1,234 does not.

    Parameters
    ----------
    cells : list of str
        Stripped text.

    Returns
    -------
    set of str
        A subset of "." and ",".
    """
    candidates = (
        {mark for mark, pattern in NUMBER_PATTERNS.items() if re.fullmatch(pattern, cell)} for cell in set(cells)
    )
    return {marks.pop() for marks in candidates if len(marks) == 1}
