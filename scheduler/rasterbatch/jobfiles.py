"""Job files: options in TOML, or the job of an earlier run's record."""

import difflib
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from rasterbatch.excerpts import excerpt
from rasterbatch.options import LOCATIONS, Location, Options
from rasterbatch_workers.core.errors import InputError, ObjectError, OutputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_web, join, normalise, scheme


def load_job(location: Location, *, access: Options | None = None) -> dict[str, Any]:
    """Return the keywords in a TOML job file or a run record.

    Relative paths are taken from the file's own folder. A file on S3 is read with the S3 options
    of `access`.
    """
    uri = normalise(location)
    try:
        text = _read(uri, access or Options()).decode("utf-8-sig")
        is_json = text.lstrip().startswith("{")
        stated = _of_record(json.loads(text)) if is_json else tomllib.loads(text)
    except RecursionError:
        raise InputError(
            f"cannot read the job file {redact(uri)}: its values nest too deeply; "
            "give each option a single value or a flat list"
        ) from None
    except ValueError as error:
        raise InputError(excerpt(f"cannot read the job file {redact(uri)}: {error}")) from error
    # A URL's query may hold slashes.
    folder = (uri.partition("?")[0] if is_web(uri) else uri).rpartition("/")[0]
    options = {_option_name(key, uri): value for key, value in stated.items()}
    for name in LOCATIONS:
        value = options.get(name)
        if value and isinstance(value, str) and not scheme(value) and value[0] not in "/~":
            options[name] = normalise(join(folder, value))
    return options


def _option_name(key: str, uri: str) -> str:
    name, known = _normalised_key(key), [field.name for field in fields(Options)]
    if name in known:
        return name
    near = difflib.get_close_matches(name, known, 1)
    hint = f"; did you mean {near[0]}?" if near else ""
    raise InputError(excerpt(f"{redact(uri)} has the unknown option {key!r}{hint}"))


def _normalised_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _of_record(record: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(record.get("job"), dict):
        raise ValueError("it is JSON but no run record; write options as TOML")
    if record.get("in_memory"):
        raise ValueError(f"its run was given {', '.join(record['in_memory'])} as Python objects")
    # Repeating a job from its record must not delete the results of the first run.
    return {
        name: value for name, value in record["job"].items() if name not in ("overwrite", "prune")
    }


def _read(uri: str, access: Options) -> bytes:
    from rasterbatch.blocking import block_on
    from rasterbatch.job import s3_options
    from rasterbatch_workers.core.meter import Meter
    from rasterbatch_workers.storage.s3.access import AccessResolver
    from rasterbatch_workers.storage.store import Connections, Store

    async def read() -> bytes:
        async with Connections(AccessResolver(s3_options(access))) as connections:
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
        spelled = {_normalised_key(key): key for key in document}
        document.update({spelled.get(name, name): value for name, value in settings.items()})
        draft = file.with_name(f".{file.name}.{os.getpid()}")
        draft.write_text(tomlkit.dumps(document), "utf-8")
        draft.replace(file)
    except (OSError, ValueError) as error:
        raise OutputError(f"cannot update the job file {file}: {error}") from error
