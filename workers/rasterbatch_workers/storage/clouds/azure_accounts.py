"""The endpoint and the credentials of each Azure account, as adlfs finds them."""

import asyncio
import inspect
import math
import os
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.storage.clouds.access import (
    Authorizer,
    CloudAccess,
    CloudOptions,
    is_switched_on,
    missing_extra,
)
from rasterbatch_workers.storage.clouds.blobs import Blob, locate
from rasterbatch_workers.storage.error_documents import without_secrets

_OAUTH_SCOPE = "https://storage.azure.com/.default"
_SAS_LIFETIME = timedelta(minutes=45)
# Azure advises this margin at both ends of a signature, because its clock may differ from ours.
_CLOCK_SKEW = timedelta(minutes=15)
# A manifest can name any host, and only these are Microsoft's, to which a token may be sent.
_DOMAINS = (
    "core.windows.net",
    "core.usgovcloudapi.net",
    "core.chinacloudapi.cn",
    "fabric.microsoft.com",
)
# Each setting of adlfs, with the variables that give it: first adlfs's name, and then GDAL's.
_VARIABLES = {
    "account_name": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY"),
    "connection_string": ("AZURE_STORAGE_CONNECTION_STRING",),
}


class _Account(NamedTuple):
    endpoint: str
    sas: str = ""
    credential: Any = None
    """A credential of the Azure SDK: an account key, a signature, or a source of OAuth tokens."""
    filesystem: Any = None
    """adlfs closes the credential when it collects this object."""


class AzureAuthorizer(Authorizer):
    """Gives each account its own access. A key or a signature goes only to its own account."""

    def __init__(self, options: CloudOptions) -> None:
        super().__init__()
        self._anonymous = options.anonymous or is_switched_on("AZURE_NO_SIGN_REQUEST")
        self._accounts: dict[str, _Account] = {}

    def _scope(self, uri: str) -> str:
        return locate(uri).host

    async def _fetch(self, uri: str, meter: Meter) -> CloudAccess:
        blob = locate(uri)
        is_first = blob.host not in self._accounts
        try:
            return await asyncio.to_thread(self._current_access, blob)
        except InputError:
            raise
        except Exception as error:  # adlfs and the SDK have no common base for their errors.
            detail = (
                f"cannot set up access to Azure: {without_secrets(str(error))}; "
                "check the AZURE_STORAGE_ variables, run `az login`, "
                "or use --anonymous for a public container"
            )
            if is_first:
                raise InputError(detail) from None
            raise ObjectError(uri, Reason.EXPIRED_CREDENTIALS, detail) from None

    def _current_access(self, blob: Blob) -> CloudAccess:
        account = self._accounts.get(blob.host) or _find_account(blob, anonymous=self._anonymous)
        access = _access_to(account)
        self._accounts[blob.host] = account
        return access


def _find_account(blob: Blob, *, anonymous: bool) -> _Account:
    filesystem = _connect(blob, anonymous=anonymous)
    client = filesystem.service_client
    endpoint, _, sas = client.url.partition("?")
    is_configured = blob.account in ("", client.account_name)
    # adlfs assumes the public cloud where it is given only the name of an account.
    has_own_endpoint = filesystem.connection_string or hasattr(filesystem, "account_host")
    if blob.host and not (is_configured and has_own_endpoint):
        endpoint = _endpoint_of(blob)
    endpoint = endpoint.rstrip("/")
    credential = client.credential
    if anonymous or (filesystem.anon and not (is_configured and (credential or sas))):
        return _Account(endpoint)
    if hasattr(credential, "get_token"):
        return _Account(endpoint, "", filesystem.sync_credential or credential, filesystem)
    if is_configured:
        return _Account(endpoint, sas, credential)
    # The key or the signature is another account's, but the user's identity may be good for both.
    from azure.identity import ClientSecretCredential, DefaultAzureCredential

    principal = filesystem.tenant_id, filesystem.client_id, filesystem.client_secret
    identity = ClientSecretCredential(*principal) if all(principal) else DefaultAzureCredential()
    return _Account(endpoint, "", identity)


def _connect(blob: Blob, *, anonymous: bool) -> Any:
    """Return the file system of the configured account, or else of the account of `blob`."""
    try:
        from adlfs import AzureBlobFileSystem
    except ImportError as error:
        raise missing_extra("az://, abfs:// and abfss://", "azure") from error
    from fsspec.config import apply_config

    settings = apply_config(AzureBlobFileSystem, {"anon": True} if anonymous else {})
    for name, variables in _VARIABLES.items():
        settings[name] = settings.get(name) or next(filter(None, map(os.getenv, variables)), None)
    settings["account_name"] = settings["account_name"] or blob.account
    if not settings["account_name"] and not settings["connection_string"]:
        raise InputError(
            f"the Azure container {blob.container} has no account; set AZURE_STORAGE_ACCOUNT_NAME, "
            f"or write abfss://{blob.container}@ACCOUNT.dfs.core.windows.net/"
        )
    if token := os.environ.get("AZURE_STORAGE_ACCESS_TOKEN"):
        settings.setdefault("credential", _FixedToken(token))
    return AzureBlobFileSystem(**settings, skip_instance_cache=True)


class _FixedToken(NamedTuple):
    """A credential of the Azure SDK for the OAuth token in GDAL's variable."""

    token: str
    expires_on: float = math.inf

    def get_token(self, *scopes: str) -> "_FixedToken":
        return self


def _endpoint_of(blob: Blob) -> str:
    """Return the blob service of the account that a URI names, also where it names `dfs`."""
    _, service, domain = (*blob.host.split(".", 2), "blob", _DOMAINS[0])[:3]
    if not blob.account.isalnum() or service not in ("blob", "dfs") or domain not in _DOMAINS:
        raise InputError(
            f"{blob.host} is not a host of Azure Storage; write ACCOUNT.dfs.core.windows.net, or "
            "give the account's endpoint in AZURE_STORAGE_CONNECTION_STRING"
        )
    return f"https://{blob.account}.blob.{domain}"


def _access_to(account: _Account) -> CloudAccess:
    endpoint, sas, credential, filesystem = account
    if hasattr(credential, "get_token"):
        if inspect.iscoroutinefunction(credential.get_token):
            from fsspec.asyn import sync

            issued = sync(filesystem.loop, credential.get_token, _OAUTH_SCOPE)
        else:
            issued = credential.get_token(_OAUTH_SCOPE)
        return CloudAccess(endpoint=endpoint, token=issued.token, expires_at=issued.expires_on)
    if hasattr(credential, "account_key"):
        return _signed_with_key(endpoint, credential.account_name, credential.account_key)
    return CloudAccess(endpoint=endpoint, sas=getattr(credential, "signature", sas).lstrip("?"))


def _signed_with_key(endpoint: str, name: str, key: str) -> CloudAccess:
    """Let the SDK turn an account key into a signature, which serves our client and GDAL alike."""
    from azure.storage.blob import generate_account_sas

    now = datetime.now(UTC)
    sas = generate_account_sas(
        name,
        key,
        resource_types="co",  # The letters stand for containers and objects.
        permission="rwdlc",  # The letters stand for read, write, delete, list and create.
        start=now - _CLOCK_SKEW,
        expiry=now + _SAS_LIFETIME,
    )
    trusted_until = now + _SAS_LIFETIME - _CLOCK_SKEW
    return CloudAccess(endpoint=endpoint, sas=sas, expires_at=trusted_until.timestamp())
