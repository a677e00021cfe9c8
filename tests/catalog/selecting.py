"""Discovery as a job's keywords ask for it."""

import asyncio
from dataclasses import replace

from rasterbatch.catalog.discover import discover
from rasterbatch.execution.context import connected
from rasterbatch.inputs.fields import load_fields
from rasterbatch.job import Job
from rasterbatch.options import Options


async def discovering(source=None, **options):
    job = Job.from_options(Options(source, **options))
    async with connected(job) as context:
        store, selection = context.store("discovery"), job.selection
        if (given := job.windows.fields) is not None:
            windows = await load_fields(
                store,
                given,
                id_column=None,
                crs=job.windows.fields_crs,
                layer=None,
                with_attributes=True,
            )
            selection = replace(selection, windows=windows)
        return await discover(store, selection)


def discovered(source=None, **options):
    return asyncio.run(discovering(source, **options))


def scenes(**options):
    return sorted(discovered(**options).catalog.objects["scene"].to_pylist())
