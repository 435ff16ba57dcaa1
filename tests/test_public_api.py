import ast
import re
from pathlib import Path

import pytest

import preflight
from preflight.records.keys import SECTIONS

CHECKS = sorted((Path(__file__).parent.parent / "checks").rglob("*.py"))


def names_used(path):
    """Every dotted name under `preflight` that a file imports or reads."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def test_the_built_in_checks_use_only_public_names():
    used = {name for path in CHECKS for name in names_used(path) if name.startswith("preflight.")}
    assert "preflight.Result" in used
    assert used <= {f"preflight.{name}" for name in preflight.__all__}


@pytest.mark.parametrize("name", preflight.__all__)
def test_each_public_name_loads(name):
    assert getattr(preflight, name) is not None


def test_the_built_in_checks_read_only_what_the_manual_gives():
    manual = (Path(__file__).parent.parent / "docs/plugins.md").read_text(encoding="utf-8")
    sources = "".join(path.read_text(encoding="utf-8") for path in CHECKS)
    read = set(re.findall(r"\b(?:ctx|ctx\.sizes|ctx\.job|(?<![\w.\"`])job)\.([a-z_]+)", sources)) - set(SECTIONS)
    assert "capacity" in read
    assert [name for name in sorted(read) if not re.search(rf"[`.]{name}\b", manual)] == []
