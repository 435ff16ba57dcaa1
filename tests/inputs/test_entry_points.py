import zipfile
from importlib import metadata

import pytest

from preflight.inputs.entry_points import entry_points


@pytest.mark.parametrize("group", ["preflight.checks", "console_scripts", "pytest11"])
def test_it_agrees_with_the_standard_library(group):
    assert set(entry_points(group)) == {(entry.name, entry.module) for entry in metadata.entry_points(group=group)}


def test_the_first_copy_of_a_package_on_the_path_wins(tmp_path, monkeypatch):
    for version in (1, 2):
        info = tmp_path / str(version) / f"site_checks-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "entry_points.txt").write_text(f"[ours]\n# old = x\nsite = site.v{version}:main [gpu]\n[b]\nc = d\n")
        monkeypatch.syspath_prepend(info.parent)
    assert entry_points("ours") == [("site", "site.v2")]


def test_a_zip_archive_on_the_path_is_searched(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("zipped-1.dist-info/METADATA", "Name: zipped\nVersion: 1\n")
        archive.writestr("zipped-1.dist-info/entry_points.txt", "[preflight.checks]\nzipped = zipped\n")
    monkeypatch.syspath_prepend(tmp_path / "app.zip")
    assert {("zipped", "zipped"), ("builtin", "preflight_checks")} <= set(entry_points("preflight.checks"))
