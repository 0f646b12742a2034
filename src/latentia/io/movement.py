"""`lt.compute_movement`: step lengths, turning angles and planar positions from a track's coordinates."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from latentia.core.arrays import Array, DataSource, Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.memory_tables import append_columns
from latentia.data.roles import DataRequirements, Name, format_names
from latentia.io.data import Data
from latentia.io.large.tables import LargeTable

_LONGITUDE, _LATITUDE = (
    re.compile(rf"(.*[-_ .])?({names})([-_ .].*)?", re.IGNORECASE)
    for names in ("lon|long|lng|longitude", "lat|latitude")
)
_COORDINATE_NAMES = (
    (_LONGITUDE, _LATITUDE),
    (re.compile("east(ing)?", re.IGNORECASE), re.compile("north(ing)?", re.IGNORECASE)),
    (re.compile("x", re.IGNORECASE), re.compile("y", re.IGNORECASE)),
)
_EQUATORIAL_RADIUS, _SQUARED_ECCENTRICITY = 6_378_137.0, 6.69437999014e-3  # WGS 84, in meters.
_MEAN_RADIUS = 6_371_008.8


def compute_movement(data: DataSource, *, geographic: bool | None = None) -> Any:
    """Append each row's step length and turning angle to a table of positions.

    Parameters
    ----------
    data : array_like, dataframe, path or Data
        Its `columns` are the two coordinates. They default to those named like longitude and latitude, easting and
        northing, or x and y. No step crosses from one sequence to the next, or over a row that `step=` finds absent.
    geographic : bool, optional
        Whether the coordinates are longitude and latitude in degrees. By default their names decide.

    Returns
    -------
    dataframe
        The input's columns, then `step`, the distance to the next row; `angle`, the counterclockwise turn at this row
        in radians; and with times `speed`. Geographic coordinates add `east` and `north`, and give meters.

    Examples
    --------
    >>> lt.compute_movement({"x": [0, 3, 3], "y": [0, 0, 4]}).round(2)
       x  y  step  angle
    0  0  0   3.0    NaN
    1  3  0   4.0   1.57
    2  3  4   NaN    NaN
    """
    data = data if isinstance(data, Data) else Data(data)
    columns = compute_movement_columns(data, geographic)[0]
    table = data.table.load_table() if isinstance(data.table, LargeTable) else data.table
    return append_columns(table, columns, data.by if isinstance(data.by, tuple) else ())


def compute_movement_columns(data: Data, geographic: bool | None) -> tuple[dict[str, Array], SequenceDataset]:
    """Run `lt.compute_movement` without creating a dataframe.

    Parameters
    ----------
    data, geographic
        Its arguments.

    Returns
    -------
    columns : dict of str to ndarray
        The new columns, in the input's row order.
    dataset : SequenceDataset
        The coordinates as they were read.
    """
    names = data.columns or next(iter(list_coordinate_pairs(data.table.names)), data.table.names)
    if len(names) != 2:
        raise DataError(t"A track needs two coordinates; got {format_names(names)}. Pass {Option('columns')}.")
    if _LATITUDE.fullmatch(str(names[0])):
        names = names[::-1]
    requirements = DataRequirements(columns=names, fills_skipped_steps=True, reads_dt=True)
    source = data.resolve_dataset(requirements)
    source.require_numbers()
    dataset = source.load_rows()
    positions, is_start = dataset.to_floats(), dataset.get_start_mask()
    columns: dict[str, Array] = {}
    if are_geographic(names) if geographic is None else geographic:
        for index, limit in enumerate((360, 90)):
            if (is_invalid := abs(positions[:, index]) > limit).any():
                reason = t"degrees of {('longitude', 'latitude')[index]} must lie within ±{limit}."
                dataset.reject_cell(int(is_invalid.argmax()), index, reason)
        points, axes = _locate_on_ellipsoid(*np.radians(positions.T))
        origin = np.isfinite(points).all(axis=0).argmax()
        planar = _project_chords(points - points[:, [origin]], axes[:, :, [origin]])
        columns = {"east": planar.real, "north": planar.imag}
        chords = np.diff(points)
        departures, arrivals = _project_chords(chords, axes[:, :, :-1]), _project_chords(chords, axes[:, :, 1:])
    else:
        departures = arrivals = np.diff(positions[:, 0] + 1j * positions[:, 1])
    departures = np.append(np.where(is_start[1:], np.nan, departures), np.nan)
    arrivals = np.where(is_start, np.nan, np.append(np.nan, arrivals))
    has_headings = (departures != 0) & (arrivals != 0)
    columns |= {
        "step": abs(departures),
        "angle": np.where(has_headings, np.angle(departures * arrivals.conj()), np.nan),
    }
    if dataset.dt is not None:
        elapsed = np.append(dataset.dt[1:], 0)
        columns["speed"] = columns["step"] / np.where(elapsed > 0, elapsed, np.nan)
    return {name: np.asarray(source.to_input_order(values)) for name, values in columns.items()}, source


def list_coordinate_pairs(names: Sequence[Name]) -> list[tuple[Name, ...]]:
    """List the pairs of columns that are named like coordinates.

    Parameters
    ----------
    names : sequence of str or int
        The candidates.

    Returns
    -------
    list of tuple
        Each pair with the eastward coordinate first. Longitude and latitude come before the other pairs.
    """
    matches = ([[name for name in names if each.fullmatch(str(name))] for each in pair] for pair in _COORDINATE_NAMES)
    return [(first[0], second[0]) for first, second in matches if len(first) == len(second) == 1]


def are_geographic(names: Sequence[Name]) -> bool:
    """Test whether two columns are named like a longitude and a latitude, in that order.

    Parameters
    ----------
    names : sequence of str or int

    Returns
    -------
    bool
    """
    return bool(_LONGITUDE.fullmatch(str(names[0])) and _LATITUDE.fullmatch(str(names[1])))


def _locate_on_ellipsoid(longitudes: Floats, latitudes: Floats) -> tuple[Floats, Floats]:
    """Return Earth-centered points, of shape (3, rows), and their east and north directions, of shape (2, 3, rows)."""
    cos_lon, sin_lon, cos_lat, sin_lat = np.cos(longitudes), np.sin(longitudes), np.cos(latitudes), np.sin(latitudes)
    radii = _EQUATORIAL_RADIUS / np.sqrt(1 - _SQUARED_ECCENTRICITY * sin_lat**2)
    points = radii * np.array([cos_lat * cos_lon, cos_lat * sin_lon, (1 - _SQUARED_ECCENTRICITY) * sin_lat])
    east, north = [-sin_lon, cos_lon, np.zeros_like(radii)], [-sin_lat * cos_lon, -sin_lat * sin_lon, cos_lat]
    return points, np.array([east, north])


def _project_chords(chords: Floats, axes: Floats) -> Array:
    """Return each chord as east + i · north in a tangent plane, with the length of its arc along the surface."""
    east, north = (axes * chords).sum(axis=1)
    arcs = 2 * _MEAN_RADIUS * np.arcsin(np.minimum(np.linalg.norm(chords, axis=0) / (2 * _MEAN_RADIUS), 1))
    return arcs * np.exp(1j * np.arctan2(north, east))
