"""Ending a run between any two of its writes, as kill -9 would."""

from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from rasterbatch_workers.storage.store import Store


class Killed(Exception):
    """Once this is raised, nothing more is written."""


@contextmanager
def killed_after(writes):
    """Let this many writes and deletions through. The yielded value says if more were tried."""
    outcome = SimpleNamespace(killed=False, left=writes)

    def mortal(change):
        async def call(*arguments, **options):
            if outcome.left == 0:
                outcome.killed = True
                raise Killed
            outcome.left -= 1
            return await change(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(Store, "write", mortal(Store.write))
        patch.setattr(Store, "delete", mortal(Store.delete))
        yield outcome
