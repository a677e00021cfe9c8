"""Checking for the optional libraries before any work is done."""

from importlib import import_module

from rasterbatch_workers.core.errors import InputError


def require(module: str, *, extra: str, purpose: str) -> None:
    """Import a module, or raise an InputError that names the extra which has it."""
    try:
        import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}; install it with: pip install 'rasterbatch[{extra}]'"
        ) from error
