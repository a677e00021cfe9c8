import json
from collections import Counter

import pytest

import rasterbatch
from tests.support.isolation import ACCESS_KEY, SECRET_KEY
from tests.support.rasters import TILED, geotiff, large, noise

READDIR = "GDAL_DISABLE_READDIR_ON_OPEN"


def messages(diagnosis):
    return "\n".join(finding["message"] for finding in diagnosis["findings"])


def plain_requests(bucket):
    """What the server saw of GDAL but for our own open, which comes first and takes one GET."""
    return Counter(request.kind for request in bucket.log() if request.by_gdal) - Counter(get=1)


def measured(diagnosis):
    return sum((Counter(each["requests"]) for each in diagnosis["opens"].values()), Counter())


def test_measured_opens_are_what_the_server_saw(bucket, invoke, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "test-session-token")
    uri = bucket.put("ndvi/a b#.tif", geotiff(large(), **TILED))

    result = invoke("doctor", uri, "--json")

    diagnosis = json.loads(result.stdout)
    assert result.exit_code == 1
    assert measured(diagnosis) == plain_requests(bucket)
    assert diagnosis["opens"]["current"]["requests"]["list"] == 1
    assert +Counter(diagnosis["opens"]["recommended"]["requests"]) == {"get": 1}
    # GDAL's own endpoint is a closed port here, yet the opens reached the bucket.
    assert "ignores AWS_ENDPOINT_URL" in messages(diagnosis)
    structure = diagnosis["structure"]
    assert (structure["tiled"], structure["block_reader"]) == (True, True)
    assert (structure["compression"], structure["block_shape"]) == ("DEFLATE", [128, 128])
    assert 0 < structure["header_bytes"] < 2000
    assert not any(text in result.output for text in (ACCESS_KEY, SECRET_KEY, "session-token"))


def test_counting_goes_on_after_a_sidecar_is_not_found(bucket, monkeypatch):
    monkeypatch.setenv(READDIR, "YES")

    diagnosis = rasterbatch.check_environment(bucket.put("ndvi/a.tif", geotiff(noise())))

    assert diagnosis["opens_list"]
    assert diagnosis["opens"]["current"]["requests"]["get"] > 2
    assert measured(diagnosis) == plain_requests(bucket)


def test_a_long_listing_is_not_paid_for_in_full(bucket):
    bucket.put_many([f"ndvi/{number}.tif" for number in range(300)], geotiff(noise()))
    bucket.configure(page_size=1)

    diagnosis = rasterbatch.check_environment(bucket.uri("ndvi/0.tif"))

    assert diagnosis["opens_list"]
    assert diagnosis["opens"]["current"]["cut_short"]
    assert bucket.counts()["list"] <= 200  # Two of the three opens list.


def test_the_settings_of_env_satisfy_the_doctor(bucket, invoke, monkeypatch):
    for setting in rasterbatch.platform_settings()["settings"]:
        monkeypatch.setenv(setting["name"], setting["value"])

    result = invoke("doctor", "--json")

    assert (result.exit_code, json.loads(result.stdout)["findings"]) == (0, [])
    assert bucket.log() == []


def test_hidden_sidecars_and_costly_layouts_are_reported(invoke, monkeypatch, tmp_path):
    monkeypatch.setenv(READDIR, "EMPTY_DIR")
    monkeypatch.setenv("CPL_VSIL_CURL_ALLOWED_EXTENSIONS", ".tif")
    (tmp_path / "a.tif").write_bytes(geotiff(large(), compress="packbits"))
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset/>")

    result = invoke("doctor", tmp_path / "a.tif")

    assert result.exit_code == 0
    for words in (f"ignore {tmp_path}/a.tif.aux.xml", "striped", "leaves it to GDAL", "missing"):
        assert words in result.stdout


@pytest.mark.parametrize("trouble", ["missing", "denied", "no AWS credentials"])
def test_a_raster_out_of_reach_is_explained_and_never_opened(bucket, monkeypatch, trouble):
    monkeypatch.setenv(READDIR, "EMPTY_DIR")
    if trouble == "denied":
        bucket.configure(access_keys=["another"], public=False)
    if trouble == "no AWS credentials":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    diagnosis = rasterbatch.check_environment(bucket.uri("a.tif"))

    assert not diagnosis["ok"]
    assert trouble in diagnosis["findings"][0]["message"]
    assert not any(request.by_gdal for request in bucket.log())
