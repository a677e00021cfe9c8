"""A run as one HTML page that needs no script and no network."""

import jinja2

from rasterbatch.records import charts, formatting
from rasterbatch.records.totals import Total
from rasterbatch.results.quality import Quality
from rasterbatch.results.series import THIN_BELOW
from rasterbatch_workers.core.meter import KINDS


def render(run: Total, quality: Quality | str | None) -> str:
    """Return the page. `quality` is text if the results could not be read, and says why."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("dollars", "duration", "number", "percent", "size"):
        environment.filters[name] = getattr(formatting, name)
    days = quality.days if isinstance(quality, Quality) else []
    page = environment.get_template("report.html.jinja").render(
        run=run,
        kinds=KINDS,
        charts=charts.over_time(run["timeline"]),
        quality=quality,
        calendar=charts.calendar([day.date for day in days]),
        thin_below=THIN_BELOW,
    )
    # A local file name that is not UTF-8 arrives with lone surrogates.
    return page.encode(errors="backslashreplace").decode()
