import os

import pytest

from preflight.records.units import GiB
from tests.machine.trees import WSL_KERNEL, plant, probed

CONFIG = "[wsl2]\r\nmemory=16GB\r\n"
ON_PATH = {"PATH": "/usr/bin:/mnt/c/Users/Jo Ann/AppData/Local/Microsoft/WindowsApps"}


def wsl_of(root, files, env=None):
    return probed(root, {"proc/sys/kernel/osrelease": WSL_KERNEL, **files}, env).wsl


@pytest.mark.parametrize(
    ("kernel", "files", "env", "version"),
    [
        ("4.19.128-microsoft-standard", {}, {}, 2),
        ("4.4.0-19041-Microsoft", {"run/WSL": {}}, {}, 1),
        ("6.8.0-custom", {"proc/sys/fs/binfmt_misc/WSLInterop-late": ""}, {}, 2),
        ("6.8.0-custom", {}, {"WSL_DISTRO_NAME": "Ubuntu"}, 2),
        ("5.15.0-microsoft-azure", {}, {}, None),
    ],
)
def test_detection(tmp_path, kernel, files, env, version):
    wsl = wsl_of(tmp_path, {"proc/sys/kernel/osrelease": kernel, **files}, env)
    assert (wsl and wsl.version) == version


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_only_persons_profile_is_read(tmp_path, encoding):
    users = {"me/.wslconfig": CONFIG.encode(encoding), "Public": {}, "Default/.wslconfig": "x", "desktop.ini": ""}
    wsl = wsl_of(tmp_path, {"mnt/c/Users": users})
    assert (wsl.config, wsl.config_path) == (CONFIG, "/mnt/c/Users/me/.wslconfig")


def test_path_tells_several_profiles_apart(tmp_path):
    files = {"mnt/c/Users": {"Jo Ann/.wslconfig": CONFIG, "other/.wslconfig": "x"}}
    assert wsl_of(tmp_path, files, ON_PATH).config == CONFIG
    assert "several" in wsl_of(tmp_path, files).config_unknown


def test_drives_that_were_moved(tmp_path):
    files = {"etc/wsl.conf": "[automount]\nroot = /win/\n", "win/c/Users/me/.wslconfig": CONFIG}
    assert wsl_of(tmp_path, files).config == CONFIG


def test_no_drive_is_not_the_same_as_no_file(tmp_path):
    assert wsl_of(tmp_path, {}).config_unknown
    wsl = wsl_of(tmp_path, {"mnt/c/Users/me": {}})
    assert (wsl.config, wsl.config_unknown, wsl.misplaced) == (None, None, ())


def test_files_that_wsl_never_reads(tmp_path):
    files = dict.fromkeys(["mnt/c/Users/me/.wslconfig.txt", "home/.wslconfig", "etc/wsl.conf"], CONFIG)
    misplaced = ("/mnt/c/Users/me/.wslconfig.txt", str(tmp_path / "home/.wslconfig"), "/etc/wsl.conf")
    assert wsl_of(tmp_path, files).misplaced == misplaced


@pytest.mark.parametrize(("written", "edited"), [(900, False), (1100, True)])
def test_an_edit_since_the_boot(tmp_path, written, edited):
    plant(tmp_path, {"mnt/c/Users/me/.wslconfig": CONFIG})
    os.utime(tmp_path / "mnt/c/Users/me/.wslconfig", (written, written))
    assert wsl_of(tmp_path, {"proc/stat": "cpu 1 2 3\nbtime 1000\n"}).edited_since_boot is edited


@pytest.mark.parametrize(("script", "size"), [(rf"printf '{32 * GiB}\r\n'", 32 * GiB), ("echo denied; exit 1", None)])
def test_windows_is_asked_for_its_ram(tmp_path, script, size):
    plant(tmp_path, {"bin/powershell.exe": f"#!/bin/sh\n{script}\n"})
    (tmp_path / "bin/powershell.exe").chmod(0o755)
    assert wsl_of(tmp_path, {"mnt/c/Users/me/.wslconfig": CONFIG}, {"PATH": str(tmp_path / "bin")}).host_memory == size


def test_windows_answer_is_kept_for_one_boot_and_a_bad_cache_is_harmless(tmp_path):
    def ram(answer, boot, cache=tmp_path / "cache"):
        plant(tmp_path, {"bin/powershell.exe": f"#!/bin/sh\necho {answer * GiB}\n"})
        (tmp_path / "bin/powershell.exe").chmod(0o755)
        files = {"mnt/c/Users/me/.wslconfig": CONFIG, "proc/sys/kernel/random/boot_id": boot}
        return wsl_of(tmp_path, files, {"PATH": str(tmp_path / "bin"), "XDG_CACHE_HOME": str(cache)}).host_memory // GiB

    assert [ram(32, "first"), ram(64, "first"), ram(64, "second")] == [32, 32, 64]
    (tmp_path / "cache/preflight/windows-ram").write_bytes(b"\xff\x00 second")
    assert ram(48, "second") == 48
    assert ram(24, "second", cache=tmp_path / "bin/powershell.exe/unwritable") == 24
