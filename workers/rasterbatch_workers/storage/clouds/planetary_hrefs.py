"""Recognising Planetary Computer's assets without asking its service.

Asking would send Microsoft the names of the user's own accounts and containers.
"""

from collections.abc import Mapping, Set
from typing import Any

from rasterbatch_workers.storage.clouds.blobs import account_of_url

SIGNER = "planetary-computer"
"""The value of a manifest's `signer` column for an asset of Planetary Computer."""

_STAC_API = "https://planetarycomputer.microsoft.com/api/stac/"
# These relations say where an Item is kept. A user's own Item may be `derived_from` one there.
_HOME_RELATIONS = ("self", "root", "parent", "collection")
# The accounts of the most used collections, whose hrefs are recognised even without their Items.
_KNOWN_ACCOUNTS = frozenset(
    {
        "ai4edataeuwest",
        "cpdataeuwest",
        "elevationeuwest",
        "goeseuwest",
        "hls2euwest",
        "landsateuwest",
        "modiseuwest",
        "naipeuwest",
        "sentinel1euwestrtc",
        "sentinel2l2a01",
    }
)


def is_planetary_item(item: Mapping[str, Any]) -> bool:
    """Return whether the links of a STAC Item place it in Planetary Computer's catalogue."""
    homes = [link["href"] for link in item.get("links") or () if link.get("rel") in _HOME_RELATIONS]
    return any(href.startswith(_STAC_API) for href in homes)


def is_planetary_href(uri: str, accounts: Set[str]) -> bool:
    """Return whether `uri` is in a well-known account of Planetary Computer, or in `accounts`."""
    account = account_of_url(uri)
    if account not in _KNOWN_ACCOUNTS and account not in accounts:
        return False
    # Any other query, such as a version's id, is part of the blob's name and must not be dropped.
    query = uri.partition("?")[2]
    return not query or ("sig=" in query and "versionid=" not in query and "snapshot=" not in query)
