"""Keeping a model of five steps off the Hugging Face Hub. Its one switch, HF_HUB_OFFLINE, would stop downloads too."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

MODULE = "huggingface_hub.hf_api"

# The methods of HfApi that change something on the Hub.
_CHANGING = ("create_", "upload_", "preupload_", "update_", "delete_", "move_", "super_squash_", "batch_bucket_")


def install() -> None:
    """Make the Hub's client skip every change, now or once the script imports it."""
    if MODULE in sys.modules:
        _disarm(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, _HubFinder())


class _HubFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == MODULE else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_disarm(module: ModuleType) -> None:
            execute(module)
            _disarm(module)

        loader.exec_module = execute_and_disarm
        return spec


def _disarm(module: ModuleType) -> None:
    def skip(api: Any, *arguments: Any, **options: Any) -> Any:
        outcome = _Skipped(api.endpoint)
        if not options.get("run_as_future"):
            return outcome
        future: Future[Any] = Future()
        future.set_result(outcome)
        return future

    def create_repo(api: Any, repo_id: str, *arguments: Any, **options: Any) -> Any:
        full_name = repo_id if "/" in repo_id else f"preflight/{repo_id}"
        return module.RepoUrl(f"{api.endpoint}/{full_name}", endpoint=api.endpoint)

    for name in dir(module.HfApi):
        if name.startswith(_CHANGING):
            setattr(module.HfApi, name, create_repo if name == "create_repo" else skip)
            if hasattr(module, name):  # the module's functions are methods of one instance
                setattr(module, name, getattr(module.api, name))


class _Skipped(str):
    """Stands for a commit, which is a string with a few more fields."""

    commit_url = commit_message = oid = ""
    pr_url = None
