"""`_state/job.json`: the folder's job, and the files that make up its finalized state."""

import base64
import json
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import pyarrow as pa

from rasterbatch.output.folder import FORMAT_VERSION, HEAD, Folder, check_version
from rasterbatch.output.parts import Part, Shard
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.storage.backend import ABSENT


@dataclass(frozen=True, slots=True, kw_only=True)
class Head:
    """Replacing this one file moves a folder from one consistent state to the next.

    A results file or ledger counts if the head lists it, or if its commits come after those that
    the head has finalized. Any other is left over from a merge, a kill or a late PUT.
    """

    job: dict[str, Any] = field(default_factory=dict)
    """What the folder's runs compute. It is empty before the first run."""
    kept_columns: tuple[str, ...] = ()
    period_origin: date | None = None
    """The `--start` of the first run, from which periods of some days count."""
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """The columns of every listed results file."""
    parts: tuple[Part, ...] = ()
    entry_files: tuple[str, ...] = ()
    finalized: dict[Shard, int] = field(default_factory=dict)
    """The last commit of each shard that the listed files account for."""
    format_version: int = FORMAT_VERSION
    etag: str | None = field(default=ABSENT, compare=False)

    def is_final(self, part: Part) -> bool:
        return part.last <= self.finalized.get(part.shard, 0)


async def read_head(folder: Folder) -> Head:
    if (body := await folder.read(HEAD)) is None:
        return Head()
    try:
        stored = json.loads(body.data)
        check_version(folder.uri(HEAD), stored)
        head = Head(
            job=dict(stored["job"]), format_version=stored["format_version"], etag=body.etag
        )
        if head.format_version == 1:
            return head
        return replace(
            head,
            kept_columns=tuple(stored["kept_columns"]),
            period_origin=stored["period_origin"] and date.fromisoformat(stored["period_origin"]),
            schema=decode_schema(stored["schema"]),
            parts=tuple(Part((i, n), *rest) for i, n, *rest in stored["parts"]),
            entry_files=tuple(stored["entry_files"]),
            finalized={(index, count): last for index, count, last in stored["finalized"]},
        )
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise InputError(f"{folder.uri(HEAD)} is damaged; use --overwrite") from error


async def write_head(folder: Folder, head: Head) -> Head:
    """Replace the version in `head.etag`, and return the head with its new ETag."""
    document = {
        "format_version": FORMAT_VERSION,
        "job": head.job,
        "kept_columns": head.kept_columns,
        "period_origin": head.period_origin and head.period_origin.isoformat(),
        "schema": encode_schema(head.schema),
        "parts": [[*p.shard, p.first, p.last, p.name, p.size_bytes] for p in head.parts],
        "entry_files": head.entry_files,
        "finalized": [[*shard, last] for shard, last in sorted(head.finalized.items())],
    }
    etag = await folder.write(HEAD, json.dumps(document).encode(), over=head.etag)
    return replace(head, format_version=FORMAT_VERSION, etag=etag)


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
