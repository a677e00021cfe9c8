"""Removing what earlier runs computed, or left half written."""

from dataclasses import replace

from rasterbatch.output import folder as names
from rasterbatch.output.folder import Folder
from rasterbatch.output.format_1 import migration
from rasterbatch.output.head import Head, write_head
from rasterbatch.output.state import State, list_files
from rasterbatch_workers.storage.backend import ABSENT
from rasterbatch_workers.storage.local import TEMPORARY_SUFFIX
from rasterbatch_workers.tasks.registry import OUTPUT_FILES


async def start_afresh(folder: Folder, head: Head) -> State:
    """Replace the folder's job by that of `head`, keeping run records and unrelated files."""
    await folder.delete([names.OUTPUTS, names.FAILURES, names.UNTOUCHED, names.WINDOW_LOG])
    state, earlier = (await list_files(folder)).state(head), await folder.read(names.HEAD)
    # The new head lists no file, so from this write on none of the old ones counts.
    etag = earlier.etag if earlier else ABSENT
    state.head = await write_head(
        folder, replace(head, finalized=dict(state.last_commits), etag=etag)
    )
    await folder.delete(sorted(state.files) + await migration.state_files(folder))
    state.files.clear()
    for kind in OUTPUT_FILES:
        files = await folder.files(kind.folder)
        await folder.delete(name for name in files if kind.name.fullmatch(name.rpartition("/")[2]))
    return state


async def remove_drafts(folder: Folder) -> None:
    """Delete the temporary files that a killed run left in a local folder."""
    if not folder.remote:
        own = (each.folder for each in OUTPUT_FILES)
        for subfolder in (names.RESULTS, names.STATE, names.RUNS, "failures", *own):
            files = await folder.files(subfolder)
            await folder.delete(name for name in files if name.endswith(TEMPORARY_SUFFIX))
