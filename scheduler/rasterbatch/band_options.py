"""The options that choose bands and formulas, checked and turned into a BandSelection."""

from rasterbatch import option_limits, parsing
from rasterbatch.options import Options
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.pixels.formulas import Formula
from rasterbatch_workers.pixels.indices import INDICES
from rasterbatch_workers.pixels.selection import ALL_ASSETS, BandSelection

_CLASS_STATISTICS = ("majority", "mode", "minority", "variety", "unique", "histogram", "class_area")
_MAX_RESOLUTION_M = 10**7


def band_selection_of(options: Options) -> BandSelection:
    formulas, indices = _formulas(options.expr)
    where = _formula("where", options.where) if options.where is not None else None
    used = _assets_of(*formulas.values(), where)
    if "" in used and len(used) > 1:
        raise InputError(
            f"the formulas mix plain bands with the names {', '.join(sorted(used - {''}))}; write "
            "b4 for a band of a single object, and asset.b4 throughout for scenes"
        )

    def by_asset(flag: str) -> dict[str, float]:
        return {
            name or ALL_ASSETS: parsing.number(flag, value, signed=True, finite=flag != "nodata")
            for name, value in parsing.pairs(getattr(options, flag))
        }

    bands = (text.lower().removeprefix("b") for text in parsing.items(options.bands))
    numbers = (parsing.whole_number("bands", band, 1, option_limits.MAX_BAND) for band in bands)
    band_selection = BandSelection(
        bands=tuple(dict.fromkeys(numbers)),
        formulas=formulas,
        indices=indices,
        where=where,
        assets=parsing.items(options.assets),
        raw=options.raw,
        resolution_m=_resolution_m(options),
        resampling=_resampling(options),
        counts_classes=any(
            name.lower() in _CLASS_STATISTICS for name in parsing.items(options.stats)
        ),
        scale=by_asset("scale"),
        offset=by_asset("offset"),
        nodata=by_asset("nodata"),
    )
    option_limits.check_names(
        [
            *formulas,
            *used,
            *band_selection.assets,
            *band_selection.scale,
            *band_selection.offset,
            *band_selection.nodata,
        ]
    )
    return band_selection


def _resolution_m(options: Options) -> float | None:
    if options.resolution is None:
        return None
    metres = parsing.number("resolution", options.resolution, signed=True)
    if isinstance(options.resolution, bool) or not 0 < metres <= _MAX_RESOLUTION_M:
        raise InputError(
            f"--resolution must be above 0 and at most {_MAX_RESOLUTION_M:,} metres, "
            f"not {options.resolution!r}"
        )
    return metres


def _resampling(options: Options) -> str | None:
    if options.resolution is None:
        if options.resampling is not None:
            raise InputError("--resampling goes with --resolution")
        return None
    method = "nearest" if options.resampling is None else options.resampling
    return str(parsing.choice("resampling", method, "nearest", "average"))


def _formulas(expr: object) -> tuple[dict[str, Formula], tuple[str, ...]]:
    """Return the formulas of `--expr` by name, and the names that are known indices."""
    named: list[tuple[str, str]] = []
    indices: list[str] = []
    for name, text in parsing.pairs(expr):
        if name:
            named.append((name, text))
            continue
        words = parsing.items(str(text))
        if not words or any(word.lower() not in INDICES for word in words):
            raise InputError(
                f"give each --expr a name of its own, as in 'ndvi={text}', or name known indices: "
                + ", ".join(INDICES)
            )
        named += [(word, INDICES[word.lower()].formula) for word in words if word not in indices]
        indices += words
    formulas: dict[str, Formula] = {}
    for name, text in named:
        if name in formulas:
            raise InputError(f"give each --expr a name of its own; {name} is used twice")
        formulas[name] = _formula("expr", text)
    return formulas, tuple(dict.fromkeys(indices))


def _assets_of(*formulas: Formula | None) -> set[str]:
    """Return the assets that formulas name; "" stands for a plain band."""
    return {band.asset for formula in formulas if formula for band in formula.bands}


def _formula(flag: str, text: object) -> Formula:
    try:
        return Formula.parse(str(text))
    except InputError as error:
        raise InputError(f"--{flag}: {error}") from error
