"""The CSV file of `python -m benchmarks features`."""

import csv

import jax

from benchmarks.survey_file import replace_feature_rows


def test_partial_run_replaces_only_its_own_rows(tmp_path):
    path = tmp_path / "results" / "survey.csv"
    replace_feature_rows(path, [{"feature": "fit, weighted", "size": size} for size in (1, 2)])
    replace_feature_rows(path, [{"feature": "kl", "size": size} for size in (30, 4)])
    path.write_text(path.read_text("utf-8").replace(f",{jax.__version__},", ",0.1,"), "utf-8")
    replace_feature_rows(path, [{"feature": "fit, weighted", "size": 5}])
    rows = csv.DictReader(path.read_text("utf-8").splitlines())
    assert [(row["feature"], row["size"], row["jax_version"]) for row in rows] == [
        ("fit, weighted", "5", jax.__version__),
        ("kl", "30", "0.1"),
        ("kl", "4", "0.1"),
    ]
    assert list(path.parent.iterdir()) == [path]
