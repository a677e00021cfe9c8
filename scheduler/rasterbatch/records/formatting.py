"""Formatting sizes, costs, numbers and durations, for the terminal and the HTML report."""


def size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size_bytes) < 1000:
            return f"{size_bytes:.0f} {unit}" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:,.1f} TB"


def dollars(usd: float) -> str:
    sign, amount = "-" if usd < 0 else "", abs(usd)
    return f"{sign}${amount:,.2f}" if amount >= 0.1 or not amount else f"{sign}${amount:.6f}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percent(share: float) -> str:
    """Return a share in whole percent, which is 0% or 100% only if it is exactly so."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    for unit, length_s in (("h", 3600), ("min", 60)):
        if abs(seconds) >= 2 * length_s:
            return f"{number(seconds / length_s)} {unit}"
    return f"{number(seconds * 1000)} ms" if 0 < abs(seconds) < 1 else f"{number(seconds)} s"
