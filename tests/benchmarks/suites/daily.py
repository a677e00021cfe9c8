"""What a daily run costs once its output folder is a year old."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from tests.benchmarks import report
from tests.benchmarks.contest import OUT, Contender, Contest, Setup
from tests.benchmarks.daily_runs import DELIVERIES_A_DAY, FIELDS

_LAST_DAYS = 16
_VARIANTS = {
    "fixed": "one raster a day",
    "changing": "one raster a day, with one field added and one removed",
    "deliveries": f"{DELIVERIES_A_DAY} small objects a day, each for one field",
}


def year(setup: Setup) -> Iterator[Contest]:
    """Workloads fixed, changing, deliveries: 365 daily runs into one output folder on S3."""
    days = setup.scaled(365, least=3)
    for name in setup.wanted(_VARIANTS):
        command = [sys.executable, "-m", "tests.benchmarks.daily_runs", name, str(days), OUT]
        yield Contest(
            title=f"{name}: {days} days, {FIELDS:,} fields, {_VARIANTS[name]}",
            contenders=[Contender("all days", command)],
            check=_early_and_late,
        )


def _early_and_late(outputs: Mapping[str, Path]) -> str:
    """Return a table of the second day and the mean of the last days, some of which merge files."""
    [path] = outputs.values()
    _, second, *later = json.loads(path.read_text())
    last = later[-_LAST_DAYS:]
    mean = {column: fmean(day[column] for day in last) for column in second}
    return report.table({"day 2": second, f"mean of the last {len(last)} days": mean})
