"""Signing the assets of Planetary Computer with tokens from its service, as they are read."""

import json
import math
import os
import time
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qs

from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.storage.backend import Page
from rasterbatch_workers.storage.clouds.access import Authorizer, CloudAccess
from rasterbatch_workers.storage.clouds.azure import AzureBackend
from rasterbatch_workers.storage.clouds.backend import broken_answer
from rasterbatch_workers.storage.clouds.blobs import locate
from rasterbatch_workers.storage.http import Request
from rasterbatch_workers.storage.retry import Rejected
from rasterbatch_workers.storage.web import WebBackend

_DEFAULT_SAS_URL = "https://planetarycomputer.microsoft.com/api/sas/v1/token"
_SETTINGS_FILE = "~/.planetarycomputer/settings.env"


class PlanetaryBackend(AzureBackend):
    """A Backend for the hrefs of Planetary Computer. It does not need adlfs."""

    def __init__(self) -> None:
        super().__init__(PlanetaryAuthorizer())

    async def list_page(
        self, prefix: str, meter: Meter, *, token: str | None, delimited: bool
    ) -> Page:
        raise InputError("Planetary Computer is not listed; give its STAC Items as the manifest")


class PlanetaryAuthorizer(Authorizer):
    """Keeps a token for each container. An href's own token is used for as long as it works."""

    def __init__(self) -> None:
        super().__init__()
        self._sas_url = (_setting("PC_SDK_SAS_URL") or _DEFAULT_SAS_URL).rstrip("/")
        self._subscription_key = _setting("PC_SDK_SUBSCRIPTION_KEY")
        self._web = WebBackend()
        self._dropped_signatures: set[str] = set()

    async def access(self, uri: str, meter: Meter) -> CloudAccess:
        own = self._own_access(uri)
        if own and time.time() < own.expires_at:
            return own
        self._dropped_signatures.add(locate(uri).query)
        return await super().access(uri, meter)

    def latest(self, uri: str) -> CloudAccess:
        # Another thread may have dropped the href's own token before a new one has been fetched.
        own = self._own_access(uri)
        if own or self._scope(uri) not in self._held:
            return own or _access_with(uri, locate(uri).query)
        return super().latest(uri)

    def explain(self, error: ObjectError, used: CloudAccess) -> ObjectError:
        explained = super().explain(error, used)
        if explained is not error and used.sas == locate(error.uri).query:
            self._dropped_signatures.add(used.sas)
        return explained

    async def close(self) -> None:
        await self._web.close()

    def _own_access(self, uri: str) -> CloudAccess | None:
        sas = locate(uri).query
        return _access_with(uri, sas) if sas and sas not in self._dropped_signatures else None

    def _scope(self, uri: str) -> str:
        blob = locate(uri)
        return f"{blob.account}/{blob.container}"

    def _may_have_expired(self, access: CloudAccess) -> bool:
        # A token stops working early when the key that signed it is revoked.
        return bool(access.sas)

    async def _fetch(self, uri: str, meter: Meter) -> CloudAccess:
        key = self._subscription_key
        headers = {"Ocp-Apim-Subscription-Key": key} if key else {}
        request = Request("get", f"{self._sas_url}/{self._scope(uri)}", headers)
        try:
            response = await self._web.send(request, meter, secret=key)
        except ObjectError as error:
            if error.reason is Reason.MISSING:
                return _access_with(uri, "")  # The service knows no token for a public container.
            detail = f"Planetary Computer gave no token: {error.detail}"
            if error.reason is Reason.DENIED:
                raise Rejected(
                    uri, error.reason, f"{detail}; check PC_SDK_SUBSCRIPTION_KEY"
                ) from None
            raise ObjectError(uri, error.reason, detail) from None
        try:
            return _access_with(uri, json.loads(response.data)["token"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise broken_answer(uri, error) from None


def _access_with(uri: str, sas: str) -> CloudAccess:
    return CloudAccess(endpoint=f"https://{locate(uri).host}", sas=sas, expires_at=_expiry(sas))


def _expiry(sas: str) -> float:
    """Return the time in the `se` parameter of a signature, or infinity if it has none."""
    try:
        moment = datetime.fromisoformat(parse_qs(sas)["se"][0])
    except (KeyError, ValueError):
        return math.inf
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _setting(name: str) -> str | None:
    """Return a setting as Planetary Computer's SDK reads it: from a variable, else its file."""
    if name in os.environ:
        return os.environ[name]
    file = Path(_SETTINGS_FILE).expanduser()
    for line in file.read_text().splitlines() if file.is_file() else ():
        key, _, value = line.removeprefix("export ").partition("=")
        if key.strip() == name:
            return value.strip().strip("'\"")
    return None
