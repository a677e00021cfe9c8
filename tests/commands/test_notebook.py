import sys
from dataclasses import fields
from types import SimpleNamespace

import rasterbatch
from tests.support import rasters
from tests.support.rasters import geotiff, noise, square


def test_help_explains_every_keyword_in_the_terms_of_python():
    explained = (
        rasterbatch.run.__doc__ + rasterbatch.build_manifest.__doc__ + rasterbatch.plan.__doc__
    )

    assert [f.name for f in fields(rasterbatch.Options) if f"\n    {f.name}" not in explained] == []
    assert "--" not in explained
    assert "\n    level" not in rasterbatch.run.__doc__
    assert "endpoint_url (URL): S3 endpoint." in rasterbatch.export.__doc__


def test_a_notebook_gets_a_bar_and_plain_warnings(tmp_path, monkeypatch, caplog):
    shown = []
    handle = SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/html"]))
    shell = SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    display = SimpleNamespace(display=lambda *_, **__: handle)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    fields = rasters.fields(near=square(0, 0, 4), far=square(900, 0, 4))

    rasterbatch.run(tmp_path, out=tmp_path / "out", processes=0, **fields)

    assert shown[-1].startswith('<progress value="1" max="1"></progress> 1 of 1 objects')
    assert caplog.messages[0].startswith("Warning: 1 of 2 window(s) touch no raster")
