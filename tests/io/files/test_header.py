"""The header is the block of rows whose types differ from their columns', and its first full row has the names."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import latentia as lt
from latentia.data.roles import DataRequirements

VALUES = [1.5, 0.25, 3.75, 2.5, 0.5, 4.25]
DATED, LABELED, SPACED = "2024-02-0{index},{value}", "s{index},{value},7.5", "2024 {index} {value}"


def write_table(directory, header, row_template):
    rows = (row_template.format(index=index, value=value) for index, value in enumerate(VALUES, start=1))
    (path := directory / "table.txt").write_text(header + "\n".join(rows) + "\n", encoding="utf-8", newline="")
    return path


@pytest.mark.parametrize(
    ("header", "row_template", "names"),
    [
        ('"sample\nnumber",flow\n', "{index},{value}", ("sample\nnumber", "flow")),
        (
            '\ufeff"sample\r\nnumber","mean\r\ndaily\r\nflow"\r\n',
            "{index},{value}\r",
            ("sample\nnumber", "mean\ndaily\nflow"),
        ),
        ('"Gauge\nreport"\n\nday,flow\n', DATED, ("day", "flow")),
        ('Rain in the 5" gauge\nday,flow\n', DATED, ("day", "flow")),
        ('# "An unclosed, quote\nday,flow\n', DATED, ("day", "flow")),
        ("day,flow\n-,-\n", DATED, ("day", "flow")),
        ("n,flow\n--,--\n", "{index},{value}", ("n", "flow")),
        ("flow\n-\n", "{value}", ("flow",)),
        ("flow\nm3/s\n", "{value}", ("flow",)),
        ("River report\nflow\n", "{value}", ("flow",)),
        ("Tag,Abfluss\nISO,cumecs\n", DATED, ("Tag", "Abfluss")),
        ("site,flow,depth\nname,cumecs,feet\ntext,mean,max\n", LABELED, ("site", "flow", "depth")),
        ("Station,Upper bridge\nday,flow\n", DATED, ("day", "flow")),
        ("Station,Upper bridge\nOwner,County\n\nn,flow\n", "{index},{value}", ("n", "flow")),
        ("Latitude,45.5\nStation,Bridge\n\nday,flow\n", DATED, ("day", "flow")),
        ("Latitude,45.5\nLongitude,7.25\n\nsite,flow\n", "s{index},{value}", ("site", "flow")),
        ("Price,Close\nTicker,XYZ\nDate,\n", DATED, ("Date", "Close")),
        ("Price,Close,Close\nTicker,ABC,XYZ\nDate,,\n", DATED + ",{index}", ("Date", "Close ABC", "Close XYZ")),
        ("Price,Close\nTicker,7203\nDate,\n", DATED, ("Date", "Close")),
        (
            '"TOA5","a","CR6","17","os","p","2","T"\n"TS","a","b","c","d","e","f","g"\n"TS","V",,,,,,\n,"Avg",,,,,,\n',
            DATED + ",1,2,3,4,5,6",
            ("TS", *"abcdefg"),
        ),
        ('"Plot Title: 2051"\n"#","Temp, °F"\n', "{index},{value}", ("#", "Temp, °F")),
        ("site,2020,2021\n", LABELED, ("site", "2020", "2021")),
        ("site,2020\n", "s{index},{value}", ("site", "2020")),
        ("Yields\nsite,1990,2000\n", "s{index},{value},12", ("site", "1990", "2000")),
        ("day,2020,2021\n", DATED + ",7", ("day", "2020", "2021")),
        ("site,2020-01-01,2020-01-02\n", LABELED, ("site", "2020-01-01", "2020-01-02")),
        ("# Gauge twelve\n# provisional values\n#\n", SPACED, (0, 1, 2)),
        ("# Gauge twelve\n# provisional daily values\n", SPACED, (0, 1, 2)),
        ("# Gauge twelve\n#\n# year day flow\n", SPACED, ("year", "day", "flow")),
        ("#YY DD WVHT\n#yr dy m\n", SPACED, ("YY", "DD", "WVHT")),
        ("# day,flow\n", DATED, ("day", "flow")),
        ("# Gauge twelve, provisional\nday,flow\n", DATED, ("day", "flow")),
        ("# note 1, 2\n" * 400 + "day\tflow\n20d\t14n\n", DATED.replace(",", "\t"), ("day", "flow")),
        ("# flow,depth\n# of birds\nday,flow\n", DATED, ("day", "flow")),
        ("#day,flow\n[d],m3/s\n", DATED, ("day", "flow")),
        ("Daily river report\nyear n flow\n", SPACED, ("year", "n", "flow")),
        ("River report, north\nn,flow\n", "{index},{value}", ("n", "flow")),
        ("Station:,Bridge\nn,flow\n", "{index},{value}", ("n", "flow")),
        (",Gauge,Gauge\nsite,flow,depth\n", LABELED, ("site", "flow", "depth")),
        ("t,flow,ratio\ns,m3/s,1\n", "{index},{value},0.5", ("t", "flow", "ratio")),
        ("a b flow\nyears days cumecs\n", SPACED, ("a", "b", "flow")),
        ("a b flow\n---- ---- ----\n", SPACED, ("a", "b", "flow")),
        ("# Gauge number twelve\n# provisional daily values\n", SPACED, (0, 1, 2)),
        ("# Gauge twelve\n# provisional, unchecked\n", DATED, (0, 1)),
        ("", "#A{index},{value}", (0, 1)),
        ("", LABELED, (0, 1, 2)),
        ("", "20{index}0,{value}", (0, 1)),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_header_is_separated_from_data(tmp_path, header, row_template, names):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        data = lt.Data(write_table(tmp_path, header, row_template))
    assert data.table.names == names
    value_index = row_template.replace("\t", ",").replace(" ", ",").strip().split(",").index("{value}")
    assert_array_equal(data.table.get_column(names[value_index]).values, VALUES)


@pytest.mark.parametrize("text", ["id,y\na,<0.1\nb,1\nc,2\n", "#A1,3\nB2,4\nB3,5\n", "id,y\n-,-\na,u\nb,v\nc,w\n"])
def test_every_data_row_is_kept(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert len(lt.Data(tmp_path / "a.csv")) == 3


def test_dashes_that_also_mark_gaps_are_a_missing_row(tmp_path):
    (tmp_path / "a.csv").write_text("flow\n-\n1\n-\n2\n")
    assert_array_equal(
        lt.Data(tmp_path / "a.csv").resolve_dataset(DataRequirements()).values[:, 0], [np.nan, 1, np.nan, 2]
    )


def test_numeric_names_that_may_be_data_need_the_header_option(tmp_path):
    path = write_table(tmp_path, "site,400,410\n", LABELED)
    with pytest.raises(lt.DataError, match="header=True"):
        lt.Data(path)
    assert lt.Data(path, header=True).table.names == ("site", "400", "410")


@pytest.mark.parametrize("label", ["Subtotal", "Total", "January total"])
@pytest.mark.parametrize("rows_below", [2, 2000])
def test_subtotal_advice_does_not_discard_data(tmp_path, label, rows_below):
    path = tmp_path / "a.csv"
    path.write_text("day,flow\n" + "2024-01-01,1\n" * 3 + f"{label},3\n" + "2024-02-01,1\n" * rows_below)
    with pytest.raises(lt.DataError, match=f'row 3 is labeled "{label}".*Delete such rows.*skip_footer=0'):
        lt.Data(path)
    assert len(lt.Data(path, skip_footer=0)) == 4 + rows_below


def test_recurring_total_is_a_category(tmp_path):
    (tmp_path / "a.csv").write_text("region,sales\n" + "Total,3\nNorth,1\nSouth,2\n" * 4)
    assert len(lt.Data(tmp_path / "a.csv")) == 12
