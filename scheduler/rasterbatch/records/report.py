"""A run as one HTML page that needs no script and no network."""

import jinja2

from rasterbatch.records import charts, formatting
from rasterbatch.records.totals import Total
from rasterbatch_workers.core.meter import KINDS


def render(run: Total) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for figure in (formatting.dollars, formatting.duration, formatting.number, formatting.size):
        environment.filters[figure.__name__] = figure
    page = environment.get_template("report.html.jinja").render(
        run=run, kinds=KINDS, charts=charts.over_time(run["timeline"])
    )
    # A local file name that is not UTF-8 arrives with lone surrogates.
    return page.encode(errors="backslashreplace").decode()
