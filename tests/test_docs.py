import re
from dataclasses import fields
from pathlib import Path

import pytest

from preflight.fixes.writing import yaml_value
from preflight.plugins import load_checks
from preflight.records.keys import KEYS
from preflight.records.machine import Machine
from tests.support import run_preflight

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def rows(page):
    """The cells of each table row that starts with a name in backticks, by that name."""
    lines = (ROOT / "docs" / page).read_text(encoding="utf-8").splitlines()
    cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| `"))
    return {name: row[1:] for row in cells for name in re.findall(r"`([^`]+)`", row[0])}


def test_each_job_key_is_documented_with_its_default_and_meaning():
    documented = {key: row[1:] for key, row in rows("job-keys.md").items() if len(row) == 3}
    assert documented == {
        key: ["" if entry.default in (None, (), {}) else f"`{yaml_value(entry.default)}`", f"{entry.meaning}."]
        for key, entry in KEYS.items()
        if not key.startswith("measured.")
    }


def test_each_check_is_documented():
    assert {check.id for check in load_checks()} <= rows("checks.md").keys()


def test_each_machine_key_is_documented():
    assert {field.name for field in fields(Machine)} <= rows("machine-files.md").keys()


def test_the_architecture_page_names_each_package():
    packages = {f"preflight/{path.parent.name}/" for path in ROOT.glob("preflight/*/__init__.py")}
    assert packages == {name for name in rows("architecture.md") if re.fullmatch(r"preflight/\w+/", name)}


def test_the_readme_lists_each_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_shows_the_real_output():
    command, output = re.search(r"\$ preflight (.*?)\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S).groups()
    scenario = ROOT / "examples/scenarios/dataset-cache-six-ranks"
    assert run_preflight(*command.split(), cwd=scenario, env={"LC_ALL": "C.UTF-8"}, encoding="utf-8").stdout == output
