"""The manual's code runs, what it points to exists, and every public name is documented."""

import ast
import os
import re

import pytest
from support import manual, reference
from support.frameworks import launch
from support.manual import PAGES, ROOT

import thinwire as tw


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def standalone(page):
    return [code for code in manual.snippets(page) if not manual.needs_a_script(code)]


@each_page([page for page in PAGES if standalone(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in standalone(page):
        manual.run(code, names)


@pytest.mark.torchft
def test_lines_for_a_training_script_compress_its_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    snippets = [code for page in PAGES for code in manual.snippets(page)]
    snippets = list(filter(manual.needs_a_script, snippets))
    assert len(snippets) >= 7

    def check(folder):
        os.chdir(folder)
        for code in snippets:
            try:
                manual.run_in_a_script(code, folder)
            except Exception as error:
                raise AssertionError(f"in the snippet\n{code}") from error

    launch(check, 2, tmp_path)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page(PAGES)
def test_the_files_and_commands_that_a_page_names_exist(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    code = "\n".join([*manual.blocks(page, "sh"), *re.findall(r"`([^`\n]+)`", text)])
    for path in re.findall(r"(?<![\w/.])\w+/[\w/-]+\.(?:py|json)\b", code):
        assert (ROOT / path).exists() or (ROOT / "src/thinwire" / path).exists(), path
    for module in re.findall(r"-m benchmarks\.(\w+)", code):
        path = ROOT / "benchmarks" / module
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module
    for target in re.findall(r"^make ([\w-]+)", code, re.M):
        assert re.search(rf"^([\w-]+ )*{target}( [\w-]+)*:", makefile, re.M), target
    for name in re.findall(r"\btw\.(\w+)", code):
        assert name in tw.__all__


def test_every_public_name_and_method_has_a_docstring():
    missing = []
    for name, value in reference.public_objects():
        # A dataclass without one is given its signature.
        if not value.__doc__ or value.__doc__.startswith(f"{value.__name__}("):
            missing.append(name)
        for member, found in reference.members(value):
            if not any(each.__doc__ for each in found):
                missing.append(f"{name}.{member}")
    assert not missing, ", ".join(sorted(missing))


@pytest.mark.parametrize(
    "name", ["accelerate", "lightning", "lightning_events", "pytorch_lightning", "transformers"]
)
def test_the_integrations_have_docstrings(name):
    """Read as text, since the frameworks take seconds to import."""
    for node in ast.walk(ast.parse((ROOT / f"src/thinwire/integrations/{name}.py").read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            assert ast.get_docstring(node), node.name


@pytest.mark.torchft
def test_the_reference_is_current():
    pytest.importorskip("torchft")
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "run `make reference`"
