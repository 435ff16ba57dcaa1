import re
import runpy
from dataclasses import fields
from pathlib import Path

import pytest

import preflight
from preflight.records.machine import Machine

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def rows(page):
    """The names in backticks in the first cell of each table row."""
    cells = (line.split("|")[1] for line in text_of(f"docs/{page}").splitlines() if line.startswith("| `"))
    return {name for cell in cells for name in re.findall(r"`([^`]+)`", cell)}


@pytest.mark.parametrize("page", ["checks.md", "job-keys.md", "machine-files.md"])
def test_generated_tables_are_up_to_date(page):
    regenerated = runpy.run_path(str(ROOT / "docs/generate.py"))["regenerated"]
    text = text_of(f"docs/{page}")
    assert "<!-- generated: " in text
    assert regenerated(text) == text, "run python docs/generate.py"


def test_each_machine_key_is_documented():
    assert {field.name for field in fields(Machine)} <= rows("machine-files.md")


def test_each_public_name_is_documented():
    page = text_of("docs/plugins.md")
    assert [name for name in preflight.__all__ if not re.search(rf"[` ]{name}\b", page)] == []


def test_the_architecture_page_names_each_package():
    packages = {f"{path.parent.name}/" for path in ROOT.glob("preflight/*/__init__.py")}
    assert packages == {name for name in rows("architecture.md") if re.fullmatch(r"\w+/", name)} - {"checks/"}


def test_the_readme_lists_each_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in text_of("README.md")] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_plugin_guide_s_code_works():
    check, test = re.findall(r"```python\n(.*?)```", text_of("docs/plugins.md"), re.S)[:2]
    assert "assert" in test
    exec(check + test, {})
