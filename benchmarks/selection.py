"""The selection of rows by parts of their names."""

from collections.abc import Collection, Sequence


def select_names(names: Collection[str], parts: Sequence[str]) -> list[str]:
    """Return the `names` that contain any of `parts`, or all of them if `parts` is empty."""
    for part in parts:
        if not any(part in name for name in names):
            raise SystemExit(f"No name contains {part!r}. The names are: {', '.join(names)}")
    return [name for name in names if not parts or any(part in name for part in parts)]
