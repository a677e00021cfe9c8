from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from rasterbatch.inputs.times import times
from rasterbatch_workers.core.errors import InputError


def read(*spellings):
    return times(pa.chunked_array([spellings]), "date").to_pylist()


@pytest.mark.parametrize(
    "spelling", ["2024-02-01", "2024/2/1", "20240201", 20240201, "01.02.2024", "1 Feb 2024"]
)
def test_spellings_of_one_date_agree(spelling):
    assert read(spelling, None) == [date(2024, 2, 1), None]


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-02-01 10:00",
        "2024-02-01T12:00:00+02:00",
        "2024-02-01 07:00 UTC-3",
        "Thu Feb 01 2024 12:00:00 GMT+0200",
    ],
)
def test_times_are_in_utc(spelling):
    assert read(spelling) == [datetime(2024, 2, 1, 10, tzinfo=UTC)]


def test_a_short_year_comes_last_where_the_spelling_shows_it():
    assert read("13/06/24") == read("13-Jun-24") == read("13-06-2024") == [date(2024, 6, 13)]
    assert read("06-01-24", "06-25-24") == [date(2024, 6, 1), date(2024, 6, 25)]


def test_other_rows_settle_the_order_of_day_and_month():
    assert read("01/02/2024", "15/02/2024")[0] == date(2024, 2, 1)
    assert read("01/02/2024", "02/15/2024")[0] == date(2024, 1, 2)
    assert read("01.02.2024", "02.15.2024")[0] == date(2024, 1, 2)


@pytest.mark.parametrize(
    "spelling", ["01/02/2024", "24-06-13", "99-06-01 10:00", "2024-02", "45323", "soon"]
)
def test_a_date_is_never_guessed(spelling):
    with pytest.raises(InputError, match=f"date is '{spelling}'.*write dates as 2024-02-01"):
        read(spelling)
