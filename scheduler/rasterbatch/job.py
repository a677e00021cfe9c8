"""A job's options, checked and turned into values before any request is sent."""

import importlib.util
import math
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

from rasterbatch import option_limits, parsing
from rasterbatch.band_options import band_selection_of
from rasterbatch.catalog.conditions import Condition
from rasterbatch.catalog.selection import Selection
from rasterbatch.excerpts import excerpt
from rasterbatch.inputs.locations import normalise
from rasterbatch.options import LOCATIONS, Options, flag_of, is_switch
from rasterbatch.stated import StatedOptions, stated_options
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.meter import Limit, Prices
from rasterbatch_workers.core.periods import Periods
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.uris import is_web, scheme
from rasterbatch_workers.core.windows import Rule
from rasterbatch_workers.storage.s3.access import S3Options
from rasterbatch_workers.tasks.base import Composite, TaskOptions, WindowTask
from rasterbatch_workers.tasks.registry import task_of

_TEXT_OPTIONS = (
    *("source", "out", "cache", "glob", "template", "id_column", "layer", "where"),
    *("profile", "endpoint_url", "region", "stac", "filter"),
)
_GOES_WITH = {
    "layer": ("fields",),
    "fields_crs": ("fields",),
    "inward_buffer": ("fields",),
    "margin": ("fields",),
    "size": ("fields",),
    "id_column": ("fields", "windows"),
    "overlap": ("grid",),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The resources that the user asked for. A value of None is chosen automatically."""

    concurrency: int | None
    processes: int | None
    memory_bytes: int | None
    dask: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class WindowSource:
    """Where a job's windows come from. At most one of `fields`, `rectangles` and `grid` is set."""

    fields: Any
    rectangles: Any
    """`fields` and `rectangles` are each a URI, a value in memory or None."""
    grid: tuple[int, int] | None
    id_column: str | None
    layer: str | None
    fields_crs: Any
    inward_buffer_m: float
    rule: Rule


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A validated job. Later stages read this rather than the raw Options."""

    stated: StatedOptions
    """The options as the user gave them, used only for the run record."""
    out: str | None
    selection: Selection
    keep: tuple[str, ...]
    """The columns of the fields, and the properties of the scenes, to copy into the results."""
    periods: Periods | None
    """None where each scene has rows of its own."""
    task: WindowTask[Any]
    windows: WindowSource
    s3: S3Options
    read_options: ReadOptions
    capacity: Capacity
    limit: Limit | None
    prices: Prices
    seed: int
    shard: tuple[int, int]
    max_missing: float
    overwrite: bool
    prune: bool
    verify: bool
    reconcile: bool
    probe_sidecars: bool | None

    @classmethod
    def from_options(cls, options: Options) -> "Job":
        """Return the job, or raise InputError naming the option at fault."""
        try:
            return _checked(options)
        except InputError as error:
            raise InputError(excerpt(str(error))) from error.__cause__

    def without_cache(self) -> "Job":
        """Return the job with the cache disabled, for commands that measure the cost of reads."""
        return replace(self, read_options=replace(self.read_options, cache=None))


def _checked(options: Options) -> Job:
    option_limits.check_sizes(options)
    _check_types(options)
    _check_window_options(options)
    located: dict[str, Any] = {
        name: normalise(value)
        for name in LOCATIONS
        if isinstance(value := getattr(options, name), str | os.PathLike)
    }
    options = replace(options, **located)
    rule = _rule(options)
    statistics = parsing.items(options.stats)
    task = task_of(
        options.task, TaskOptions(band_selection_of(options), statistics, rule, _weights(options))
    )
    start = parsing.moment("start", options.start)
    periods = Periods.parse(options.per, start and start.date())
    task = replace(
        task,
        composite=_composite(options, periods, task),
        margin_m=_margin(options, task),
        size=_size(options, task),
    )
    if task.spans_periods:
        task, periods = replace(task, steps=periods), Periods("all", start and start.date())
    return Job(
        stated=stated_options(options),
        out=located.get("out"),
        selection=replace(_selection(options, task, located), needs_times=periods is not None),
        periods=periods,
        keep=parsing.items(options.keep),
        task=task,
        windows=_window_source(options, rule),
        s3=s3_options(options),
        read_options=_read_options(
            options, located.get("cache") if task.access == "pixels" else None
        ),
        capacity=_capacity(options),
        limit=_limit(options),
        prices=parsing.prices(options.prices),
        seed=parsing.whole_number("seed", options.seed, 0),
        shard=parsing.shard(options.shard),
        max_missing=parsing.number("max-missing", options.max_missing),
        overwrite=options.overwrite,
        prune=options.prune,
        verify=options.verify,
        reconcile=options.reconcile,
        probe_sidecars=options.probe_sidecars,
    )


def s3_options(options: Options) -> S3Options:
    return S3Options(
        profile=options.profile,
        endpoint_url=options.endpoint_url,
        region=options.region,
        anonymous=options.anonymous,
        requester_pays=options.requester_pays,
        server_side_encryption=options.server_side_encryption,
    )


def _check_types(options: Options) -> None:
    """Reject values of the wrong type, such as `overwrite = "no"`, which would count as true."""
    for field in fields(options):
        flag, value = flag_of(field.name), getattr(options, field.name)
        if is_switch(field) and value not in (True, False, None):
            raise InputError(f"{flag} must be true or false, not {value!r}")
        is_path = field.name in LOCATIONS and isinstance(value, os.PathLike)
        if field.name in _TEXT_OPTIONS and not (isinstance(value, str | None) or is_path):
            raise InputError(f"{flag} must be text, not {value!r}")
        if field.name in LOCATIONS and isinstance(value, str) and not value.strip():
            raise InputError(f"{flag} is empty; give a path or a URL")


def _check_window_options(options: Options) -> None:
    given = [name for name in ("fields", "windows", "grid") if getattr(options, name) is not None]
    if len(given) > 1:
        raise InputError(f"--{given[0]} and --{given[1]} exclude each other")
    for name, needed in _GOES_WITH.items():
        if getattr(options, name) and not set(needed) & set(given):
            raise InputError(f"{flag_of(name)} goes with {' or '.join(map(flag_of, needed))}")


def _selection(options: Options, task: WindowTask[Any], located: dict[str, str]) -> Selection:
    start = parsing.moment("start", options.start)
    stop = parsing.moment("end", options.end, inclusive_end=True)
    if start and stop and stop <= start:
        raise InputError("--end lies before --start")
    band_selection = task.band_selection
    # A condition alone does not say which assets are to be output.
    assets = (
        (*band_selection.assets, *band_selection.formula_assets)
        if band_selection.assets or band_selection.formulas
        else ()
    )
    return Selection(
        source=located.get("source"),
        manifest=options.manifest,
        require_manifest=options.require_manifest,
        stac=_stac_url(options),
        collections=parsing.items(options.collection),
        filter=None if options.filter is None else Condition.parse(options.filter),
        keep=parsing.items(options.keep),
        glob=options.glob,
        template=options.template,
        start=start,
        stop=stop,
        assets=tuple(dict.fromkeys(assets)),
        exclude=located.get("out"),
        allow_empty=options.allow_empty,
        # A catalogue's alternative URL for an asset in a requester-pays bucket usually needs a
        # login.
        prefer_s3=options.requester_pays,
    )


def _stac_url(options: Options) -> str | None:
    if options.collection is not None and not parsing.items(options.collection):
        raise InputError("--collection is empty; name a collection")
    if options.stac is None:
        if options.collection is not None and options.manifest is None:
            raise InputError("--collection goes with --stac or --manifest")
        return None
    url = options.stac.strip()
    try:
        usable = is_web(url) and urlsplit(url).hostname and urlsplit(url).port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(
            "--stac must be the HTTP(S) URL of a STAC API; give a file of Items as --manifest"
        )
    if not importlib.util.find_spec("pystac_client"):
        raise InputError("--stac needs pystac-client; install rasterbatch[stac]")
    return url


def _composite(
    options: Options, periods: Periods | None, task: WindowTask[Any]
) -> Composite | None:
    if task.spans_periods and options.fields is None:
        raise InputError("stacks need --fields, since only a field has a place on every scene")
    if periods is None:
        if options.composite is not None:
            raise InputError("--composite goes with --per, which names the period to combine")
        return "first" if task.spans_periods else None
    if options.fields is None:
        raise InputError("--per goes with --fields, since only a field has a place on every scene")
    if task.access != "pixels":
        raise InputError(
            "a function of (dataset, windows) reads one raster itself, so it cannot be combined "
            "with --per; write a function of one window"
        )
    # The median of two classes is no class.
    has_classes = "class_area" in map(str.lower, parsing.items(options.stats))
    default = "last" if has_classes else "median"
    composite: Composite = parsing.choice(
        "composite", options.composite or default, *get_args(Composite)
    )
    return composite


def _margin(options: Options, task: WindowTask[Any]) -> float:
    margin_m = parsing.number("margin", options.margin)
    if margin_m and task.grid_mode == "bands" and task.access == "pixels":
        raise InputError(
            "--margin widens the windows of chips and functions, and would not change statistics; "
            "near() in a formula sees beyond a field without it"
        )
    if margin_m > option_limits.MAX_MARGIN_M:
        raise InputError(f"--margin may be at most {option_limits.MAX_MARGIN_M:,} metres")
    return margin_m


def _size(options: Options, task: WindowTask[Any]) -> int | None:
    if options.size is None:
        return None
    if task.grid_mode == "bands" and task.access == "pixels":
        raise InputError("--size shapes chips, stacks and the windows of functions, not statistics")
    return parsing.whole_number("size", options.size, 1, option_limits.MAX_SIZE)


def _weights(options: Options) -> str | None:
    weights = options.weights
    if not isinstance(weights, str | os.PathLike | None) or weights == "":
        raise InputError(f"--weights must be a path, a URL or the word area, not {weights!r}")
    if weights is None:
        return None
    return "area" if str(weights).strip().lower() == "area" else normalise(weights)


def _rule(options: Options) -> Rule:
    rule: Rule = parsing.choice("rule", options.rule, "centre", "all-touched", "coverage")
    return rule


def _window_source(options: Options, rule: Rule) -> WindowSource:
    return WindowSource(
        fields=options.fields,
        rectangles=options.windows,
        grid=_grid(options),
        id_column=options.id_column,
        layer=options.layer,
        fields_crs=options.fields_crs,
        inward_buffer_m=parsing.number("inward-buffer", options.inward_buffer),
        rule=rule,
    )


def _grid(options: Options) -> tuple[int, int] | None:
    if options.grid is None:
        return None
    size = parsing.whole_number("grid", options.grid, 1, option_limits.MAX_PIXELS)
    overlap = parsing.whole_number("overlap", options.overlap, 0)
    if overlap >= size:
        raise InputError("--overlap must be smaller than --grid")
    return size, overlap


def _read_options(options: Options, cache: str | None) -> ReadOptions:
    if cache and (scheme(cache) or Path(cache).is_file()):
        raise InputError("--cache must be a local folder")
    return ReadOptions(
        reader=parsing.choice("reader", options.reader, "auto", "gdal"),
        partial_blocks=options.partial_blocks,
        cache=cache,
        cache_bytes=parsing.size_bytes("cache-size", options.cache_size),
    )


def _capacity(options: Options) -> Capacity:
    if options.memory is not None and not parsing.size_bytes("memory", options.memory):
        raise InputError("--memory must be more than 0")
    concurrency, processes, memory = options.concurrency, options.processes, options.memory
    if options.dask is not None and not importlib.util.find_spec("distributed"):
        raise InputError("--dask needs distributed; install rasterbatch[dask]")
    if processes is not None:
        processes = parsing.whole_number("processes", processes, 0, option_limits.MAX_PROCESSES)
    automatic = concurrency in ("auto", None)
    return Capacity(
        concurrency=None if automatic else parsing.whole_number("concurrency", concurrency, 1),
        processes=processes,
        memory_bytes=None if memory is None else parsing.size_bytes("memory", memory),
        dask=options.dask,
    )


def _limit(options: Options) -> Limit | None:
    requests, usd = options.max_requests, options.max_cost
    if requests is None and usd is None:
        return None
    return Limit(
        math.inf if requests is None else parsing.whole_number("max-requests", requests, 0),
        math.inf if usd is None else parsing.number("max-cost", usd),
    )
