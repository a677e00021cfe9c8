import json
import subprocess

import pytest
import yaml

import rasterbatch
from rasterbatch.environment.formats import FORMATS, formatted
from tests.support.isolation import ACCESS_KEY, SECRET_KEY

AWKWARD = "a b'c\"d$HOME`e`\\f#g: h"


def only(value):
    setting = {"name": "NAME", "value": value, "does": "This.", "gives_up": "That."}
    return {"settings": [setting], "left_out": {}}


def values(**s3):
    settings = rasterbatch.platform_settings(s3=rasterbatch.S3Options(**s3))["settings"]
    return {setting["name"]: setting["value"] for setting in settings}


@pytest.mark.parametrize("syntax", FORMATS)
def test_every_setting_is_explained_and_none_is_a_secret(invoke, syntax):
    text = invoke("env", "--format", syntax).stdout

    settings = json.loads(invoke("env", "--json").stdout)["settings"]
    assert all(setting[key] in text for setting in settings for key in setting)
    assert ACCESS_KEY not in text
    assert SECRET_KEY not in text


def test_nothing_that_hides_rasters_or_does_nothing_is_set():
    platform = rasterbatch.platform_settings()

    assert values()["GDAL_DISABLE_READDIR_ON_OPEN"] == "EMPTY_DIR"
    assert "CPL_VSIL_CURL_ALLOWED_EXTENSIONS" in platform["left_out"]
    assert not values().keys() & platform["left_out"].keys()


def test_gdal_is_given_botocores_endpoint_unless_that_is_aws(monkeypatch):
    own = values(endpoint_url="http://user:password@127.0.0.1:9000")
    monkeypatch.delenv("AWS_ENDPOINT_URL")

    assert (own["AWS_S3_ENDPOINT"], own["AWS_HTTPS"]) == ("127.0.0.1:9000", "NO")
    assert "AWS_S3_ENDPOINT" not in values(region="eu-west-1")


def test_a_shell_reads_values_back_unchanged():
    script = formatted(only(AWKWARD), "shell") + "\nprintenv NAME"

    assert subprocess.check_output(["sh", "-c", script], text=True) == AWKWARD + "\n"


@pytest.mark.parametrize("value", [AWKWARD, "NO", "1"])
def test_kubernetes_reads_values_back_as_strings(value):
    assert yaml.safe_load(formatted(only(value), "kubernetes"))["data"] == {"NAME": value}


def test_a_dockerfile_expands_nothing_in_a_value():
    assert r'ENV NAME="\$A \"b\" \\"' in formatted(only('$A "b" \\'), "dockerfile")


@pytest.mark.parametrize(("syntax", "value"), [("dotenv", AWKWARD), ("dockerfile", "a\nb")])
def test_a_value_that_a_format_cannot_hold_is_refused(syntax, value):
    with pytest.raises(rasterbatch.InputError, match="NAME"):
        formatted(only(value), syntax)
