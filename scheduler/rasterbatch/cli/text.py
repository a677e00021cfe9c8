"""Figures and tables as plain text."""

from collections.abc import Iterable, Mapping, Sequence

from rasterbatch.records.formatting import dollars, duration, number, size

__all__ = ["counts", "dollars", "duration", "number", "size", "table"]


def counts(numbers: Mapping[str, object], *, upper: bool = False) -> str:
    """Return the counts that are not zero, as in "3 GET, 1 LIST"."""
    return (
        ", ".join(f"{n:,} {name.upper() if upper else name}" for name, n in numbers.items() if n)
        or "none"
    )


def table(rows: Iterable[Sequence[object]]) -> str:
    """Return rows with their columns lined up."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
