"""nvdiffrecmc's JSON. Most of what decides its fate is fixed in its code."""

import json
import os
from glob import escape, glob

from preflight.inputs.deadline import Stalled, within
from preflight.inputs.files import READ_SECONDS
from preflight.job.dialects.toolkit import unmodelled
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.job.scope import Scope
from preflight.records.errors import InputError

_FIXED = {
    "optimizer.name": "adam",
    "train.precision": "fp32",
    "loader.num_workers": 0,
    "launch.device": "cuda",
    "requires.extensions": ("tinycudann",),
}
OPTIX = "libnvoptix.so.1"


def read(reader: ConfigReader) -> None:
    """Read a scene's config, and count the images that it preloads."""
    reader.read_table({"train.batch_size": ("batch", 1)})
    reader.assume_all(_FIXED)
    if not _is_nvdiffrec(reader):
        reader.assume("requires.libraries", (OPTIX,))
    scene = reader.text("ref_mesh")
    if scene.lower().endswith(".obj"):  # its images are rendered as they are needed
        reader.assume("dataset.cache", "none")
        return
    reader.read("dataset.cache", "pre_load", default="ram")
    reader.spell_as("dataset.cache", "pre_load", {"none": False})
    reader.assume("dataset.dtype", "float32")
    reader.read("dataset.path", "ref_mesh")
    if folder := scene and reader.scope.find_folder(scene):
        _read_scene(reader, folder)


def _is_nvdiffrec(reader: ConfigReader) -> bool:
    """Its predecessor has the same keys and no ray tracer; only the checkout around the file tells them apart."""
    utilities = reader.scope.find_folder(os.path.join("render", "renderutils"))
    tracer = utilities and os.path.join(os.path.dirname(utilities), "optixutils")
    return bool(tracer and not reader.scope.find_folder(tracer))


def _read_scene(reader: ConfigReader, folder: str) -> None:
    """The validation set is preloaded as well: a NeRF scene's test frames, or an LLFF scene's images once more."""
    try:
        images, count = within(READ_SECONDS, lambda: _images(reader.scope, folder))
    except (Stalled, InputError, ValueError, LookupError, TypeError, RecursionError):
        images, count = folder, 0  # the whole folder is sampled instead
    reader.state("dataset.path", images, "ref_mesh")
    if count:
        reader.state("dataset.samples", count, "ref_mesh", "framework")
        reader.leave_out(unmodelled.MASK_CHANNEL, os.path.basename(images) == "images")


def _images(scope: Scope, folder: str) -> tuple[str, int]:
    if scope.find(os.path.join(folder, "poses_bounds.npy")):
        images = os.path.join(folder, "images")
        names = glob(os.path.join(escape(images), "*"))
        return images, 2 * sum(name.lower().endswith(("png", "jpg", "jpeg")) for name in names)
    train, test = (
        json.loads(scope.read(os.path.join(folder, f"transforms_{split}.json"))[1])["frames"]
        for split in ("train", "test")
    )
    return os.path.dirname(os.path.normpath(os.path.join(folder, train[0]["file_path"]))), len(train) + len(test)
