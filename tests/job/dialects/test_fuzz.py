"""Any value under any key that a dialect reads gives a job or an InputError, and every fix can be spelt."""

import inspect
import os
import re
from contextlib import suppress
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.fixes.remedies import REMEDIES
from preflight.fixes.writing import can_apply, spell
from preflight.job.configs import read_invocation
from preflight.job.dialects.toolkit.tree import entries_of
from preflight.job.invocation import Invocation
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from tests.job.dialects.support import SAMPLES, config, context, data_of
from tests.support import context_for

SHARED = {name: f"{name} trainer" for name in ("trl", "axolotl", "llamafactory")} | {
    "own": "own conventions",
    "hydra": "lightning conventions",
    "ldm": "ldm lightning",
    "accelerate": "accelerate fsdp",
    "swift": "swift trainer trl",
    "megatron_swift": "megatron swift",
}
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "15"))
WORDS = "auto none bf16 lora fsdp cpu 0,1 -1 1e99 nan ??? ${a} ${ $X . .. / ~x a.yaml x.json \0 é ² offload deepspeed"
PROGRAMS = ["train.py", "train_dreambooth_lora.py", "trl", "verl.trainer.main_ppo", "openrlhf.cli.train_ppo_ray"]
SCALARS = st.sampled_from([None, True, False, 0, 1, -1, 3, 0.5, 2**31, 10**30, "", *WORDS.split()])
VALUES = SCALARS | st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS.split()), inner),
    max_leaves=4,
)


def names_read_by(sample):
    """The sample's keys, and every word in quotes in the dialect's source and in what it shares."""
    modules = SHARED.get(sample, sample).split()
    source = "".join(inspect.getsource(import_module(f"preflight.job.dialects.{name}")) for name in modules)
    words = {word for text in re.findall(r'"([a-z_0-9. -]+)"', source) for word in text.split()}
    written = set(flat(data_of(sample)))
    return st.sampled_from(sorted(written)) | st.builds(
        str.__add__,
        st.sampled_from(["", *sorted({name.rpartition(".")[0] + "." for name in written if "." in name})]),
        st.sampled_from(sorted(words)),
    )


def flat(data):
    return {".".join(entry.parts): entry.value for entry in entries_of(data, "").values()}


def spell_everything(ctx):
    for ladder in (*REMEDIES["gpu"](ctx.job, ctx.machine), *REMEDIES["host"](ctx.job, ctx.machine)):
        for move in ladder[:1]:
            changed = ctx.job.with_values(move.changes)
            assert not can_apply(move.changes, changed) or isinstance(spell(move.changes, ctx.job, changed), str)


@pytest.mark.parametrize("sample", SAMPLES)
def test_any_values(sample):
    @settings(max_examples=EXAMPLES)
    @given(
        st.dictionaries(names_read_by(sample), VALUES, min_size=1, max_size=8), st.booleans(), st.sampled_from(PROGRAMS)
    )
    def survives(changes, as_overrides, program):
        overrides = [f"{name}={value}" for name, value in changes.items()] if as_overrides else []
        with suppress(InputError):
            spell_everything(context(config(sample, {} if as_overrides else changes), overrides=overrides))
        flags = {name: [str(value)] for name, value in (flat(data_of(sample)) | changes).items()}
        with suppress(InputError):
            call = Invocation(program=program, subcommand="rlhf", flags=flags, defaults=changes)
            spell_everything(context_for(read_invocation(call, Scope())))

    survives()
