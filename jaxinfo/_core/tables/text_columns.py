"""Recognizing columns of numbers or dates that a file reader left as text."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jaxtyping import Int

MAX_LABEL_LEVELS = 10  # a column with at most this many distinct values is a label column
_SAMPLED_LEVELS = 500

# These patterns only classify a column. NumPy parses it.
_NUMBER = re.compile(r"[-+−(<>]?\s?[$€£¥]?\s?-?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%$€£¥)]?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d{4}[-/]\d\d|\d{4}-?[QW]\d\d?|\d\d?:\d\d(:[\d.]+)?"
    rf"|(\d\d?[-\s]?)?{_MONTH}[-\s]?(\d\d?,?\s)?\d{{2,4}})([T\s].*)?",
    re.IGNORECASE,
)


class UnparsableCellError(ValueError):
    """A column of numbers or dates has a cell that is neither."""


def max_class_count(row_count: int) -> int:
    """Return the most distinct integers that are read as class labels among `row_count` rows."""
    return max(math.isqrt(row_count) // 2, min(row_count // 2, MAX_LABEL_LEVELS), 1)


def parse_text_levels(
    levels: Sequence[Any], codes: Int[np.ndarray, " rows"], get_row_label: Callable[[int], Any]
) -> np.ndarray | None:
    """Parse the column `levels[codes]` if most of its many distinct values are numbers or dates.

    Returns:
        The value of each row, or None for a column of labels.

    Raises:
        UnparsableCellError: a cell cannot be parsed. The message continues a sentence whose
            subject is the column, and names the cell's row by `get_row_label`.
    """
    if len(levels) <= max(MAX_LABEL_LEVELS, max_class_count(len(codes))):
        return None
    sample = [str(level).strip() for level in levels[:: 1 + len(levels) // _SAMPLED_LEVELS]]
    number_count, date_count = (sum(map(bool, map(p.fullmatch, sample))) for p in (_NUMBER, _DATE))
    if 2 * max(number_count, date_count) <= len(sample):
        return None
    texts = [str(level).strip() for level in levels]
    dtypes = ["datetime64"] if date_count >= number_count else ["int64", "float64"]
    if (values := cast_text(texts, dtypes)) is not None:
        # float64 would merge long identifiers.
        is_long = values.dtype == float and all(map(str.isdecimal, texts))
        return (np.array(list(map(int, texts)), object) if is_long else values)[codes]
    row = next(i for i, code in enumerate(codes) if cast_text([texts[code]], dtypes) is None)
    kind, options = (
        ("number", '`na_values="?"`, `decimal=","` or `thousands=","`')
        if len(dtypes) > 1
        else ("ISO date", '`na_values="?"`, `parse_dates` or `date_format`')
    )
    raise UnparsableCellError(
        f"has {levels[codes[row]]!r} at row {get_row_label(row)!r}, which is no {kind}, "
        "although most cells look like one. Set the file reader's options, such as "
        f"{options} in pandas"
    )


def cast_text(texts: list[str], dtypes: list[str]) -> np.ndarray | None:
    for dtype in dtypes:
        # NumPy warns when it converts a time zone offset to UTC.
        with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
            return np.array(texts, dtype)
    return None
