"""The reference page names everything public. Run this file to print its option table anew."""

import sys
from dataclasses import fields
from pathlib import Path

import rasterbatch
from rasterbatch.cli import cli
from rasterbatch.options import Options, flag_of

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"


def option_table():
    commands = {name: cli.commands[name] for name in ("run", "plan", "tune")}
    commands |= cli.commands["manifest"].commands
    lines = ["| Option | Commands | Meaning |", "|---|---|---|"]
    for field in fields(Options):
        about = field.metadata
        usage = "SOURCE" if field.name == "source" else f"{flag_of(field.name)} {about['metavar']}"
        takers = [
            name
            for name, command in commands.items()
            if any(parameter.name == field.name for parameter in command.params)
        ]
        meaning = about["help"]
        if field.default and "Default" not in meaning:
            meaning += f" Default: {field.default}."
        where = "all" if len(takers) == len(commands) else ", ".join(takers)
        cells = (f"`{usage.strip()}`", where, meaning)
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def test_the_option_table_is_in_step_with_the_options():
    assert f"\n\n{option_table()}\n" in PAGE.read_text()


def test_every_command_and_public_name_is_there():
    names = [*(f"rasterbatch {name}" for name in cli.commands), *rasterbatch.__all__]

    assert [name for name in names if f"`{name}" not in PAGE.read_text()] == []


if __name__ == "__main__":
    sys.stdout.write(option_table())
