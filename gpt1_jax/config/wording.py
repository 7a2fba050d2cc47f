"""Words that messages share."""

from collections.abc import Sequence


def counted(count: int, noun: str, plural: str = "") -> str:
    """As in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def listed(things: Sequence[object], most: int = 3) -> str:
    """As in "a, b, c and 12 more"."""
    rest = f" and {len(things) - most:,} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + rest


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def duration(seconds: float) -> str:
    """As in "40 s", "12 min" and "3.5 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
