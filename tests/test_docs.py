"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


# The others show lines to add to a training script.
@pytest.mark.parametrize("name", ["codecs", "collectives", "hashing", "reductions", "sparse"])
def test_examples_run(name):
    code = examples(ROOT / "docs" / f"{name}.md")
    assert "tw." in code
    exec(code, {})


def test_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
