"""Formatting GDAL settings for a shell, a dotenv file, a Dockerfile or Kubernetes."""

import json
import re
import shlex
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

from rasterbatch_workers.core.errors import InputError

if TYPE_CHECKING:
    from rasterbatch.environment.settings import PlatformSettings

_CONFIG_MAP = """\
# Name this in each container: envFrom: [{configMapRef: {name: gdal-settings}}]
apiVersion: v1
kind: ConfigMap
metadata:
  name: gdal-settings
data:
"""


def _dotenv(name: str, value: str) -> str:
    # dotenv parsers agree on bare words and single quotes, but not on any escape sequence.
    if "'" in value or "\\" in value or "${" in value:
        raise InputError(f"{name}={value} cannot be written safely as dotenv; use another format")
    return f"{name}={shlex.quote(value)}"


def _dockerfile(name: str, value: str) -> str:
    escaped = re.sub(r'[\\"$]', r"\\\g<0>", value)
    return f'ENV {name}="{escaped}"'


FORMATS: dict[str, Callable[[str, str], str]] = {
    "shell": lambda name, value: f"export {name}={shlex.quote(value)}",
    "dotenv": _dotenv,
    "dockerfile": _dockerfile,
    "kubernetes": lambda name, value: f"{name}: {json.dumps(value)}",
}


def formatted(platform: "PlatformSettings", syntax: str) -> str:
    """Return the settings in one of FORMATS, with their explanations as comments."""
    paragraphs = []
    for setting in platform["settings"]:
        name, value = setting["name"], setting["value"]
        if not value.isprintable():
            raise InputError(f"the value of {name} holds a control character: {value!r}")
        comments = f"# {setting['does']}\n# Gives up: {setting['gives_up']}"
        paragraphs.append(f"{comments}\n{FORMATS[syntax](name, value)}")
    left_out = (f"# Not set: {name}. {why}" for name, why in platform["left_out"].items())
    text = "\n\n".join([*paragraphs, "\n".join(left_out)])
    return _CONFIG_MAP + textwrap.indent(text, "  ") if syntax == "kubernetes" else text
