"""Configs in the style of latent-diffusion: `target` and `params`, with Lightning's arguments beside them."""

from preflight.job.dialects import guessing, lightning
from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft, Table
from preflight.job.values import parse_value
from preflight.records.spec import Unmodelled

_KEYS: Table = {
    "train.batch_size": ("data.params.batch_size data.params.train.loader.batch_size", None),
    "loader.num_workers": ("data.params.num_workers data.params.train.loader.num_workers", None),
    "train.activation_checkpointing": (
        "model.params.unet_config.params.use_checkpoint model.params.network_config.params.use_checkpoint",
        None,
    ),
}
_FROZEN_ENCODERS = unmodelled.PARTLY_FROZEN._replace(what="the frozen autoencoder and encoders, counted as trained")
_SHARDED = Unmodelled("sharded DDP, which splits gradients and optimizer state", 0.25, 1.0)


def read(draft: Draft) -> None:
    tree = draft.tree
    if not tree.has("data", "lightning"):
        draft.does_not_train("building a model")
        return
    draft.read_table(_KEYS)
    target = draft.word("model.target")
    if draft.word("data.target").endswith("datamodulefromconfig") and "loader.num_workers" not in draft.settings:
        draft.assume("loader.num_workers", 2, "latent-diffusion's default: twice the batch size")
        draft.revise("loader.num_workers", lambda job, _: 2 * (job.train.batch_size or 1))
    _read_trainer(draft, is_video=target.startswith("lvdm."))
    draft.read("model.checkpoint", "model.pretrained_checkpoint", "model.params.ckpt_path")
    if "model.checkpoint" in draft.settings:  # every rank builds the model, then loads the whole file
        draft.assume("model.load", "copy")
        draft.leave_out(_FROZEN_ENCODERS, tree.has("model.params.first_stage_config"))
    words.read_optimizer(draft, "model.params.optimizer_config.target")
    draft.assume("optimizer.name", "adam" if "autoencoder" in target or "vq" in target else "adamw")
    _read_sample(draft.on(tree.section("data.params.train.params")))
    guessing.guess(draft, ("train.batch_size", "loader.num_workers"))


def _read_trainer(draft: Draft, is_video: bool) -> None:
    """The command gives the GPUs, and may replace any of the trainer's arguments."""
    draft.unread.add("launch.nproc")
    draft.assume("launch.device", "cuda")
    if is_video and not draft.tree.has("lightning.strategy"):
        draft.unread.add("train.strategy")
        draft.unmodelled.append(_SHARDED)
    lightning.read_trainer(draft.on(draft.tree.section("lightning.trainer")), "framework")
    if flag := draft.tree.first("devices", "gpus"):
        words.read_devices(draft, flag)
    if draft.tree.first("accumulate_grad_batches"):
        draft.read_table({"train.grad_accum": ("accumulate_grad_batches", None)})
    if draft.tree.first("precision"):
        lightning.read_precision(draft, "precision")
    elif is_video or draft.tree.has("lightning.precision", "lightning.strategy"):  # as DynamiCrafter has them
        lightning.read_precision(draft, "lightning.precision")
        lightning.read_strategy(draft, "lightning.strategy")


def _read_sample(dataset: Draft) -> None:
    frames = max(dataset.number("video_length") or 0, 0)

    def shape(written: object) -> tuple[int, ...]:
        sides = parse_value("loader.sample_shape", written)
        return (3, *([frames] if frames else []), sides[0], sides[-1])

    dataset.read("loader.sample_shape", "resolution", "size", "config.size", convert=shape, origin="framework")
    if "loader.sample_shape" in dataset.settings:
        dataset.assume("loader.dtype", "float32")
    dataset.read("dataset.path", "data_dir", "data_root")
