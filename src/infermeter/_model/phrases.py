"""Numbers and lists as they stand in the sentences of a finding."""

from collections.abc import Sequence


def brief(value: float) -> str:
    """Three significant digits, or all before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def brief_time(ms: float) -> str:
    if ms < 999.5:
        return f"{brief(ms)} ms"
    return f"{ms / 1000:.2f} s" if ms < 120_000 else f"{ms / 60_000:,.0f} min"


def some(items: Sequence[str], separator: str = ", ", most: int = 5) -> str:
    """The first few, and how many more there are."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])
