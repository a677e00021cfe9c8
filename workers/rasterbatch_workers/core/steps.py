"""The URIs of variables and their steps of time, such as `s3://b/2024.nc::rain@2024-06-01`.

A step is named by its time, not by its position, so it keeps its URI when its file grows. A URL's
query stays at the end, where redaction looks for it.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from rasterbatch_workers.core.uris import is_web

EXTENSIONS = "nc[34]?|cdf|netcdf|h5|hdf5|he5|grib[12]?|grb[12]?"
FILE_NAME = rf"(?i)\.({EXTENSIONS})$|^https?://[^?]*\.({EXTENSIONS})\?"
"""Matches the URI of a file of variables."""
STEP_NAME = rf"(?i)\.({EXTENSIONS})::"
"""Matches the URI of a step."""
_STEP = re.compile(rf"(?is)(.*\.(?:{EXTENSIONS}))::([\w.%~-]*)(?:@([\dT:-]+))?")


class Step(NamedTuple):
    """One variable of a file, at one time."""

    file: str
    variable: str
    time: str = ""
    """ISO 8601 in UTC, as a date alone at midnight; empty for a variable without time."""

    @classmethod
    def parse(cls, uri: str) -> "Step | None":
        """Return the step that a URI names, or None for the URI of a whole object."""
        if "::" not in uri:
            return None
        path, query = _split_query(uri)
        match = _STEP.fullmatch(path)
        return cls(match[1] + query, unquote(match[2]), match[3] or "") if match else None

    @property
    def uri(self) -> str:
        path, query = _split_query(self.file)
        return f"{path}::{quote(self.variable, safe='')}{self.time and '@'}{self.time}{query}"


def file_of(uri: str) -> str:
    """Return the URI of the stored object that holds a step. Any other URI is returned as it is."""
    step = Step.parse(uri)
    return step.file if step else uri


def _split_query(uri: str) -> tuple[str, str]:
    path, mark, query = uri.partition("?") if is_web(uri) else (uri, "", "")
    return path, mark + query
