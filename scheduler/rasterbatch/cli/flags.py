"""Flags and environment variables, made from the table of options."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any

import click

from rasterbatch.jobfiles import load_job
from rasterbatch.options import Options
from rasterbatch_workers.startup import import_arrow, lean_imports

_TITLES = {
    "inputs": "Which objects",
    "windows": "Which windows (without these, each whole raster)",
    "task": "What to compute",
    "reading": "How to read",
    "limits": "Budget",
    "store": "S3",
    "run": "This run",
}
_FIELDS = {field.name: field for field in fields(Options)}
_EPILOG = (
    "Each option can also be set as RASTERBATCH_<NAME> or in a --job file; flags win over both."
)


class JobCommand(click.Command):
    """Lists its options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []} | {
            title: [] for title in _TITLES.values()
        }
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                field = _FIELDS.get(parameter.name or "")
                sections[
                    _TITLES.get(field.metadata["group"], "Options") if field else "Options"
                ].append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _flag(field: "Field[Any]", help_text: str | None) -> click.Parameter:
    about, variable = field.metadata, f"RASTERBATCH_{field.name.upper()}"
    if field.name == "source":
        return click.Argument(["source"], required=False, envvar=variable)
    name, text = f"--{field.name.replace('_', '-')}", help_text or about["help"]
    if field.default is False:
        return click.Option([name], is_flag=True, default=None, envvar=variable, help=text)
    shown = f" Default: {field.default}." if field.default and "Default" not in text else ""
    return click.Option(
        [name],
        type=_Text(),
        metavar=about["metavar"],
        multiple=about["repeats"],
        envvar=variable,
        help=text + shown,
    )


class _Text(click.types.StringParamType):
    # Formulas hold spaces, so several in one variable are separated by semicolons.
    envvar_list_splitter = ";"


def job_command(*wanted: str, **help_texts: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that gets the keywords of these groups and options as `options`.

    `help_texts` adds options, in words that suit the command.
    """
    chosen = [
        f
        for f in _FIELDS.values()
        if f.name in (*wanted, *help_texts) or f.metadata["group"] in wanted
    ]

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def call(job_file: str | None, **given: Any) -> None:
            stated = {field.name: given.pop(field.name) for field in chosen}
            stored = load_job(job_file) if job_file else {}
            if "out" in help_texts:
                stored.pop("out", None)  # In a job file it names the folder of results.
            options = {name: value for name, value in stored.items() if name in stated}
            options |= {name: value for name, value in stated.items() if value not in (None, ())}
            import_arrow()
            # A user's own function may well use what we do without.
            with contextlib.nullcontext() if ":" in options.get("task", "") else lean_imports():
                function(options, **given)

        job_file = click.Option(
            ["--job", "job_file"],
            metavar="FILE",
            envvar="RASTERBATCH_JOB",
            help="Take options from a TOML file, or from a run's record.",
        )
        parameters = [*(_flag(field, help_texts.get(field.name)) for field in chosen), job_file]
        return click.command(cls=JobCommand, params=parameters, epilog=_EPILOG)(call)

    return decorate
