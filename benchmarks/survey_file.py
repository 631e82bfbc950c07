"""The CSV file in which the survey records its timings."""

import csv
import platform
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax

import jaxinfo

SURVEY_PATH = Path(__file__).parent / "results" / "survey.csv"
FIELD_NAMES = (
    "feature",
    "size",
    "mode",  # eager, jit, vmap or grad
    "seconds",
    "first_call_seconds",
    "peer",
    "peer_seconds",  # empty if the peer is not installed or lacks the mode
    "error",
    "device",
    "jaxinfo_version",
    "jax_version",
    "python_version",
)


def get_environment_fields() -> dict[str, str]:
    return {
        "device": jax.devices()[0].device_kind,
        "jaxinfo_version": jaxinfo.__version__,
        "jax_version": jax.__version__,
        "python_version": platform.python_version(),
    }


def replace_feature_rows(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Write `rows` to `path` atomically, and keep the existing rows of all other features."""
    rows = [{**row, **get_environment_fields()} for row in rows]
    if path.exists():
        features = {row["feature"] for row in rows}
        with path.open(newline="", encoding="utf-8") as file:
            rows += [row for row in csv.DictReader(file) if row["feature"] not in features]
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, FIELD_NAMES, lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: row["feature"]))
    temporary_path.replace(path)
