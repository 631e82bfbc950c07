"""Numbers and rows for Markdown tables."""


def format_number(value: float, digit_count: int = 2) -> str:
    """Round to `digit_count` significant digits, or to an integer if that keeps more."""
    return f"{value:,.0f}" if value >= 10 ** (digit_count - 1) else f"{value:.{digit_count}g}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}×" if 0.1 <= ratio < 10 else f"{format_number(ratio)}×"


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
