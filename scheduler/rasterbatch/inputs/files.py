"""Input files as bytes: fetching, unpacking within limits, and naming them in errors."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from rasterbatch.excerpts import excerpt
from rasterbatch_workers.core.errors import InputError, ObjectError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_web

MAX_UNPACKED_BYTES = 4 * 2**30
MAX_EXPANSION = 200
_ALWAYS_ALLOWED_BYTES = 64 * 2**20
_STEP_BYTES = 2**24
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# A file of one of these names makes a zip archive an .xlsx, .xlsb or .ods file.
_WORKBOOK_FILES = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_SPREADSHEET = (
    "it is a spreadsheet (Excel .xlsx or .xls, or OpenDocument .ods), which is not read; "
    "save the sheet as CSV in UTF-8"
)


@contextmanager
def reading(what: str, location: object) -> Iterator[None]:
    """Re-raise read and parse errors in the block as an InputError that names the input."""
    name = (
        f"{what} {redact(location)}" if isinstance(location, str) else f"the {what} given in memory"
    )
    try:
        yield
    except InputError as error:
        raise InputError(excerpt(f"{name}: {error}")) from error.__cause__
    except ObjectError as error:
        other = "" if error.uri == location else f"{redact(error.uri)}: "
        cause = f"{other}{error.reason}: {error.detail}"
        raise InputError(excerpt(f"{name} cannot be read: {cause}")) from error
    except UnicodeError as error:
        cause = "it is neither UTF-8 text nor a known binary format; save it as UTF-8"
        raise InputError(excerpt(f"{name}: {cause}")) from error
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(excerpt(f"{name}: {error}; correct it or export it again")) from error


def path_of(uri: str) -> str:
    """Return `uri` without its query or fragment; in a key or a path, `?` is just a character."""
    return re.split("[?#]", uri, maxsplit=1)[0] if is_web(uri) else uri


def is_zip(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04")


def refuse_packed_table(data: bytes) -> None:
    """Raise an InputError for a spreadsheet or a zip archive, where text is expected."""
    if data.startswith(_OLD_EXCEL):
        raise InputError(_SPREADSHEET)
    if is_zip(data):
        # `unzip` raises a more specific error if the archive is a spreadsheet.
        unzip(data)
        raise InputError("it is a zip archive; unpack it and name the table inside")


def decode(data: bytes) -> str:
    return data.decode("utf-8-sig")


def check_unpacked_size(size_bytes: int, *, packed_bytes: int) -> None:
    """Refuse a file that would fill the memory, as a decompression bomb does."""
    allowed = max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes)
    if size_bytes > min(allowed, MAX_UNPACKED_BYTES):
        raise InputError(
            f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB or "
            f"{MAX_EXPANSION} times its size; split it, or store it uncompressed"
        )


def gunzip(data: bytes) -> bytes:
    """Return the content of a gzip file, and any other file as it is."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    content = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while content.write(file.read(_STEP_BYTES)):
                check_unpacked_size(content.tell(), packed_bytes=len(data))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"its gzip data is damaged ({error}); copy it again") from error
    return content.getvalue()


def unzip(data: bytes) -> dict[str, bytes]:
    """Return the files of a zip archive by name, without the hidden ones that macOS adds.

    A spreadsheet is a zip archive too, and is refused.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if _WORKBOOK_FILES.intersection(archive.namelist()):
                raise InputError(_SPREADSHEET)
            members = [
                member
                for member in archive.infolist()
                if not member.is_dir() and not member.filename.rpartition("/")[2].startswith(".")
            ]
            check_unpacked_size(sum(m.file_size for m in members), packed_bytes=len(data))
            return {member.filename: archive.read(member) for member in members}
    except (zipfile.BadZipFile, RuntimeError, EOFError, zlib.error) as error:
        raise InputError(f"the zip archive cannot be unpacked ({error}); unpack it") from error
