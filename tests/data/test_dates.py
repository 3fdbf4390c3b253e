from datetime import UTC, date, datetime, timedelta

import pytest

from sampan.data import Dataset
from sampan.data.dates import as_moment, is_date, read_times

DAYS = [datetime(2019, 12, 20, 15, 4, tzinfo=UTC) + timedelta(days=9 * n) for n in range(45)]


def read(cells, day_first=None):
    return read_times(Dataset({"when": cells}), "when", day_first).tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y %I:%M %p", "%d/%m/%Y %H:%M"),
        *("%d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%a, %d %B %Y %H:%M:%S", "%Y-%b-%d"),
        *("%B %Y", "%b-%y", "%m/%Y", "%Y年%m月%d日", "%Y-%m-%dT%H:%M:%S%z"),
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
