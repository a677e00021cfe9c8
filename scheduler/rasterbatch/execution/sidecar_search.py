"""Deciding which objects the workers probe for sidecar files."""

from rasterbatch.catalog.model import Discovery
from rasterbatch.execution.context import Context
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.read_options import SidecarSearch
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.retry import NoLogin

_PROBES = 10


async def sidecar_search(context: Context, discovery: Discovery, work: WorkList) -> SidecarSearch:
    """Return which objects workers probe for sidecars.

    If neither discovery nor the options decide that, a few sample requests do.
    """
    stated = context.job.probe_sidecars
    # Objects that are recalled from the output folder may not have come from a listing.
    listed = work.of_sources("sidecars")
    if discovery.sidecars == "listing" and listed is not None and not listed.null_count:
        return "listed"
    if stated is not None:
        return "probe" if stated else "trusted"
    if discovery.sidecars == "manifest":
        # This applies only to objects whose sidecars the manifest does not record.
        return "unmasked"
    uris = work.catalog.objects["uri"].take(work.sources.take(slice(_PROBES)).flat()).to_pylist()
    # Local files are always probed, since that costs nothing.
    guesses = [name for uri in uris if "://" in uri for name in sidecars.overriding(uri)]
    store = context.store("checks")

    async def may_exist(uri: str) -> bool:
        try:
            return bool(await sidecars.existing(store, [uri]))
        except NoLogin:
            # Only GDAL may have the credentials, so a probe from here shows nothing.
            return False
        except ObjectError:
            return True  # The store gave no answer, so each object must ask for its own sidecars.

    found = await concurrently(may_exist(uri) for uri in guesses[:_PROBES])
    if any(found):
        return "probe"
    return "trusted" if discovery.manifest_format == "stac" else "unmasked"
