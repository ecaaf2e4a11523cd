"""Each layer imports only from those below it."""

import ast
from pathlib import Path

import thinwire

PACKAGE = Path(thinwire.__file__).parent
LAYERS = [
    "errors",
    "extras",
    "private_names",
    "_kernels",
    "arrays",
    "codecs",
    "collectives",
    "pytorch",
    "integrations",
    "harness",
    "cli",
]


def imported_layers(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package == "thinwire":
                    yield rest[0] if rest else "cli"  # the whole package is as high as its top


def test_imports_point_downward():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)
    for level, layer in enumerate(LAYERS):
        for source in (PACKAGE / layer).rglob("*.py"):
            assert not set(imported_layers(source)) & set(LAYERS[level + 1 :]), source
