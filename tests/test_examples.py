"""Every example runs, and every block of Python in the manual prints what the manual says."""

import json
import re
from pathlib import Path

import pytest

from tests.scripts import run_example, run_forked, run_page

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
IN_PROCESS_PAGES = "losses", "adding-a-family"  # test_recipes.py runs and checks these
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if PYTHON_BLOCK.search(page.read_text("utf-8")) and page.stem not in IN_PROCESS_PAGES
]
DOWNLOADING = "explain_photo", "explain_text", "quantise_gpt2"
# These run for longer than they compile, so light optimization saves time.
COMPUTE_BOUND = "distil", "quantise_gpt2", "spline_flow"
EXAMPLES = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.download] * (path.stem in DOWNLOADING))
    for path in sorted(ROOT.glob("examples/*.py"))
]


def extract_code(text):
    """Return the Python blocks of a page, each at its original line numbers."""
    code = ""
    for block in PYTHON_BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


def extract_expected_outputs(text):
    """Return [line number, output] for each `print`: its comment, or else the next text block."""
    lines, outputs = text.split("\n"), []
    for line_number, line in enumerate(extract_code(text).split("\n"), 1):
        if re.match(r"\s*print\(", line):
            remainder = "\n".join(lines[line_number:])
            match = re.search(r"  # (.*)", line) or re.search(r"(?s)```text\n(.*?)\n```", remainder)
            outputs.append([line_number, match[1]])
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_example_saves_its_figure(example, tmp_path):
    run_forked(run_example, example, directory=tmp_path, optimize=example.stem in COMPUTE_BOUND)
    assert (tmp_path / f"{example.stem}.png").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page_prints_documented_values(page, tmp_path):
    text = page.read_text("utf-8")
    stdout = run_forked(run_page, extract_code(text), page.name, directory=tmp_path)
    assert list(map(json.loads, stdout.splitlines())) == extract_expected_outputs(text)
