"""Configs in the style of latent-diffusion: `target` and `params`, with Lightning's arguments beside them."""

from preflight.job.dialects import guessing, lightning
from preflight.job.dialects.toolkit import optimizers, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table
from preflight.job.values import parse_value

_KEYS: Table = {
    "train.batch_size": ("data.params.batch_size data.params.train.loader.batch_size", None),
    "loader.num_workers": ("data.params.num_workers data.params.train.loader.num_workers", None),
    "train.activation_checkpointing": (
        "model.params.unet_config.params.use_checkpoint model.params.network_config.params.use_checkpoint",
        None,
    ),
}
_FROZEN_ENCODERS = unmodelled.PARTLY_FROZEN._replace(what="the frozen autoencoder and encoders, counted as trained")


def read(reader: ConfigReader) -> None:
    """Read a config."""
    tree = reader.tree
    if not tree.has("data", "lightning"):
        reader.does_not_train("building a model")
        return
    reader.read_table(_KEYS)
    target = reader.word("model.target")
    if reader.word("data.target").endswith("datamodulefromconfig") and "loader.num_workers" not in reader.settings:
        reader.assume("loader.num_workers", 2, "latent-diffusion's default: twice the batch size")
        reader.revise("loader.num_workers", lambda job, _: 2 * (job.train.batch_size or 1))
    _read_trainer(reader, is_video=target.startswith("lvdm."))
    reader.read("model.checkpoint", "model.pretrained_checkpoint", "model.params.ckpt_path")
    if "model.checkpoint" in reader.settings:  # every rank builds the model, then loads the whole file
        reader.assume("model.load", "copy")
        reader.leave_out(_FROZEN_ENCODERS, tree.has("model.params.first_stage_config"))
    optimizers.read_optimizer(reader, "model.params.optimizer_config.target")
    reader.assume("optimizer.name", "adam" if "autoencoder" in target or "vq" in target else "adamw")
    if tree.has("model.params.unet_config"):
        reader.read("train.ema", "model.params.use_ema", default=True)
    _read_sample(reader.section("data.params.train.params"))
    guessing.guess(reader, ("train.batch_size", "loader.num_workers"))


def _read_trainer(reader: ConfigReader, is_video: bool) -> None:
    """The command gives the GPUs, and may replace any of the trainer's arguments."""
    reader.unread.add("launch.nproc")
    reader.assume("launch.device", "cuda")
    if is_video and not reader.tree.has("lightning.strategy"):
        reader.assume("train.strategy", "zero2", "DynamiCrafter's sharded DDP", "guessed")
    lightning.read_trainer(reader.section("lightning.trainer"), "framework")
    if flag := reader.tree.first("devices", "gpus"):
        words.read_devices(reader, flag)
    if reader.tree.first("accumulate_grad_batches"):
        reader.read_table({"train.grad_accum": ("accumulate_grad_batches", None)})
    if reader.tree.first("precision"):
        lightning.read_precision(reader, "precision")
    elif is_video or reader.tree.has("lightning.precision", "lightning.strategy"):  # as DynamiCrafter has them
        lightning.read_precision(reader, "lightning.precision")
        lightning.read_strategy(reader, "lightning.strategy")


def _read_sample(dataset: ConfigReader) -> None:
    frames = max(dataset.number("video_length") or 0, 0)

    def shape(written: object) -> tuple[int, ...]:
        sides = parse_value("loader.sample_shape", written)
        return (3, *([frames] if frames else []), sides[0], sides[-1])

    dataset.read("loader.sample_shape", "resolution", "size", "config.size", convert=shape, origin="framework")
    if "loader.sample_shape" in dataset.settings:
        dataset.assume("loader.dtype", "float32")
    dataset.read("dataset.path", "data_dir", "data_root")
