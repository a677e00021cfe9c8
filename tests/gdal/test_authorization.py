"""The token for GCS, which GDAL keeps per process, lasts only as long as our reads."""

import pytest

from rasterbatch_workers.gdal import authorization, capi
from rasterbatch_workers.gdal.settings import BEARER_OPTION, GCS_PREFIX
from rasterbatch_workers.storage.clouds.access import CloudAccess


def applied(token, expires_at):
    access = CloudAccess(endpoint="", token=token, expires_at=expires_at)
    return authorization._GCS_TOKEN.applied(access)


def token_for_gcs():
    return capi.path_option("/vsigs/box/a.tif", BEARER_OPTION)


@pytest.mark.parametrize("own", [None, "the program's own"])
def test_the_newest_token_serves_until_the_last_read_ends(request, own):
    request.addfinalizer(lambda: capi.set_path_option(GCS_PREFIX, BEARER_OPTION, None))
    capi.set_path_option(GCS_PREFIX, BEARER_OPTION, own)

    with applied("old", 1):
        with applied("new", 2), applied("old", 1):
            assert token_for_gcs() == "new"
        assert token_for_gcs() == "new"

    assert token_for_gcs() == own
