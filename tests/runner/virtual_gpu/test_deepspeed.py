"""DeepSpeed's steps and broadcasts."""

from pathlib import Path

import torch

from tests.runner.virtual_gpu.harness import on_virtual_gpu

ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@on_virtual_gpu("H100:2", needs=["deepspeed"], **ALONE)
def test_the_sub_groups_of_zero3_make_one_step():
    import deepspeed

    from preflight.runner.agent import hooks

    inner_steps, steps = [], []
    hooks.optimizer_ends.connect(inner_steps.append)
    hooks.step_ends.connect(lambda number, optimizer: steps.append((number, len(inner_steps))))
    model = torch.nn.Sequential(*[torch.nn.Linear(64, 64, bias=False) for _ in range(3)])
    zero = {"stage": 3, "sub_group_size": 100}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 64, device="cuda")).sum())
        engine.step()
    assert steps == [(1, 3), (2, 6)]


@on_virtual_gpu("H100:2", needs=["deepspeed"], **ALONE)
def test_an_offloaded_optimizer_is_counted_and_saved_and_never_compiled():
    import deepspeed

    from preflight.runner.agent import memory
    from preflight.runner.agent.substitutes import blanks, library, stand_ins

    model = torch.nn.Linear(16384, 16384, bias=False)
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "optimizer": {"type": "AdamW"}}
    engine = deepspeed.initialize(model=model, config=config)[0]
    engine.backward(engine(torch.ones(1, 16384, device="cuda")).sum())
    engine.step()
    assert stand_ins.noted == ["DeepSpeed's cpu_adam"] and not engine.skipped_steps
    assert blanks.ledger.counted() == 2**30  # the two moments of half of the weights
    assert library.untouched_host_bytes() >= 2**30  # those weights and their gradients, pinned

    before = memory.anonymous_bytes() - blanks.ledger.counted()
    engine.save_checkpoint("out")
    path = next(Path("out").rglob("*optim_states.pt"))
    assert path.stat().st_size > 3 * 2**29 > 64 * 512 * path.stat().st_blocks
    assert blanks.is_blank(torch.load(path, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"][0])
    assert memory.anonymous_bytes() - blanks.ledger.counted() - before < 2**27
