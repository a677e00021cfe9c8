"""Drawing the results with matplotlib, without touching pyplot or the user's settings."""

import math
import warnings
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import dates, font_manager, style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rasterbatch.results.series import (
    MAX_IDS,
    THIN_BELOW,
    Observations,
    Selection,
    Summary,
    check_panels,
)

_LABEL_CHARACTERS = 40
_BLUE, _ORANGE, _GREY = "#1f6fa8", "#d9730d", "#8a8a8a"
_THIN = f"thin: under {THIN_BELOW:.0%} of the field valid"
_GOOD_POINT: dict[str, Any] = {"color": _BLUE, "marker": "o", "markersize": 4}
_THIN_POINT: dict[str, Any] = {
    "color": _ORANGE,
    "marker": "o",
    "markersize": 4.5,
    "markerfacecolor": "white",
    "linestyle": "none",
}
_STYLE: Any = {
    # Ids are text, whatever `$` they hold.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "savefig.dpi": 150,
}


def draw(path: Path, selection: Selection) -> None:
    """Write the plot in the format that the ending of `path` names."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # An SVG file holds text, for which the viewer finds a font.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        labels = _Labels(any_glyph=path.suffix == ".svg")
        figure = Figure(layout="constrained")
        if selection.summaries:
            _draw_summaries(figure, selection, labels)
        elif selection.dated:
            _draw_each_field(figure, selection, labels)
        else:
            _draw_undated(figure, selection, labels)
        entries = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        if entries:
            place: Any = "outside lower center"
            figure.legend(entries.values(), entries, loc=place, ncols=5, frameon=False)
        figure.savefig(path)


class _Labels:
    """Makes users' text short and visible, spelling out the characters that cannot be drawn."""

    def __init__(self, *, any_glyph: bool) -> None:
        font = font_manager.get_font(font_manager.findfont(mpl.rcParams["font.sans-serif"][0]))
        self._glyphs = None if any_glyph else font.get_charmap()

    def __call__(self, text: str) -> str:
        shown = "".join(char if self._can_draw(char) else ascii(char)[1:-1] for char in text)
        half = _LABEL_CHARACTERS // 2
        return shown if len(shown) <= _LABEL_CHARACTERS else f"{shown[:half]}…{shown[1 - half :]}"

    def _can_draw(self, char: str) -> bool:
        return char.isprintable() and (self._glyphs is None or ord(char) in self._glyphs)


def _panels(figure: Figure, count: int, columns: int, height_inches: float) -> list[Axes]:
    check_panels(count)
    rows = math.ceil(count / columns)
    figure.set_size_inches(max(9, 4.2 * columns), max(4.2, height_inches * rows + 0.6))
    return [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _columns_for(count: int) -> int:
    return 1 if count <= 3 else 2 if count <= 8 else 3 if count <= 24 else 4


def _set_dates(panels: list[Axes], selection: Selection) -> None:
    """Give every panel the same span of dates."""
    spans = [each.date[~np.isnat(each.date)] for each in selection.quantities.values()]
    spans += [each.date for each in selection.summaries.values() if each]
    ends = [end for span in spans if len(span) for end in (span.min(), span.max())]
    first, last = dates.date2num([min(ends), max(ends)]) if ends else (0, 0)  # type: ignore[no-untyped-call]
    margin_days = 0.03 * (last - first) or 3
    for axes in panels:
        locator = dates.AutoDateLocator(minticks=3, maxticks=9)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        axes.set_xlim(first - margin_days, last + margin_days)


def _draw_each_field(figure: Figure, selection: Selection, labels: _Labels) -> None:
    """Draw a panel for each field and quantity. Those of one quantity share their scale."""
    fields, quantities = len(selection.ids), len(selection.quantities)
    columns = (
        quantities if fields > 1 and 1 < quantities <= 4 else _columns_for(fields * quantities)
    )
    panels = _panels(figure, fields * quantities, columns, 2.1)
    for number, (title, observations) in enumerate(selection.quantities.items()):
        for field, axes in enumerate(panels[number::quantities]):
            if field:
                axes.sharey(panels[number])
            own = observations.where((observations.field == field) & ~np.isnat(observations.date))
            _draw_series(axes, own.where(np.argsort(own.date)))
            axes.set(title=labels(selection.ids[field]), ylabel=labels(title))
    _set_dates(panels, selection)


def _draw_series(axes: Axes, series: Observations) -> None:
    known = ~np.isnan(series.value)
    good, thin = series.where(known & ~series.thin), series.where(known & series.thin)
    if len(good.value):
        axes.plot(good.date, good.value, label="observation", linewidth=1.3, **_GOOD_POINT)
    if not np.isnan(good.spread).all():
        bounds = good.date, good.value - good.spread, good.value + good.spread
        label = "± 1 standard deviation of the pixels"
        if len(good.value) > 1:
            axes.fill_between(*bounds, color=_BLUE, alpha=0.18, linewidth=0, label=label)
        else:
            axes.vlines(*bounds, color=_BLUE, alpha=0.18, linewidth=8, label=label)
    if len(thin.value):
        bounds = thin.date, thin.value - thin.spread, thin.value + thin.spread
        axes.vlines(*bounds, color=_ORANGE, alpha=0.35, linewidth=1)
        axes.plot(thin.date, thin.value, label=_THIN, **_THIN_POINT)
    _mark_gaps(axes, series.date[~known])


def _mark_gaps(axes: Axes, when: Any) -> None:
    if len(when):
        heights, along_the_axis = np.full(len(when), 0.03), axes.get_xaxis_transform()
        axes.plot(when, heights, "|", color=_GREY, transform=along_the_axis, label="no value")


def _draw_summaries(figure: Figure, selection: Selection, labels: _Labels) -> None:
    """Draw each quantity over all fields, above the share of the fields that were seen."""
    count, fields = len(selection.summaries), len(selection.ids)
    columns = 1 if count <= 2 else max(2, _columns_for(count))
    rows = math.ceil(count / columns)
    figure.set_size_inches(max(9, 4.8 * columns), max(5, 3.2 * rows + 0.6))
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[4, 1] * rows)
    for number, (title, summary) in enumerate(selection.summaries.items()):
        row, column = divmod(number, columns)
        axes, below = (figure.add_subplot(grid[2 * row + n, column]) for n in (0, 1))
        axes.set(title=f"{fields:,} fields", ylabel=labels(title))
        axes.tick_params(labelbottom=False)
        below.set(ylabel="fields seen", ylim=(0, 1), yticks=(0, 1))
        below.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        if summary:
            _draw_summary(axes, below, summary)
    _set_dates(figure.axes, selection)
    for axes in figure.axes[::2]:
        axes.xaxis.get_offset_text().set_visible(False)


def _draw_summary(axes: Axes, below: Axes, summary: Summary) -> None:
    known = ~np.isnan(summary.mean)
    good, thin = known & ~summary.thin, known & summary.thin
    if good.any():
        when, (p10, p25, p75, p90) = summary.date[good], summary.percentiles[good].T
        axes.plot(when, summary.mean[good], label="mean of the fields", **_GOOD_POINT)
        shade, width = (axes.fill_between, 0) if good.sum() > 1 else (axes.vlines, 10)
        for low, high, alpha, label in (p25, p75, 0.25, "half"), (p10, p90, 0.12, "80%"):
            shade(when, low, high, color=_BLUE, alpha=alpha, lw=width, label=f"middle {label}")
    if thin.any():
        label = "thin: most fields not seen"
        axes.plot(summary.date[thin], summary.mean[thin], label=label, **_THIN_POINT)
    _mark_gaps(axes, summary.date[~known])
    colours = np.where(summary.thin, _ORANGE, _BLUE).tolist()
    below.vlines(summary.date, 0, summary.seen_share, colors=colours, linewidth=2.5)


def _draw_undated(figure: Figure, selection: Selection, labels: _Labels) -> None:
    """Draw a line for each field, or a histogram if there are many."""
    count, fields = len(selection.quantities), len(selection.ids)
    height_inches = 0.22 * fields + 1 if fields <= MAX_IDS else 3
    panels = _panels(figure, count, min(count, 3), height_inches)
    for number, (title, observations) in enumerate(selection.quantities.items()):
        axes, known = panels[number], observations.where(~np.isnan(observations.value))
        good, thin = known.where(~known.thin), known.where(known.thin)
        axes.set_xlabel(labels(title))
        if fields > MAX_IDS:
            _draw_histogram(axes, good, thin)
            axes.set_title(f"{fields:,} fields")
            continue
        spread = "" if np.isnan(known.spread).all() else " ± 1 standard deviation of the pixels"
        points = _GOOD_POINT | {"linestyle": "none"}
        for each, label, look in (good, f"value{spread}", points), (thin, _THIN, _THIN_POINT):
            if len(each.value):
                axes.errorbar(each.value, each.field, xerr=each.spread, label=label, **look)
        axes.set_yticks(range(fields), list(map(labels, selection.ids)))
        axes.tick_params(labelleft=number % 3 == 0)
        axes.set_ylim(fields - 0.5, -0.5)


def _draw_histogram(axes: Axes, good: Observations, thin: Observations) -> None:
    values, names = [good.value, thin.value], ["observations", _THIN if len(thin.value) else ""]
    axes.hist(values, 40, stacked=True, color=[_BLUE, _ORANGE], label=names, rwidth=0.9)
    axes.set_ylabel("observations")
    if len(good.value):
        mean, spread = good.value.mean(), good.value.std()
        axes.axvline(mean, color="black", linewidth=1, label="their mean")
        label = "± 1 standard deviation"
        axes.axvspan(mean - spread, mean + spread, color=_BLUE, alpha=0.12, zorder=0, label=label)
