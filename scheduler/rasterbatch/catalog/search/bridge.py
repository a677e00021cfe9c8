"""Running a search, which pystac-client does synchronously, beside the event loop."""

import asyncio
import concurrent.futures
import threading
from typing import TYPE_CHECKING

from rasterbatch.catalog.manifests.stac import read_items
from rasterbatch.catalog.model import Catalog
from rasterbatch.catalog.selection import Selection
from rasterbatch_workers.storage.store import Store

if TYPE_CHECKING:
    from rasterbatch_workers.storage.http import Request


async def search_catalog(store: Store, selection: Selection) -> Catalog:
    """Return the assets that the ItemSearch in `manifest` finds, or else a search of `stac`."""
    sender = _Sender(store)
    try:
        return await asyncio.to_thread(_search, sender, selection)
    finally:
        sender.close()


def _search(sender: "_Sender", selection: Selection) -> Catalog:
    from rasterbatch.catalog.search.items import items_of_search, search_items

    if selection.manifest is None:
        items = search_items(sender.send, selection)
    else:
        items = items_of_search(sender.send, selection.manifest)
    return read_items(items, selection, lone=False)


class _Sender:
    """Sends a thread's requests on the event loop. Closing it ends the thread's search."""

    def __init__(self, store: Store) -> None:
        self._store, self._loop = store, asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._closed = False
        self._answer: concurrent.futures.Future[bytes] | None = None

    def send(self, request: "Request") -> bytes:
        with self._lock:
            if self._closed:
                raise concurrent.futures.CancelledError
            self._answer = asyncio.run_coroutine_threadsafe(self._store.ask(request), self._loop)
        return self._answer.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._answer:
                self._answer.cancel()
