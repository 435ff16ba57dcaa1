import os
import subprocess
import sys

import pytest

from preflight.runner.supervisor import PATH_KEEPER, SITE

SOURCE = """
import os, sys
print(getattr(sys.modules.get("sitecustomize"), "KEPT", "")[:9], "/lib-of-mine" in sys.path, "" in sys.path,
      os.environ["PYTHONPATH"].endswith("/lib-of-mine"), *sys.argv[1:])
"""


@pytest.mark.parametrize(("options", "has_own_folder"), [("-E", True), ("-W ignore -uI", sys.version_info < (3, 11))])
def test_it_is_watched_and_still_ignores_the_users_variables(options, has_own_folder):
    env = os.environ | {"LD_PRELOAD": PATH_KEEPER, "PREFLIGHT_SITE": SITE, "PYTHONPATH": "/lib-of-mine"}
    said = subprocess.check_output([sys.executable, *options.split(), "-c", SOURCE, "-I"], env=env, text=True)
    assert said.split()[1:] == ["False", str(has_own_folder), "True", "-I"]
    assert said.startswith("PREFLIGHT")
