from datetime import UTC, date, datetime, timedelta

import pytest

from sampan.data import Dataset, read_table
from sampan.data.tables.cells import as_moment, is_date
from sampan.data.tables.columns import find_column, numbers, read_times, typed

DAYS = [datetime(2019, 12, 20, 15, 4, tzinfo=UTC) + timedelta(days=9 * n) for n in range(45)]


def read(cells, day_first=None):
    return read_times(Dataset({"when": cells}), "when", day_first).tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y %I:%M %p", "%d/%m/%Y %H:%M"),
        *("%d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%a, %d %B %Y %H:%M:%S", "%Y-%b-%d"),
        *("%B %Y", "%b-%y", "%m/%Y", "%Y年%m月%d日", "%Y-%m-%dT%H:%M:%S%z"),
        *("%YM%m", "%Y-%m-%d %H:%M:%S UTC", "%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y"),
    ],
)
def test_a_column_is_read_as_python_reads_it_given_the_format(spelling):
    cells = [f"{day:{spelling}}" for day in reversed(DAYS)]
    expected = [datetime.strptime(x, spelling).replace(tzinfo=UTC).timestamp() for x in cells]
    assert read(cells) == expected
    assert all(map(is_date, cells))


@pytest.mark.parametrize(
    ("cell", "same"),
    [
        ("2020Q2", "2020-04"),
        ("Q4 2020", "2020-10"),
        ("2021-W01", "2021-01-04"),
        ("March 3rd, 1999", "1999-03-03"),
        ("12:30 am", "00:30"),
        ("12 PM", "12:00"),
        ("Mon Jan  6 15:04:05 2020", "2020-01-06 15:04:05"),
    ],
)
def test_other_spellings(cell, same):
    assert as_moment(cell) == as_moment(same)


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y"])
def test_months_are_told_from_days_by_their_even_spacing(spelling):
    months = [date(2020 + n // 12, n % 12 + 1, 1) for n in range(30)]
    assert read([f"{x:{spelling}}" for x in months]) == read(list(map(str, months)))


def test_an_order_that_is_in_doubt_is_asked_for():
    cells = ["01/02/2020", "03/01/2020", "02/07/2020"]
    with pytest.raises(ValueError, match=r"'01/02/2020'.*--set day_first="):
        read(cells)
    assert read(cells, day_first=True) == read(["2020-02-01", "2020-01-03", "2020-07-02"])
    with pytest.raises(ValueError, match="some have the day first and some the month"):
        read(["13/01/2020", "01/13/2020"])


@pytest.mark.parametrize("cell", ["Total", "Marketing 2020", "31/02/2020", "2020-01-01 noon", ""])
def test_what_is_no_time_is_refused(cell):
    with pytest.raises(ValueError, match="neither a number nor a time"):
        read([cell])


def test_a_column_is_found_in_any_spelling_or_by_number(write):
    table = read_table(write("User ID,note,note,Note\n1,a,b,c\n"))
    assert table.names == ["User ID", "note (2)", "note (3)", "Note"]
    found = [find_column(table, name) for name in ("user_id", "userId", "3", 1, "Note")]
    assert found == ["User ID", "User ID", "note (3)", "User ID", "Note"]
    with pytest.raises(ValueError, match=r"a.csv has 3 columns called 'note'; .* 2 or 3 or 4"):
        find_column(table, "note")
    for absent in ("item", "0", "5"):
        with pytest.raises(ValueError, match=f"a.csv has no column '{absent}'; .* 'User ID', "):
            find_column(table, absent)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " -2.5 ", "+.5", "1e3", "\u22124", "1.234"], [1, -2.5, 0.5, 1000, -4, 1.234]),
        (["1,5", "-2", "1,234", "1,5E-1"], [1.5, -2, 1.234, 0.15]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1\u00a0234,5", "12'000"], [1234.5, 12000]),
    ],
)
def test_numbers_in_either_notation(write, cells, values):
    table = read_table(write("n;x\n" + "".join(f"1;{cell}\n" for cell in cells)))
    assert numbers(table, "X").tolist() == values


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1;7\n1;1,234", "'1,234' may be 1234 or 1.234"),
        ("0,5;7\n1;1.234", "'1.234' may be 1.234 or 1234"),
        ("1;1.5\n1;2,5", "'2,5' and the earlier '1.5' have different decimal marks"),
        ("1;1,5\n1;", "the cell is empty"),
        *((f"1;7\n1;{x}", f"'{x}' is not a number") for x in ("nan", "inf", "1e999", "1_0", "5%")),
    ],
)
def test_a_cell_that_is_not_plainly_one_number_is_named(write, rows, message):
    with pytest.raises(ValueError, match=f"a.csv, line 3, column 'x': {message}"):
        numbers(read_table(write(f"n;x\n{rows}\n")), "x")


def test_json_numbers_are_numbers_but_true_is_not(write):
    table = read_table(write('{"a": 1e-7, "b": 1}\n{"a": "2", "b": true}\n'))
    assert numbers(table, "a").tolist() == [1e-7, 2]
    with pytest.raises(ValueError, match="line 2, column 'b'"):
        numbers(table, "b")


def test_a_row_of_totals_is_kept_and_pointed_at(write):
    rows = "month,sales\nMay,1.5\nJune,2\n{},3.5\n"
    assert numbers(read_table(write(rows.format("July"))), "sales")[-1] == 3.5
    with pytest.warns(UserWarning, match=r"a.csv, line 4 \('Total'\) is read as data"):
        assert numbers(read_table(write(rows.format("Total"))), "sales")[-1] == 3.5


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["", " ", None], "empty"),
        (["1.5", "NA", "NA", "NA", 2], "number"),
        (["1.234.567", "2.345.678", "oops"], "number"),
        (["$5", "12%", "(3)"], "number"),
        (["3 March 2020", "4 March 2020 9:30 PM EST", "Total"], "date"),
        (["9:30", "10:30"], "date"),
        (["none", "wet", "none", "wet"], "category"),
        (["u1", "u2", "u3"], "identifier"),
        (["a good film", "so dull", "7"], "text"),
        (["2020-01-01 the disk is full", "2020-01-02 all is well again"], "text"),
    ],
)
def test_a_column_has_the_type_of_most_of_its_cells(cells, expected):
    assert typed(Dataset({"x": cells}), "x").type == expected
