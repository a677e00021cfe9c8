"""Outcomes as Markdown and JSON."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import rasterio

from tests.benchmarks.contest import Outcome
from tests.benchmarks.measurement import SECONDS, Figures

_PACKAGES = ("rasterbatch", "rasterio", "async-geotiff", "exactextract", "rasterstats", "s3fs")


def machine() -> dict[str, str]:
    """Return the facts that a figure depends on besides the code."""
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "cores": str(os.cpu_count()),
        "architecture": platform.machine(),
        "Python": platform.python_version(),
        "GDAL": rasterio.__gdal_version__,
    } | {name: installed[name] for name in _PACKAGES if name in installed}


def markdown(outcome: Outcome) -> str:
    """Return a table of medians, with each contender's speed relative to each peer's."""
    rows = outcome.medians()
    peers = sorted(set(outcome.peers) & set(rows), key=lambda name: rows[name][SECONDS])
    speeds = {f"Speed vs {peer}": rows[peer][SECONDS] for peer in peers}
    if len(peers) > 1:
        best, *rest = speeds.items()
        speeds = dict([(f"{best[0]} (best)", best[1]), *rest])
    columns = [name for name in next(iter(rows.values()), {}) if name != SECONDS]
    cells = [["", "Runs", SECONDS, *speeds, *columns], ["---"]]
    cells[1] += ["---:"] * (len(cells[0]) - 1)
    for name, figures in rows.items():
        cells.append(
            [
                name,
                str(len(outcome.runs[name])),
                f"{figures[SECONDS]:.2f}",
                *(f"{seconds / figures[SECONDS]:.2f}x" for seconds in speeds.values()),
                *(_number(figures[column]) for column in columns),
            ]
        )
    blocks = [
        f"### {outcome.title}",
        _lines(cells) if rows else "",
        *outcome.notes,
        *(f"**FAILED, {name}:**\n```\n{text}\n```" for name, text in outcome.problems.items()),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def table(rows: Mapping[str, Figures]) -> str:
    """Return a table with one row of figures for each name."""
    columns = list(next(iter(rows.values())))
    body = [[name, *(_number(row[column]) for column in columns)] for name, row in rows.items()]
    return _lines([["", *columns], ["---", *["---:"] * len(columns)], *body])


def save_json(path: Path, settings: Mapping[str, object], outcomes: Sequence[Outcome]) -> None:
    contests = [asdict(outcome) | {"medians": outcome.medians()} for outcome in outcomes]
    document = {"machine": machine(), "settings": settings, "contests": contests}
    path.write_text(json.dumps(document, indent=2, default=str) + "\n")


def _lines(cells: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"
