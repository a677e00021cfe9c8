import fnmatch
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rasterbatch.catalog.listing.splits import splits
from rasterbatch.catalog.model import Catalog
from rasterbatch.catalog.patterns.pattern import Pattern
from rasterbatch.catalog.selection import Selection
from rasterbatch.catalog.sidecars import attach_sidecars
from rasterbatch_workers.core.errors import InputError

ROOT = "s3://b/a*[1]é/"
JUNE = {"start": datetime(2024, 6, 1, 12, tzinfo=UTC), "stop": datetime(2024, 7, 1, tzinfo=UTC)}
QUICK = settings(max_examples=100, derandomize=True, database=None, deadline=None)


def table(names, root=ROOT):
    return pa.table({"uri": pa.array([root + name for name in names], pa.string())})


def rows(names, *, root=ROOT, rasters_only=True, **options):
    pattern = Pattern.of(Selection(**{"source": ROOT.rstrip("/")} | options))
    found = pattern.select(Catalog(table(names, root), {}), rasters_only=rasters_only)
    extra_columns = {name: column.to_pylist() for name, column in found.extra_columns.items()}
    return [
        row | {name: values[index] for name, values in extra_columns.items()}
        for index, row in enumerate(found.objects.to_pylist())
    ]


def kept(names, *, root=ROOT, **options):
    return [row["uri"].removeprefix(root) for row in rows(names, root=root, **options)]


def test_the_default_finds_raster_extensions_in_any_case_at_any_depth():
    rasters = ["a.tif", "x/y/b.TIFF", "c.Jp2"]
    assert kept([*rasters, "d.json", "a.tif.aux.xml"]) == rasters


def test_a_manifest_without_a_pattern_loses_only_the_excluded_folder():
    names = ["a.img", "out/b.tif", "output/c.tif"]
    assert kept(names, rasters_only=False, exclude=ROOT + "out") == ["a.img", "output/c.tif"]


@pytest.mark.parametrize(
    ("glob", "matches", "others"),
    [
        ("*.tif", ["a.tif", "a\nb.tif"], ["x/a.tif", "a.TIF", "atif"]),
        ("**/a?.tif", ["a1.tif", "x/y/aé.tif"], ["xa1.tif", "a/.tif"]),
        ("x/**", ["x/a", "x/y/b"], ["xa"]),
        ("x**/a", ["x/a", "xy/z/a"], ["xa"]),
        ("a[+-9][!b]c", ["a+ac", "a5ac"], ["a/ac", "a5bc", "a5/c"]),
        ("{x/{1,2},y}/*.{tif,jp2}", ["x/1/a.tif", "y/a.jp2"], ["x/3/a.tif", "x/a.tif"]),
        ("a[[]1] +#%[?],[{]", ["a[1] +#%?,{"], ["a1 +#%?,{"]),
        (ROOT + "*.tif", ["a.tif"], ["x/a.tif"]),
    ],
)
def test_globs_match_whole_names_relative_to_the_source(glob, matches, others):
    assert kept(matches + others, glob=glob) == matches


@QUICK
@given(
    st.lists(st.sampled_from(["a", "b", ".", "*", "?", "[ab]", "[!a]"]), min_size=1, max_size=5),
    st.lists(st.text("ab.", min_size=1, max_size=5), unique=True),
)
def test_globs_agree_with_fnmatch_within_a_folder(tokens, names):
    glob = "".join(tokens)
    assert kept(names, glob=glob) == [name for name in names if fnmatch.fnmatchcase(name, glob)]


def test_many_wildcards_do_not_take_exponential_time():
    name = "a" * 60
    assert kept([name], glob="*a" * 30 + "b") == []
    assert kept([name], template="*a" * 20 + "{id}*", field_ids=("b", "bb")) == []


def test_without_a_source_patterns_match_the_end_at_a_slash():
    assert kept(["x/a.tif", "xx/a.tif"], source=None, glob="x/*.tif") == ["x/a.tif"]


def test_the_query_of_a_signed_url_is_no_part_of_its_name():
    names = ["a.tif?sig=1/2", "b.png?x.tif"]
    assert kept(names, root="https://host/", source=None, glob="*.tif") == names[:1]


def test_a_source_that_is_one_object_selects_itself():
    assert kept(["a.img", "a.img2", "b.tif"], source=ROOT + "a.img") == ["a.img"]


def test_a_template_fills_field_asset_and_scene_and_carries_the_rest():
    names = ["x/f1/2024_06_01_sr_harmonized.tif", "x/f2/2024_06_01_sr.tif"]

    assert rows(names, template="{farm}/{id}/{date}_{asset}.tif", field_ids=("f1",)) == [
        {
            "uri": ROOT + names[0],
            "field": "f1",
            "asset": "sr_harmonized",
            "scene": ROOT + "x/f1/2024_06_01_*.tif",
            "farm": "x",
            "time": datetime(2024, 6, 1, tzinfo=UTC),
            "date": date(2024, 6, 1),
        }
    ]


def test_the_id_is_carried_where_there_are_no_fields():
    assert rows(["7.tif"], template="{id}.tif")[0]["id"] == "7"


def test_a_glob_and_a_template_must_both_match():
    assert kept(["a/1.tif", "b/1.tif", "a/1.jp2"], glob="a/*", template="*/{n}.tif") == ["a/1.tif"]


@pytest.mark.parametrize(
    ("text", "value"),
    [(text, date(2024, 6, 1)) for text in ("2024-06-01", "20240601", "2024_06_01", "2024.06.01")]
    + [
        (text, datetime(2024, 6, 1, 10, 10, 31, tzinfo=UTC))
        for text in ("20240601T101031", "20240601_101031", "2024-06-01T10:10:31Z")
    ],
)
def test_year_first_dates_are_read(text, value):
    (row,) = rows([f"{text}_sr.tif"], template="{date}_{asset}.tif")
    assert (row["date"], row["asset"]) == (value, "sr")


def test_the_date_is_the_first_in_a_name():
    (row,) = rows(["LC08_L2SP_20240601_20240615_T1.tif"], template="*_{date}_*.tif")
    assert row["date"] == date(2024, 6, 1)


@pytest.mark.parametrize("text", ["2024-02-30", "20241301", "01-06-2024", "20240601T256161", "new"])
def test_a_bad_date_is_an_error_that_names_the_key(text):
    with pytest.raises(InputError, match=f"f/{text}_sr.tif fits the template"):
        rows(["f/20240601_sr.tif", f"f/{text}_sr.tif"], template="{id}/{date}_sr.tif")


def test_other_products_and_other_fields_are_not_bad_dates():
    names = ["f/20240601.tif", "f/20240601_udm2.tif", "g/new.tif"]
    assert kept(names, template="{id}/{date}.tif", field_ids=("f",)) == names[:1]


@pytest.mark.parametrize(
    ("template", "inside", "outside"),
    [
        ("{date}.tif", ["20240601.tif", "20240630.tif"], ["20240531.tif", "20240701.tif"]),
        ("{date}.tif", ["20240601T120000.tif"], ["20240601T115959.tif"]),
        ("{year}/{month}/{day}.tif", ["2024/6/1.tif"], ["2024/07/01.tif", "2023/6/5.tif"]),
        ("{year}/{month}.tif", ["2024/06.tif"], ["2024/05.tif"]),
        ("{year}.tif", ["2024.tif"], ["2023.tif", "2025.tif"]),
    ],
)
def test_a_name_is_kept_if_its_period_overlaps_the_time_range(template, inside, outside):
    assert kept(inside + outside, template=template, **JUNE) == inside


def test_ids_may_contain_the_separator_and_the_longest_wins():
    names = ["a_b_sr_clip.tif", "a_sr_clip.tif", "c_sr.tif"]
    found = rows(names, template="{id}_{asset}.tif", field_ids=("a", "a_b", "a_long_one"))
    assert [(row["field"], row["asset"]) for row in found] == [("a_b", "sr_clip"), ("a", "sr_clip")]


def test_a_repeated_name_repeats_its_value():
    found = rows(["a_b/a_b_c_d.tif", "a/b_c.tif"], template="{tile}/{tile}_{asset}.tif")
    assert [(row["tile"], row["asset"]) for row in found] == [("a_b", "c_d")]


def test_wanted_assets_guide_the_split_and_hide_no_scene():
    names = ["x_T1_SR_B4.tif", "x_T1_SR_QA_AEROSOL.tif", "y_mask.tif"]
    found = rows(names, template="*_{asset}.tif", assets=("SR_B4",))
    assert [(row["scene"].removeprefix(ROOT), row["asset"]) for row in found] == [
        ("x_T1_*.tif", "SR_B4"),
        ("x_T1_*.tif", "SR_QA_AEROSOL"),
        ("y_*.tif", "mask"),
    ]


@QUICK
@given(
    st.sampled_from(["{id}_{x}", "*_{id}_*", "{x}_{id}*", "{x}/{x}_{id}", "**/{id}*{id}"]),
    st.lists(st.text("ab_/", min_size=1, max_size=8), unique=True, min_size=20),
    st.sets(st.text("ab_", min_size=1, max_size=3), max_size=6),
)
def test_reading_many_names_at_once_agrees_with_a_search_of_each(template, names, ids):
    options = {"template": template, "field_ids": tuple(sorted(ids))}
    (shape,) = Pattern.of(Selection(source=ROOT, **options)).template.shapes
    at = [part.name for part in shape].index("id")
    firsts = {name: next(splits(shape, name, ids), None) for name in names}

    assert [(row["uri"], row["field"]) for row in rows(names, **options)] == [
        (ROOT + name, pieces[at]) for name, pieces in firsts.items() if pieces
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"glob": "{a,b"}, "never closed"),
        ({"glob": "a}"}, "has no {"),
        ({"glob": "{1..3}"}, "alternatives, as in"),
        ({"glob": "{a,b}" * 20}, "more than 2000"),
        ({"glob": "[z-a]"}, "backwards"),
        ({"glob": "{id}.tif"}, "use a template"),
        ({"glob": "x/"}, "names no file"),
        ({"glob": "s3://other/*.tif"}, "must be relative"),
        ({"template": "{band}.tif"}, "already have a column 'band'"),
        ({"template": "{{a},b}.tif"}, "same captures"),
        ({"start": JUNE["stop"], "stop": JUNE["start"]}, "is empty"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        rows([], **options)


def test_each_raster_gets_its_own_sidecars():
    expected = {
        "a.tif": ["a.tif.AUX.xml", "a.TFW", "a.wld"],
        "a.jp2": ["a.j2w", "a.jp2.msk", "a.wld"],
        "a.b.TIF": ["a.b.TIF.ovr"],
        "b": [],
    }
    files = table(sorted({"c.tfw", *expected, *(n for names in expected.values() for n in names)}))

    found = attach_sidecars(table(expected), files)["sidecars"].to_pylist()

    assert [{item["uri"].removeprefix(ROOT) for item in items} for items in found] == [
        set(names) for names in expected.values()
    ]
