"""The scripted clouds, with a user who has logged in to each of them."""

import json
import ssl

import aiohttp.connector
import pytest

from tests.support.clouds import ACCOUNT, scripted_clouds


@pytest.fixture(scope="session")
def started_clouds(tmp_path_factory):
    with scripted_clouds(tmp_path_factory.mktemp("clouds")) as started:
        yield started


@pytest.fixture
def clouds(started_clouds, tmp_path_factory, monkeypatch):
    """The scripted server, which every HTTPS request reaches in place of the host that it names."""
    clouds = started_clouds
    clouds.reset()
    monkeypatch.setenv("HTTPS_PROXY", clouds.proxy)
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "GDAL_CURL_CA_BUNDLE"):
        monkeypatch.setenv(name, str(clouds.ca_bundle))
    # aiohttp read SSL_CERT_FILE when this process imported it.
    trust = ssl.create_default_context(cafile=clouds.ca_bundle)
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", trust)
    for name in ("STORAGE_EMULATOR_HOST", "AZURE_STORAGE_CONNECTION_STRING", "PC_SDK_SAS_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))

    # This is the file that `gcloud auth application-default login` writes.
    gcloud = tmp_path_factory.mktemp("gcloud")
    login = {
        "type": "authorized_user",
        "client_id": "c",
        "client_secret": "s",
        "refresh_token": "r",
    }
    (gcloud / "application_default_credentials.json").write_text(json.dumps(login))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(gcloud))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "our-project")

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", clouds.issue_signature())
    return clouds


@pytest.fixture
def azure_identity(clouds, monkeypatch):
    """A service principal that DefaultAzureCredential finds in the environment."""
    monkeypatch.delenv("AZURE_AUTHORITY_HOST")
    for name in ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET"):
        monkeypatch.setenv(name, "principal")


@pytest.fixture(params=["gs://box", "az://box"])
def root(request):
    return request.param


@pytest.fixture(autouse=True)
def short_waits():
    """Keep the real waits, which must outlast the time for which a failed token is remembered."""
