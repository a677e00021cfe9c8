"""Flags and environment variables, made from the table of options."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from typing import Any

import click

from rasterbatch.jobfiles import load_job
from rasterbatch.options import Options, flag_of, is_switch
from rasterbatch_workers.core.startup import import_arrow, lean_imports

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
    "Each option can also be set in a --job file or as RASTERBATCH_<NAME>. A variable wins over "
    "the file, and a flag over both; --no-<name> turns a switch off."
)


class JobCommand(click.Command):
    """A command whose help lists its options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Options", *_TITLES.values())
        }
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                field = _FIELDS.get(parameter.name or "")
                group = field.metadata["group"] if field else ""
                flag = row[0].partition(" / --no-")[0]
                sections[_TITLES.get(group, "Options")].append((flag, row[1]))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class _Text(click.types.StringParamType):
    # Formulas hold spaces, so several in one variable are separated by semicolons.
    envvar_list_splitter = ";"


def _flag(field: "Field[Any]", text: str, *, from_environment: bool) -> click.Parameter:
    variable = f"RASTERBATCH_{field.name.upper()}" if from_environment else None
    if field.name == "source":
        return click.Argument(["source"], required=False, envvar=variable)
    flag = flag_of(field.name)
    if is_switch(field):
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, envvar=variable, help=text)
    if field.default and "Default" not in text:
        text += f" Default: {field.default}."
    return click.Option(
        [flag],
        type=_Text(),
        metavar=field.metadata["metavar"],
        multiple=field.metadata["repeats"],
        envvar=variable,
        help=text,
    )


def _merged(stated: dict[str, Any], job_file: str | None, own: Collection[str]) -> dict[str, Any]:
    """Return the job file's options, overridden by flags and environment variables."""
    given = {name: value for name, value in stated.items() if value not in (None, ())}
    stored = load_job(job_file, access=Options(**given)) if job_file else {}
    usable = stated.keys() - set(own)
    return {name: value for name, value in stored.items() if name in usable} | given


def job_command(*wanted: str, **own: str) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator that makes a command with flags for some of the job's options.

    `wanted` names options or groups of options. The decorated function receives their values as a
    dict, its first argument. `own` maps further options to their help texts. These mean something
    different here than for `run`, so they are never taken from the environment or a job file.
    """
    chosen = [
        field
        for name, field in _FIELDS.items()
        if name in wanted or name in own or field.metadata["group"] in wanted
    ]
    flags = [
        _flag(f, own.get(f.name, f.metadata["help"]), from_environment=f.name not in own)
        for f in chosen
    ]
    job_flag = click.Option(
        ["--job", "job_file"],
        metavar="FILE",
        envvar="RASTERBATCH_JOB",
        help="Take options from a TOML file, or from a run's record.",
    )

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def call(job_file: str | None, **given: Any) -> None:
            import_arrow()
            options = _merged({f.name: given.pop(f.name) for f in chosen}, job_file, own)
            # A user's function may need the libraries that `lean_imports` blocks.
            has_function = ":" in str(options.get("task"))
            with contextlib.nullcontext() if has_function else lean_imports():
                function(options, **given)

        return click.command(cls=JobCommand, params=[*flags, job_flag], epilog=_EPILOG)(call)

    return decorate
