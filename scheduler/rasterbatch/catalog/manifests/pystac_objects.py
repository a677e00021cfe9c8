"""pystac's objects as manifests. pystac is never imported here, since it is an extra."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any


def is_item_search(value: Any) -> bool:
    return _is_instance(value, "pystac_client", "ItemSearch")


def is_pystac(value: Any) -> bool:
    return any(_is_instance(value, "pystac", name) for name in ("STACObject", "ItemCollection"))


def as_documents(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the values, with each of pystac's Items and ItemCollections as plain Items."""
    for value in values:
        if isinstance(value, str | dict) or not is_pystac(value):
            yield value
        elif _is_instance(value, "pystac", "ItemCollection"):
            yield from as_documents(value)
        else:
            # To transform hrefs, pystac would fetch the Item's root catalogue.
            yield value.to_dict(transform_hrefs=False)


def _is_instance(value: Any, module: str, name: str) -> bool:
    # A value can only be of a class whose module has been imported.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
