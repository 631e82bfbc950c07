"""Tables as aligned plain text."""

from collections.abc import Sequence


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` with the first column aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )
