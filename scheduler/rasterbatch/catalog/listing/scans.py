"""Listing every object in a scope, with one strategy for each kind of store."""

import asyncio
from collections.abc import Callable

from rasterbatch.catalog.listing.ranges import EarlyEndTracker, KeyRange, RangePlan
from rasterbatch.catalog.listing.scope import Scope
from rasterbatch_workers.core.aio import task_group
from rasterbatch_workers.core.uris import is_cloud, scheme
from rasterbatch_workers.storage.backend import Entry, Page
from rasterbatch_workers.storage.local import list_folder
from rasterbatch_workers.storage.store import Store, lists_flat, lists_in_order

PageHandler = Callable[[list[Entry]], None]

_MAX_FOLDERS_AT_ONCE = 32
_DISK_FOLDERS_PER_CALL = 100  # Handing one folder to a thread costs more than reading it.


async def scan(store: Store, scope: Scope, sink: PageHandler) -> None:
    """Pass each object in `scope` to `sink` once, in any order. Others may be passed too."""
    if lists_in_order(scope.root):
        await _scan_ranges(store, scope, sink)
    elif not scope.may_hold_match(scope.folder):
        return
    elif is_cloud(scope.root) and (scope.is_shallow or _wants_every_folder(scope)):
        await _scan_pages(store, scope, sink)
    elif lists_flat(scope.root):
        await _scan_flat(store, scope, sink)
    elif scheme(scope.root):
        await _walk(store, scope, sink)
    else:
        await _walk_disk(scope, sink)


async def _scan_ranges(store: Store, scope: Scope, sink: PageHandler) -> None:
    plan, ends = RangePlan(scope.prefix, scope.skip), EarlyEndTracker()

    async def fetch(after: str, token: str | None) -> Page:
        return await store.list_page(
            scope.prefix, start_after=after, token=token, delimited=scope.is_shallow
        )

    async def follow(span: KeyRange, page: Page | None = None) -> None:
        page = page or await fetch(span.after, span.token)
        entries = [entry for entry in page.entries if span.holds(entry.uri)]
        keys = _keys(page)
        ends.record(span, keys, page.token, doubtful=page.may_end_early)
        for wanted in plan.record(span, keys, page.token):
            group.create_task(follow(wanted))
        sink(entries)

    if not plan.open:
        return
    page = await fetch(plan.open[0].after, None)
    if page.entries != sorted(page.entries):
        # Some S3-compatible stores return keys unsorted, and must be listed sequentially.
        sink(page.entries)
        while page.token:
            page = await fetch("", page.token)
            sink(page.entries)
        return
    async with task_group() as group:
        await follow(plan.open[0], page)
    unchecked = ends.unchecked()
    while unchecked:
        page = await fetch("", unchecked.token)
        sink([entry for entry in page.entries if ends.was_missed(entry.uri)])
        unchecked.token = page.token
        if not page.token or not unchecked.reaches_beyond(max(_keys(page), default="")):
            return


def _keys(page: Page) -> list[str]:
    return sorted([entry.uri for entry in page.entries] + page.folders)


def _wants_every_folder(scope: Scope) -> bool:
    return not scope.patterns and not scope.excluded.startswith(scope.root)


async def _scan_pages(store: Store, scope: Scope, sink: PageHandler) -> None:
    """List a prefix sequentially, for scopes that need either no subfolder or all of them."""
    token: str | None = None
    while True:
        page = await store.list_page(
            scope.prefix, start_after="", token=token, delimited=scope.is_shallow
        )
        sink(page.entries)
        if not (token := page.token):
            return


async def _scan_flat(store: Store, scope: Scope, sink: PageHandler) -> None:
    """List a few wanted subfolders recursively, or else the whole folder in one listing."""
    page = await store.children(scope.folder)
    folders = [folder for folder in page.folders if scope.may_hold_match(folder)]
    if folders and (folders == page.folders or len(folders) > _MAX_FOLDERS_AT_ONCE):
        folders = [scope.folder]
    else:
        sink(page.entries)

    async def descend(folder: str) -> None:
        sink(await store.descendants(folder))

    async with task_group() as group:
        for folder in folders:
            group.create_task(descend(folder))


async def _walk(store: Store, scope: Scope, sink: PageHandler) -> None:
    slots = asyncio.Semaphore(_MAX_FOLDERS_AT_ONCE)

    async def visit(folder: str) -> None:
        async with slots:
            page = await store.children(folder)
        sink(page.entries)
        for child in filter(scope.may_hold_match, page.folders):
            group.create_task(visit(child))

    async with task_group() as group:
        await visit(scope.folder)


async def _walk_disk(scope: Scope, sink: PageHandler) -> None:
    def read(folders: list[str]) -> list[Page]:
        return [list_folder(folder) for folder in folders]

    waiting = [scope.folder]
    while waiting:
        batch = [waiting.pop() for _ in range(min(len(waiting), _DISK_FOLDERS_PER_CALL))]
        for page in await asyncio.to_thread(read, batch):
            sink(page.entries)
            waiting += filter(scope.may_hold_match, page.folders)
