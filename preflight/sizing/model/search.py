"""Where a model's size is looked for, from the surest place to the least sure."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from preflight.inputs import hub_cache
from preflight.inputs.files import locate, reason
from preflight.records.model import ModelSize, WeightsFile
from preflight.records.settings import Note
from preflight.records.units import count_text
from preflight.sizing.model import evidence, weights
from preflight.sizing.model.config import overridden, size_config
from preflight.sizing.model.dimensions import in_usual_names, size_dimensions
from preflight.sizing.model.errors import Unsized

TRAINED = "model.path"

_DENOISERS = ("unet", "transformer")  # the part of a diffusers pipeline that is trained


class Search:
    """Sizes models, and collects in `notes` what the user should hear of it."""

    def __init__(self, folders: tuple[str, ...], env: dict[str, str], online: bool, is_counted: bool) -> None:
        self._folders, self._env, self._online, self._is_counted = folders, env, online, is_counted
        self._followed_adapters: set[str] = set()
        self._key = TRAINED
        self._changes: Mapping[str, Any] = {}
        self.notes: list[Note] = []

    def model(self, path: str, key: str = TRAINED, changes: Mapping[str, Any] | None = None) -> ModelSize | None:
        """Size the model that a job key names. `changes` are laid over its config."""
        self._key, self._changes = key, in_usual_names(changes or {})
        place, said = locate(path, self._folders), len(self.notes)
        is_id = not place and hub_cache.is_id(path) and not path.lower().endswith(weights.SUFFIXES)
        size = None
        if place:
            size = self._local(place)
        elif is_id:
            size = self._by_id(path)
        if size is None or not (size.architecture or size.network) or size.guessed:
            size = self._with_name(size, path)
        if is_id and size and not size.guessed:  # the table has made up for the cache and the Hub
            self.notes[said:] = [Note(note.text) for note in self.notes[said:]]
        if not place and not is_id and not (size and size.network and not size.companions):  # those are downloaded
            self._missing(key, path)
        self._explain(path, size, is_id, is_explained=len(self.notes) > said)
        return size

    def dimensions(self, config: Mapping[str, Any], is_guess: bool) -> ModelSize | None:
        """Size the model that `model.config` describes."""
        try:
            size = size_dimensions(config)
        except Unsized as problem:
            self.notes.append(Note(f"model.config: {problem}", problem.fix))
            return None
        if size is None:
            return None
        size = size._replace(guessed=size.guessed or is_guess)
        if size.guessed:
            text = f"model.config: {count_text(size.parameters)} parameters is a guess from {size.source}"
            self.notes.append(Note(text, "set model.config in full, with vocab_size", is_undecided=True))
        else:
            self.notes.append(Note(f"model.config: {count_text(size.parameters)} parameters, from {size.source}"))
        return size

    def checkpoint(self, path: str) -> WeightsFile | None:
        """Size the weights that `model.checkpoint` names."""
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
        fix = f"correct {key}, unless the job stages it"
        self.notes.append(Note(f"{path} does not exist yet", fix, is_undecided=True))

    def _explain(self, path: str, size: ModelSize | None, is_id: bool, is_explained: bool) -> None:
        if size and not size.guessed:
            self.notes.append(Note(f"{path}: {count_text(size.parameters)} parameters, from {size.source}"))
            return
        if size:
            text = f"{path}: {count_text(size.parameters)} parameters is a guess from {size.source}"
        elif is_explained:
            return
        else:
            text = (
                f"{path} {'is not on disk or in the built-in table' if is_id else 'holds no known config or weights'}"
            )
        self.notes.append(Note(text, self._how_to_size(is_id), is_undecided=True))

    def _how_to_size(self, is_id: bool) -> str:
        if self._is_counted and self._key == TRAINED:
            return ""
        ask = "add --online, " if is_id and not self._online else ""
        count = "set model.params" if self._key == TRAINED else "set it to a size such as 7B"
        return f"{ask}point {self._key} at a folder with its config.json, or {count}"

    def _with_name(self, found: ModelSize | None, path: str) -> ModelSize | None:
        from preflight.sizing.model.names import size_name

        with self._noting():
            return evidence.with_name(found, size_name(path, self._changes))
        return found

    def _by_id(self, model_id: str) -> ModelSize | None:
        said, folder = len(self.notes), hub_cache.cached_folder(model_id, self._env)
        size = self._local(folder) if folder else None
        if size and not size.guessed:
            del self.notes[said:]  # the job itself fetches the shards that a download left out
        return size or (self._from_hub(model_id) if self._online else None)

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
        return evidence.combined(config if files and evidence.is_close(config, files.parameters) else None, files)

    def _folder(self, folder: str, names: set[str]) -> ModelSize | None:
        if "config.json" not in names:
            if "adapter_config.json" in names:
                return self._base_of(weights.read_json(os.path.join(folder, "adapter_config.json")))
            if "model_index.json" in names and (part := next((name for name in _DENOISERS if name in names), None)):
                return self._pipeline(folder, names, part)
        config = self._config(os.path.join(folder, "config.json")) if "config.json" in names else None
        files = None
        with self._noting():
            files = weights.size_folder(folder, names, counts=not config or config.approximate)
        return evidence.combined(config, files)

    def _pipeline(self, folder: str, names: set[str], denoiser: str) -> ModelSize | None:
        def weights_of(part: str) -> WeightsFile | None:
            return weights.size_folder(os.path.join(folder, part), _names(os.path.join(folder, part)))

        size = evidence.combined(None, weights_of(denoiser))
        companions = []
        for role in ("vae", "text_encoder"):
            found = [weights_of(part) for part in sorted(names) if part in (role, f"{role}_2", f"{role}_3")]
            if count := sum(files.parameters or 0 for files in found if files):
                companions.append((role, ModelSize(count, "its headers")))
        return size and size._replace(companions=tuple(companions))

    def _config(self, path: str) -> ModelSize | None:
        with self._noting():
            return self._size_config(weights.read_json(path), path, "config.json")
        return None

    def _size_config(self, config: Mapping[str, Any], path: str, source: str) -> ModelSize | None:
        try:
            return size_config(overridden(config, self._changes), source)
        except Unsized as problem:
            raise Unsized(f"{path}: {problem}", problem.fix) from None

    def _base_of(self, adapter: Mapping[str, Any]) -> ModelSize | None:
        base = adapter.get("base_model_name_or_path")
        if not isinstance(base, str) or not base or "\0" in base or self._key in self._followed_adapters:
            raise Unsized("adapter_config.json names no base model", f"point {self._key} at the base model")
        self._followed_adapters.add(self._key)
        size = self.model(base, self._key, self._changes)
        return size and size._replace(source=f"its base model {base}")

    def _from_hub(self, model_id: str) -> ModelSize | None:
        from preflight.sizing.model.online import fetch_count, fetch_file

        with self._noting():
            config = fetch_file(model_id, "config.json")
            if config is None and (adapter := fetch_file(model_id, "adapter_config.json")):
                return self._base_of(adapter)
            size = self._size_config(config, model_id, "the Hub's config.json") if config else None
            if size and not size.guessed:
                return size
            count = fetch_count(model_id)
            return evidence.recounted(size, count, "the Hub's headers") if count else evidence.combined(size, None)
        return None


def _names(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError as error:
        raise Unsized(f"{folder} cannot be read: {reason(error)}", "make it readable, or set model.params") from None
