from xml.etree import ElementTree

import numpy as np
import pytest

import rasterbatch
from rasterbatch.results.series import Observations, summarise
from tests.results.folders import day, folder_of


def texts(folder, **options):
    """The texts of a folder's plot."""
    rasterbatch.plot(folder, path := folder.with_suffix(".svg"), **options)
    return {each.text for each in ElementTree.parse(path).findall(".//{*}text")}


def test_a_series_shows_its_spread_and_its_thin_observations(season):
    thin = "thin: under 80% of the field valid"

    assert texts(season) >= {"north", "south", "± 1 standard deviation of the pixels", thin}
    assert not texts(season, ids="north") & {"south", thin}
    assert texts(season, min_valid=0.8) & {thin, "no value"} == {"no value"}


@pytest.mark.parametrize(("ending", "magic"), [(".PNG", b"\x89PNG"), (".pdf", b"%PDF")])
def test_the_ending_gives_the_format_and_any_id_can_be_drawn(tmp_path, ending, magic):
    folder = folder_of(tmp_path, [{"id": [r"$\x$ 北"], "date": [day(0)], "mean": [np.inf]}])

    rasterbatch.plot(folder, path := tmp_path / f"a{ending}")

    assert path.read_bytes().startswith(magic)


def test_undated_fields_are_listed_under_their_own_text(tmp_path):
    ids = ["$a_b$", "<b>&, 北"]

    assert texts(folder_of(tmp_path / "out", [{"id": ids, "mean": [1.0, 2.0]}])) >= set(ids)


@pytest.mark.parametrize("dates", [{}, {"date": [day(0)] * 4000}])
def test_thousands_of_fields_are_summarised_by_band(tmp_path, dates):
    rows = {"id": [*range(2000)] * 2, "band": ["a"] * 2000 + ["b"] * 2000, "mean": [1.0] * 4000}

    assert texts(folder_of(tmp_path / "out", [rows | dates])) >= {
        "2,000 fields",
        "a mean",
        "b mean",
    }


def test_a_summary_counts_a_field_once_a_day_and_prefers_clear_observations():
    observations = Observations(
        field=np.array([0, 0, 1, 2, 0, 1]),
        date=np.array([day(0)] * 4 + [day(1)] * 2, "datetime64[s]"),
        value=np.array([9.0, 1, 3, 50, 7, np.nan]),
        spread=np.zeros(6),
        valid_fraction=np.array([0.9, 1, 1, 0.1, 0.2, 0]),
    )

    summary = summarise(observations, fields=4)

    assert list(summary.mean) == [2, 7]
    assert list(summary.thin) == [False, True]
    assert list(summary.seen_share) == [0.5, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": "north,east"}, "'east', which has no rows"),
        ({"stats": "histogram"}, "only numbers"),
    ],
)
def test_what_cannot_be_drawn_is_refused(season, options, message):
    with pytest.raises(rasterbatch.InputError, match=message):
        texts(season, **options)
