"""Runs that are there to be killed, forked from a process that has done the imports."""

import multiprocessing

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "rasterbatch.commands.run",
        "rasterbatch_workers.runtime.service",
        "aiobotocore.session",
        "pandas",
    ]
)


def _run(source, out, reader, endpoint):
    import rasterbatch
    from rasterbatch.commands import reading
    from rasterbatch.output import merging
    from rasterbatch_workers.storage import retry

    # Commit and merge far more often, so that the kills land in every step.
    reading._COMMIT_S, reading._TICK_S, merging._FILES_PER_MERGE = 0, 0.01, 3
    retry._FIRST_DELAY_S = 0.005
    options = {"reader": reader, "endpoint_url": endpoint, "processes": 0, "concurrency": 3}
    rasterbatch.run(source, out=out, grid=500, **options)


def start(source, out, reader, endpoint):
    process = _CONTEXT.Process(target=_run, args=(source, out, reader, endpoint))
    process.start()
    return process
