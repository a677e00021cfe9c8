"""Choosing one of the layers of a fields file."""

from collections.abc import Sequence

from rasterbatch_workers.core.errors import InputError


def choose_layer(names: Sequence[str], wanted: str | None) -> str:
    """Return the name that `wanted` stands for, or the only name if none is wanted."""
    if not names:
        raise InputError("it has no layer with geometry; export the fields again")
    listed = ", ".join(names)
    if wanted is None:
        if len(names) > 1:
            raise InputError(
                f"it has {len(names)} layers with geometry ({listed}); choose one with --layer"
            )
        return names[0]
    if wanted in names:
        return wanted
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    if len(alike) != 1:
        raise InputError(f"it has no layer named {wanted!r}; give --layer one of {listed}")
    return alike[0]


def refuse_layer(wanted: str | None) -> None:
    """Raise InputError if a layer was requested; for inputs that have no layers."""
    if wanted is not None:
        raise InputError(f"it has no layers, so none is named {wanted!r}; leave out --layer")
