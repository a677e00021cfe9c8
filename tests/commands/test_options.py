import pytest

import rasterbatch
from tests.support.rasters import geotiff, noise


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"out": "."}, "outside the output folder"),
        ({"cache": "in/a.tif"}, "--cache must be a local folder"),
        ({"scale": {1: 0.5}}, "no object is the asset 1"),
        ({"memory": "9" * 400}, "--memory must be a size"),
    ],
)
def test_a_mistaken_option_is_refused_with_its_cause(tmp_path, monkeypatch, option, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tif").write_bytes(geotiff(noise()))

    with pytest.raises(rasterbatch.InputError, match=cause):
        rasterbatch.run("in", **{"out": "out"} | option)
