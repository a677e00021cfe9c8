"""Job files: options in TOML, or the job of an earlier run's record."""

import difflib
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from rasterbatch.options import Location, Options
from rasterbatch_workers.errors import InputError, OutputError
from rasterbatch_workers.storage.uris import join, normalise, redact, scheme

_LOCATIONS = ("source", "out", "manifest", "fields", "windows", "cache")


def load_job(location: Location) -> dict[str, Any]:
    """Return the keywords in a TOML job file or a run record.

    Relative paths are taken from the file's own folder.
    """
    uri = normalise(location)
    try:
        text = _read(uri).decode("utf-8-sig")
        stated = (
            _of_record(json.loads(text)) if text.lstrip().startswith("{") else tomllib.loads(text)
        )
    except (ValueError, KeyError, RecursionError) as error:
        raise InputError(f"cannot read the job file {redact(uri)}: {error}") from error
    known = [field.name for field in fields(Options)]
    options = {name.lower().replace("-", "_"): value for name, value in stated.items()}
    for name in options.keys() - set(known):
        hint = "".join(
            f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, 1)
        )
        raise InputError(f"{redact(uri)} has the unknown option {name!r}{hint}")
    for name in _LOCATIONS:
        value = options.get(name)
        if isinstance(value, str) and not scheme(value) and not value.startswith(("/", "~")):
            options[name] = normalise(join(uri.rpartition("/")[0], value))
    return options


def _of_record(record: dict[str, Any]) -> dict[str, Any]:
    if record["in_memory"]:
        raise ValueError(f"its run was given {', '.join(record['in_memory'])} as Python objects")
    # Doing a job again must not throw away what it did the first time.
    return {name: value for name, value in record["job"].items() if name != "overwrite"}


def _read(uri: str) -> bytes:
    from rasterbatch.blocking import block_on
    from rasterbatch_workers.errors import ObjectError
    from rasterbatch_workers.storage.access import AccessResolver, S3Options
    from rasterbatch_workers.storage.meter import Meter
    from rasterbatch_workers.storage.store import Connections, Store

    async def read() -> bytes:
        async with Connections(AccessResolver(S3Options())) as connections:
            return (await Store(connections, Meter()).read(uri)).data

    try:
        return block_on(read())
    except ObjectError as error:
        raise InputError(f"cannot read the job file {error}") from error


def update_job(path: Location, settings: Mapping[str, Any]) -> None:
    """Set some options in a local TOML file, keeping the rest and its comments."""
    import tomlkit

    file = Path(path)
    try:
        document = tomlkit.parse(file.read_text("utf-8-sig") if file.exists() else "")
        document.update(settings)
        draft = file.with_name(f".{file.name}.{os.getpid()}")
        draft.write_text(tomlkit.dumps(document), "utf-8")
        draft.replace(file)
    except (OSError, ValueError) as error:
        raise OutputError(f"cannot update the job file {file}: {error}") from error
