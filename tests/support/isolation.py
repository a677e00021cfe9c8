"""An environment from which no client can reach a cloud or a metadata service.

The settings go into the real process environment. A guard on Python's sockets would miss libcurl,
Rust clients and child processes.
"""

import atexit
import functools
import os
import socket

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"

_CLEARED = (
    *("AWS_", "AZURE_", "GOOGLE_", "GS_", "FSSPEC_", "GCE_", "GCSFS_", "CLOUDSDK_", "PC_SDK_"),
    *("IDENTITY_", "IMDS_", "MSI_"),  # These name the token services of Azure's managed identities.
    *("CPL_", "GDAL_", "VSI_", "RASTERBATCH_"),
)
# GDAL builds from conda or a distribution find their own files through the first two.
_KEPT = ("GDAL_DATA", "GDAL_DRIVER_PATH", "RASTERBATCH_TEST_DATA")


@functools.cache
def closed_address() -> str:
    """Return a loopback host:port that refuses connections for as long as this process lives."""
    # A port that is bound but not listening cannot be taken by another program.
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    atexit.register(holder.close)
    return f"127.0.0.1:{holder.getsockname()[1]}"


def gdal_options(endpoint: str) -> dict[str, str]:
    """Return the settings that point plain GDAL, which ignores AWS_ENDPOINT_URL, at `endpoint`."""
    return {
        "AWS_S3_ENDPOINT": endpoint.removeprefix("http://"),
        "AWS_HTTPS": "NO",
        "AWS_VIRTUAL_HOSTING": "FALSE",
    }


def isolate() -> None:
    """Replace this process's cloud settings. Call it before any client library is imported."""
    for name in list(os.environ):
        if (name.startswith(_CLEARED) and name not in _KEPT) or name.lower().endswith("_proxy"):
            del os.environ[name]
    nowhere = f"http://{closed_address()}"
    os.environ.update(
        gdal_options(nowhere),
        AWS_ENDPOINT_URL=nowhere,
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        CPL_AWS_CREDENTIALS_FILE=os.devnull,
        # Each client has its own switch for instance metadata: botocore, obstore, GDAL.
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=nowhere,
        AWS_METADATA_ENDPOINT=nowhere,
        CPL_AWS_EC2_API_ROOT_URL=nowhere,
        PROJ_NETWORK="OFF",
        FSSPEC_CONFIG_DIR=os.devnull,
        PC_SDK_SAS_URL=f"{nowhere}/token",
        PC_SDK_SUBSCRIPTION_KEY="",
        **_google_settings(nowhere),
        **_azure_settings(nowhere),
    )


def _google_settings(nowhere: str) -> dict[str, str]:
    return {
        # These are GDAL's settings.
        "CPL_GCE_SKIP": "YES",
        "CPL_MACHINE_IS_GCE": "NO",
        "CPL_GS_CREDENTIALS_FILE": os.devnull,
        "CPL_GS_ENDPOINT": f"{nowhere}/",
        "GS_NO_SIGN_REQUEST": "YES",
        # These are the settings of gcsfs and google-auth. The telemetry of gcsfs asks the metadata
        # server what kind of machine this is.
        "CLOUDSDK_CONFIG": os.devnull,
        "GCE_METADATA_HOST": closed_address(),
        "GCE_METADATA_IP": closed_address(),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "true",
        "NO_GCE_CHECK": "true",
        "STORAGE_EMULATOR_HOST": nowhere,
    }


def _azure_settings(nowhere: str) -> dict[str, str]:
    return {
        # GDAL and adlfs both read the connection string.
        "AZURE_STORAGE_CONNECTION_STRING": (
            "DefaultEndpointsProtocol=http;AccountName=test;AccountKey=dGVzdA==;"
            f"BlobEndpoint={nowhere}/test;"
        ),
        "CPL_AZURE_VM_API_ROOT_URL": nowhere,
        "AZURE_CONFIG_DIR": os.devnull,
        # DefaultAzureCredential may try only the variables, and its hosts refuse connections.
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
        "AZURE_AUTHORITY_HOST": f"https://{closed_address()}",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": nowhere,
    }
