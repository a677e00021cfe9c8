"""Applying a selection's glob, template and excluded folder to a catalog."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import Catalog
from rasterbatch.catalog.patterns.dates import TimeRange
from rasterbatch.catalog.patterns.glob import ANY_FOLDERS, Alternative, parse, regex
from rasterbatch.catalog.patterns.template import ROW, TIME, Template
from rasterbatch.catalog.selection import Selection
from rasterbatch.excerpts import excerpt
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import join, scheme
from rasterbatch_workers.pixels.band_names import spellings

_RASTER_NAME = r"(?i)\.(tiff?|jp2)$"
_LOGIN = r"^(https?://)[^/?]*@"


@dataclass(frozen=True, slots=True, kw_only=True)
class Pattern:
    """The glob, template, time range and excluded folder of a selection, checked and parsed."""

    selection: Selection
    glob: list[Alternative] | None
    template: Template | None

    @classmethod
    def of(cls, selection: Selection) -> "Pattern":
        """Parse a selection; raise InputError if a pattern is invalid or can match nothing."""
        if selection.start and selection.stop and selection.start >= selection.stop:
            raise InputError(f"the time range from {selection.start} to {selection.stop} is empty")
        glob = template = None
        if selection.glob is not None:
            glob = _parse_relative(selection.glob, selection.source)
            if name := next(
                (token.name for alternative in glob for token in alternative if token.name), None
            ):
                raise InputError(f"a glob captures nothing; use a template for {{{name}}}")
        if selection.template is not None:
            template = Template.of(
                _parse_relative(selection.template, selection.source),
                times=TimeRange(selection.start, selection.stop),
                ids=selection.field_ids,
                assets=spellings(selection.assets),
            )
        for alternatives in (glob, template and template.shapes):
            _check_compiles(alternatives or [])
        return cls(selection=selection, glob=glob, template=template)

    @property
    def root(self) -> str:
        """The source as a folder, with its final slash; empty where there is no source."""
        return _folder(self.selection.source)

    @property
    def excluded(self) -> str:
        """The excluded folder, with its final slash; empty where there is none."""
        return _folder(self.selection.exclude)

    @property
    def is_default(self) -> bool:
        """Whether there is neither a glob nor a template."""
        return self.glob is None and self.template is None

    @property
    def has_dates(self) -> bool:
        """Whether the template captures a date, in which case `select` applies the time range."""
        return self.template is not None and bool(self.template.date_fields)

    def describe(self) -> str:
        """Return what is looked for and where, as a noun phrase."""
        selection = self.selection
        patterns = [excerpt(repr(text)) for text in (selection.glob, selection.template) if text]
        words = [f"objects matching {' and '.join(patterns)}"]
        if self.is_default:
            words = [".tif, .tiff or .jp2 files"]
        if selection.source:
            words.append(f"under {redact(self.root)}")
        if self.template and self.template.ids is not None:
            examples = ", ".join(map(repr, (selection.field_ids or ())[:3]))
            words.append(f"whose {{id}} is that of a field, such as {examples}")
        if self.has_dates and (time_range := selection.describe_time_range()):
            words.append(time_range)
        overlaps = self.excluded.startswith(self.root) or self.root.startswith(self.excluded)
        if self.excluded and overlaps:
            words.append(f"outside the output folder {redact(self.excluded)}")
        return " ".join(words)

    def select(self, catalog: Catalog, *, rasters_only: bool) -> Catalog:
        """Return the matching rows, in order, with the template's captures.

        Without a glob or a template, every row outside the excluded folder matches. In that case
        `rasters_only` narrows the result to the source itself and the files under it that have a
        raster extension.
        """
        if self.excluded:
            inside = pc.starts_with(catalog.objects["uri"], self.excluded)
            catalog = catalog.filter(pc.invert(inside))
        if self.is_default and not rasters_only:
            return catalog
        if self.root:
            uris = catalog.objects["uri"]
            is_source = pc.equal(uris, self.selection.source)
            catalog = catalog.filter(pc.or_(pc.starts_with(uris, self.root), is_source))
        names = self._names(catalog.objects["uri"])
        if self.is_default:
            is_source = pc.equal(catalog.objects["uri"], self.selection.source or "")
            return catalog.filter(pc.or_(_matches(names, _RASTER_NAME), is_source))
        if self.glob is not None:
            matches = _matches(names, regex(self.glob))
            catalog, names = catalog.filter(matches), names.filter(matches)
        return (
            catalog if self.template is None else self._with_captures(catalog, names, self.template)
        )

    def _names(self, uris: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return the names to match: each URI without the source prefix, credentials or query."""
        source = self.selection.source
        names = pc.utf8_replace_slice(uris, 0, len(self.root), "") if self.root else uris
        if source and pc.any(is_source := pc.equal(uris, source)).as_py():
            names = pc.if_else(is_source, source.rpartition("/")[2], names)
        if pc.any(is_url := _matches(uris, "^https?://")).as_py():
            public = pc.replace_substring_regex(names, _LOGIN, r"\1")
            names = pc.if_else(is_url, pc.replace_substring_regex(public, "[?#].*", ""), names)
        return names

    def _with_captures(
        self, catalog: Catalog, names: pa.ChunkedArray, template: Template
    ) -> Catalog:
        found = template.read(names)
        if len(found) < len(catalog):
            catalog = catalog.take(found[ROW])
        extra_columns = {name: found[name] for name in found.column_names if name != ROW}
        columns = {"time": extra_columns.pop(TIME)} if TIME in extra_columns else {}
        if "id" in extra_columns:
            columns["field"] = (
                extra_columns["id"] if template.ids is None else extra_columns.pop("id")
            )
        if "asset" in extra_columns:
            columns["asset"] = extra_columns.pop("asset")
            columns["scene"] = pc.binary_join_element_wise(
                self.root, extra_columns.pop("scene"), ""
            )
        return Catalog(
            catalog.with_columns(**columns).objects, catalog.extra_columns | extra_columns
        )


def has_raster_extension(uri: str) -> bool:
    return re.search(_RASTER_NAME, uri) is not None


def _folder(location: str | None) -> str:
    return join(location, "") if location else ""


def _parse_relative(text: str, source: str | None) -> list[Alternative]:
    relative = text.removeprefix(_folder(source)).removeprefix("./")
    if not relative or relative.endswith("/"):
        raise InputError(f"the pattern {text!r} names no file; end it with, say, *.tif")
    if source and (scheme(relative) or relative.startswith(("/", "../"))):
        raise InputError(f"the pattern {text!r} must be relative to {redact(source)}")
    return [
        alternative if source else (ANY_FOLDERS, *alternative) for alternative in parse(relative)
    ]


def _check_compiles(alternatives: list[Alternative]) -> None:
    try:
        _matches(pa.chunked_array([[""]]), regex(alternatives))
    except pa.ArrowInvalid as error:
        raise InputError(
            "the pattern is too large once its alternatives are written out; use fewer "
            "alternatives or wildcards, or a manifest"
        ) from error


def _matches(texts: pa.ChunkedArray, expression: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(texts, expression)
