"""Write `format<version>.pickle` with the package as it was at a Git revision.

    python -m tests.stored.write_fixtures 1 b10bce2    # on Python 3.11 and jax 0.10.2
    python -m tests.stored.write_fixtures 2 ec5203b    # likewise
    python -m tests.stored.write_fixtures 3 HEAD --convert

Besides the package's dependencies, this needs Flax, NumPyro and pandas. A fixture holds only
built-in and NumPy values: each object's pickle as bytes, beside what that revision read from it.
Never rewrite the fixture of a released format with a later revision.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).parent


def build_fixture(version):
    from flax import serialization

    import jaxinfo as ji
    from tests.stored import cases
    from tests.stored.public_fields import flatten_public_fields, get_leaves_by_name

    def record_object(value, **extras):
        fields = flatten_public_fields(value)
        return {
            "pickle": pickle.dumps(value),
            "type": type(value).__name__,
            "fields": fields,
        } | extras

    distributions, fits = {}, {}
    for name, (d, point) in cases.build_distributions(version).items():
        distributions[name] = record_object(
            d,
            point=point,
            log_prob=np.asarray(d.log_prob(point), np.float32),
            leaves=get_leaves_by_name(d),
            flax=serialization.to_bytes(d) if version >= 2 else None,
        )
    for name, (model, data, options) in cases.list_fits(version).items():
        result = cases.run_fit(model, data, options)
        assert np.all(result.converged), name
        errors = ji.standard_errors(result, data, **cases.select_summary_options(options))
        fits[name] = record_object(result, errors=get_leaves_by_name(errors))
    objects, opaque = cases.build_other_objects(version)
    return {
        "distributions": distributions,
        "fits": fits,
        "objects": {name: record_object(value) for name, value in objects.items()},
        "opaque": {name: {"pickle": pickle.dumps(value)} for name, value in opaque.items()},
        "flax state": serialization.to_bytes(objects["stream state"]),
    }


def convert_fixture(path):
    """Store the objects of an earlier fixture again, beside the same expected values."""
    fixture = pickle.loads(path.read_bytes())
    for section in ("distributions", "fits", "objects", "opaque"):
        for record in fixture[section].values():
            record["pickle"] = pickle.dumps(pickle.loads(record["pickle"]))
    return fixture


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("version", type=int)
    parser.add_argument("revision")
    parser.add_argument("--convert", action="store_true", help="reuse the last format's objects")
    arguments = parser.parse_args()
    command = ["git", "archive", arguments.revision, "jaxinfo"]
    archive = subprocess.check_output(command, cwd=DIRECTORY.parent.parent)
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        sys.path.insert(0, checkout)
        if arguments.convert:
            fixture = convert_fixture(DIRECTORY / f"format{arguments.version - 1}.pickle")
        else:
            fixture = build_fixture(arguments.version)
    (DIRECTORY / f"format{arguments.version}.pickle").write_bytes(pickle.dumps(fixture, 4))


if __name__ == "__main__":
    main()
