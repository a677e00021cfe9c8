"""The file that an export or a plot is written to, on any store."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rasterbatch.output import folder as names
from rasterbatch_workers.core.errors import InputError, OutputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_web, scheme
from rasterbatch_workers.storage.local import TEMPORARY_SUFFIX

_RUNS_OWN = (names.RESULTS, names.UNTOUCHED, "failures", "chips", "stacks")


@dataclass(frozen=True, slots=True)
class Destination:
    """A file that is replaced whole or not at all."""

    uri: str

    @property
    def remote(self) -> bool:
        return bool(scheme(self.uri))

    @property
    def ending(self) -> str:
        return Path(self.uri).suffix.lower()

    def check(self, endings: Collection[str], folder: str) -> None:
        """Refuse an unknown ending, and any place that the runs of `folder` use."""
        shown = redact(self.uri)
        if is_web(self.uri):
            raise InputError(f"--out {shown} cannot be written; give a path or a store's URL")
        if self.ending not in endings:
            raise InputError(f"--out must end in one of {', '.join(endings)}, unlike {shown}")
        if not self.remote and os.path.isdir(self.uri):  # noqa: PTH112 (never raises)
            raise InputError(f"--out {shown} is a folder; give the name of a file")
        root, uri = _resolved(folder).rstrip("/") + "/", _resolved(self.uri)
        top, slash, _ = uri.removeprefix(root).partition("/")
        if uri.startswith(root) and (top in _RUNS_OWN or (slash and top.startswith("_"))):
            raise InputError(f"--out {shown} is among the files that runs keep; write it elsewhere")

    def refuse_inputs(self, inputs: Iterable[str]) -> None:
        """Raise InputError if the destination is one of these, under any name."""
        if _resolved(self.uri) in map(_resolved, inputs):
            raise InputError(
                f"--out {redact(self.uri)} is an input of the job, and would be lost; "
                "choose another name"
            )

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a temporary path to write. A local destination is then replaced by it at once."""
        target = None if self.remote else Path(self.uri).resolve()
        try:
            if target:
                target.parent.mkdir(parents=True, exist_ok=True)
            beside = target and target.parent
            with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".", beside) as folder:
                yield (path := Path(folder, f"draft{self.ending}"))
                if target:
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                    path.replace(target)
        except OSError as error:
            raise OutputError(
                f"cannot write {redact(self.uri)}: {error.strerror or error}"
            ) from error


def _resolved(uri: str) -> str:
    return uri if scheme(uri) else os.path.realpath(uri)
