"""Where a model's size is looked for, from the surest place to the least sure."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from preflight.inputs import hub_cache
from preflight.inputs.files import locate, reason
from preflight.records.model import ModelSize, WeightsFile
from preflight.records.spec import Note
from preflight.records.units import count_text
from preflight.sizing.model import weights
from preflight.sizing.model.config import size_config
from preflight.sizing.model.shape import Unsized

AGREEMENT = 0.1  # a config describes a weights file when their counts are this close

_DENOISERS = ("unet", "transformer")  # the part of a diffusers pipeline that is trained


class Search:
    def __init__(self, folders: tuple[str, ...], env: dict[str, str], online: bool, is_counted: bool) -> None:
        self._folders, self._env, self._online, self._is_counted = folders, env, online, is_counted
        self._followed_adapter = False
        self.notes: list[Note] = []

    def model(self, path: str) -> ModelSize | None:
        place, said = locate(path, self._folders), len(self.notes)
        is_id = hub_cache.is_id(path) and not path.lower().endswith(weights.SUFFIXES)
        size = None
        if place:
            size = self._local(place)
        elif is_id:
            folder = hub_cache.cached_folder(path, self._env)
            size = self._local(folder) if folder else None
            if size and not size.guessed:
                del self.notes[said:]  # the job itself fetches the shards that a download left out
            size = size or (self._from_hub(path) if self._online else None)
        else:
            self._missing("model.path", path)
        if size is None or (size.guessed and not size.weights):
            from preflight.sizing.model.names import size_name

            named = size_name(path)
            size = named if named and not (size and named.guessed) else size
            if is_id and not place and size and not size.guessed:  # the table has made up for the cache and the Hub
                self.notes[said:] = [Note(note.text) for note in self.notes[said:]]
        self._explain(path, size, is_id and not place, is_explained=len(self.notes) > said)
        return size

    def checkpoint(self, path: str) -> WeightsFile | None:
        place = locate(path, self._folders)
        if place is None:
            self._missing("model.checkpoint", path)
            return None
        with self._noting():
            found = weights.size_folder(place, _names(place)) if os.path.isdir(place) else weights.size_file(place)
            if found is None:
                raise Unsized(f"{path} holds no weights that can be sized", "name the file in model.checkpoint")
            return found
        return None

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Unsized as problem:
            self.notes.append(Note(str(problem), problem.fix))

    def _missing(self, key: str, path: str) -> None:
        self.notes.append(Note(f"{path} does not exist yet", f"correct {key}, unless the job stages it"))

    def _explain(self, path: str, size: ModelSize | None, is_id: bool, is_explained: bool) -> None:
        ask = "add --online, " if is_id and not self._online else ""
        fix = "" if self._is_counted else f"{ask}point model.path at a folder with its config.json, or set model.params"
        if size is None:
            if not is_explained:
                problem = "is not on disk or in the built-in table" if is_id else "holds no config or weights we know"
                self.notes.append(Note(f"{path} {problem}", fix))
            return
        count = f"{count_text(size.parameters)} parameters"
        if size.guessed:
            self.notes.append(Note(f"{path}: {count} is a guess from {size.source}", fix))
        else:
            self.notes.append(Note(f"{path}: {count}, from {size.source}"))

    def _local(self, place: str) -> ModelSize | None:
        config = files = None
        if os.path.isdir(place):
            with self._noting():
                return self._folder(place, _names(place))
            return None
        folder, name = os.path.split(place)
        if name.endswith(".json") and not name.endswith(".index.json"):
            return self._config(place)
        with self._noting():
            files = weights.size_file(place)
        if files and os.path.isfile(beside := os.path.join(folder, "config.json")):
            said = len(self.notes)
            config = self._config(beside)
            del self.notes[said:]  # it may be another program's file
        return _combined(config if _agree(config, files) else None, files)

    def _folder(self, folder: str, names: set[str]) -> ModelSize | None:
        if "config.json" not in names:
            if "adapter_config.json" in names:
                return self._base_of(weights.read_json(os.path.join(folder, "adapter_config.json")))
            if "model_index.json" in names and (part := next((name for name in _DENOISERS if name in names), None)):
                self.notes.append(Note(f"{folder}: only its {part} is counted"))
                folder = os.path.join(folder, part)
                names = _names(folder)
        config = self._config(os.path.join(folder, "config.json")) if "config.json" in names else None
        files = None
        with self._noting():
            files = weights.size_folder(folder, names, counts=not config or config.approximate)
        return _combined(config, files)

    def _config(self, path: str) -> ModelSize | None:
        with self._noting():
            return _size_config(weights.read_json(path), path, "config.json")
        return None

    def _base_of(self, adapter: Mapping[str, Any]) -> ModelSize | None:
        base = adapter.get("base_model_name_or_path")
        if not isinstance(base, str) or not base or "\0" in base or self._followed_adapter:
            raise Unsized("adapter_config.json names no base model", "point model.path at the base model")
        self._followed_adapter = True
        size = self.model(base)
        return size and size._replace(source=f"its base model {base}")

    def _from_hub(self, model_id: str) -> ModelSize | None:
        from preflight.sizing.model.online import fetch_count, fetch_file

        with self._noting():
            config = fetch_file(model_id, "config.json")
            if config is None and (adapter := fetch_file(model_id, "adapter_config.json")):
                return self._base_of(adapter)
            size = _size_config(config, model_id, "the Hub's config.json") if config else None
            if size and not size.guessed:
                return size
            count = fetch_count(model_id)
            return _recounted(size, count, "the Hub's headers") if count else _combined(size, None)
        return None


def _names(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError as error:
        raise Unsized(f"{folder} cannot be read: {reason(error)}", "make it readable, or set model.params") from None


def _size_config(config: Mapping[str, Any], path: str, source: str) -> ModelSize | None:
    try:
        return size_config(config, source)
    except Unsized as problem:
        raise Unsized(f"{path}: {problem}", problem.fix) from None


def _is_close(size: ModelSize | None, count: int | None) -> bool:
    return bool(size and count and abs(size.parameters / count - 1) <= AGREEMENT)


def _agree(config: ModelSize | None, files: WeightsFile | None) -> bool:
    return _is_close(config, files.parameters if files else None)


def _recounted(config: ModelSize | None, count: int, source: str) -> ModelSize:
    """Dimensions that were only assumed are kept if they explain the count."""
    if config and _is_close(config, count):
        return config._replace(parameters=count, source=source, guessed=False)
    return ModelSize(count, source, approximate=True)


def _combined(config: ModelSize | None, files: WeightsFile | None) -> ModelSize | None:
    size = config
    if config and config.guessed and not (files and files.parameters):
        size = config._replace(architecture=None, source="a config.json of an unknown family")
    # Quantized files pack several weights into one number, so their config knows better.
    elif files and files.parameters and (not config or (config.approximate and not config.quant_bits)):
        size = _recounted(config, files.parameters, f"{files.format} headers")
    return size and size._replace(weights=files, dtype=(files.dtype if files else None) or size.dtype)
