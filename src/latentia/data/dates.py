"""Recognition and parsing of dates in common text formats."""

import re
from collections.abc import Sequence
from datetime import datetime

COMPACT = r"(1[89]|2[01])\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"  # 20240131, which is also a number.
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME_OF_DAY = (
    r"(?:(?:T|,? +| at )(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r" ?(?P<meridiem>[ap]m)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?"
)
_DATE_PATTERNS = [
    re.compile(rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{date}{_TIME_OF_DAY}", re.IGNORECASE)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4}|\d\d)",
        r"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/](?P<year>\d{4}|\d\d)",
        rf"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- /]?(?P<month>{_MONTH})\.?,?[- /]?(?P<year>\d{{4}}|\d\d)",
        rf"(?P<month>{_MONTH})\.?[- ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[- ](?P<year>\d{{4}})",
        rf"(?P<month>{_MONTH}|\d\d?)[- /](?P<year>\d{{4}})",
        r"(?P<year>\d{4})[-/M](?P<month>\d\d?)",
        r"(?P<year>\d{4})[- ]?Q(?P<quarter>[1-4])",
    )
]


class DateParseError(Exception):
    """A text is not a date, or is ambiguous.

    Parameters
    ----------
    index : int
        Index of the text.
    formats : tuple of str, optional
        The `strptime` format of each interpretation, if the text is ambiguous.
    """

    def __init__(self, index: int, formats: tuple[str, ...] = ()) -> None:
        self.index, self.formats = index, formats


def is_date(text: str) -> bool:
    """Test whether text has the layout of a date.

    Parameters
    ----------
    text : str
        Stripped text.

    Returns
    -------
    bool
    """
    return bool(_match_fields(text))


def list_numeric_formats(text: str) -> tuple[str, list[str]] | None:
    """List the formats that an all-numeric date may have.

    Parameters
    ----------
    text : str
        One date.

    Returns
    -------
    tuple or None
        A regular expression for dates with the same layout, and their candidate `strptime` formats. None if `text` is
        not such a date.
    """
    if not (match := re.fullmatch(r"(\d{4}|\d\d?)([-/.])\d\d?\2(\d{4}|\d\d?)( \d\d?:\d\d(:\d\d)?( [AP]M)?)?", text)):
        return None
    first, separator, last, time_of_day, seconds, meridiem = match.groups()
    year = "%Y" if len(last) == 4 else "%y"
    if len(first) == 4:
        widths, orders = ("4", "1,2"), [("%Y", "%m", "%d")]
    else:
        widths, orders = ("1,2", str(max(len(last), 2))), [("%d", "%m", year)]
        if separator != ".":  # Dates with periods always have the day first.
            orders.append(("%m", "%d", year))
    time_format = ""
    if time_of_day:
        time_format = f" {'%I' if meridiem else '%H'}:%M{':%S' * bool(seconds)}{' %p' * bool(meridiem)}"
    pattern = rf"\d{{{widths[0]}}}[{separator}]\d\d?[{separator}]\d{{{widths[1]}}}( \d\d?:\d\d.*)?"
    return pattern, [separator.join(order) + time_format for order in orders]


def parse_dates(texts: Sequence[str], date_format: str | None = None) -> list[datetime]:
    """Parse dates that all have day and month in the same order.

    Parameters
    ----------
    texts : sequence of str
        The dates. Without `date_format`, at least one must determine the order.
    date_format : str, optional
        A `strptime` format.

    Returns
    -------
    list of datetime
        One per text.
    """
    if date_format is not None:
        return _parse_all(texts, date_format, True)
    candidates, failures = [], []
    for is_day_first in (True, False):
        try:
            candidates.append(_parse_all(texts, None, is_day_first))
        except DateParseError as failure:
            failures.append(failure)
        if candidates and not any("first" in _match_fields(text) for text in (texts[0], texts[-1])):
            break
    if not candidates:
        raise max(failures, key=lambda failure: failure.index)
    if candidates[0] != candidates[-1]:
        index = next(
            i for i, (first_date, second_date) in enumerate(zip(*candidates, strict=True)) if first_date != second_date
        )
        separator = "/" if "/" in texts[index] else "-"
        year = "%Y" if len(_match_fields(texts[index])["year"]) == 4 else "%y"
        raise DateParseError(index, (separator.join(["%d", "%m", year]), separator.join(["%m", "%d", year])))
    return candidates[0]


def _parse_all(texts: Sequence[str], date_format: str | None, is_day_first: bool) -> list[datetime]:
    datetimes: list[datetime] = []
    try:
        for text in texts:
            datetimes.append(
                _parse_with_format(text, date_format) if date_format else _parse_without_format(text, is_day_first)
            )
    except ValueError, re.error:
        raise DateParseError(len(datetimes)) from None
    return datetimes


def _parse_with_format(text: str, date_format: str) -> datetime:
    """Parse a date. If the format has no time of day, the text may still end with one."""
    if "%H" in date_format or "%I" in date_format or not (time_of_day := re.search(r"[T ]\d\d?:\d\d.*", text)):
        return datetime.strptime(text, date_format)
    return _parse_without_format(
        datetime.strptime(text[: time_of_day.start()], date_format).date().isoformat() + time_of_day[0], True
    )


def _parse_without_format(text: str, is_day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if not (fields := _match_fields(text)):
            raise
    if "first" in fields:
        day_key, month_key = ("first", "second") if is_day_first else ("second", "first")
        fields["day"], fields["month"] = fields[day_key], fields[month_key]
    month = fields.get("month") or str(3 * int(fields["quarter"]) - 2)
    if month.isdigit():
        month_number = int(month)
    else:
        month_number = [name.startswith(month.lower()) for name in _MONTHS].index(True) + 1
    year, hour = int(fields["year"]), int(fields.get("hour", 0))
    if len(fields["year"]) == 2:
        year += 1900 if year >= 69 else 2000
    if "meridiem" in fields:
        hour = hour % 12 + 12 * (fields["meridiem"].lower() == "pm")
    zone = "Z" if fields.get("zone", "").isalpha() else fields.get("zone", "")
    day = int(fields.get("day", 1))
    return datetime.fromisoformat(f"{year:04}-{month_number:02}-{day:02}T{hour:02}:{fields.get('rest', '00')}{zone}")


def _match_fields(text: str) -> dict[str, str]:
    for pattern in _DATE_PATTERNS:
        if match := pattern.fullmatch(text):
            return {name: part for name, part in match.groupdict().items() if part}
    return {}
