"""What a watched rank makes of the other one's values."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("slot", [0, 1])
@pytest.mark.parametrize(("operation", "expected"), [("SUM", 20), ("AVG", 5), ("MAX", 6), ("MIN", 2), ("PRODUCT", 12)])
def test_both_ranks_get_the_same_from_an_all_reduce(monkeypatch, slot, operation, expected):
    from preflight.runner.agent.substitutes import collectives

    values = [torch.tensor(2.0), torch.tensor(6.0)]
    monkeypatch.setattr(collectives, "slot", lambda: slot)
    monkeypatch.setattr(collectives, "_enter", lambda *args: True)
    monkeypatch.setattr(collectives, "_exchange", lambda *args: values[1 - slot])
    options = torch.distributed.AllreduceOptions()
    options.reduceOp = getattr(torch.distributed.ReduceOp, operation)
    collectives._reducing(lambda *args: None)(SimpleNamespace(size=lambda: 4), [values[slot]], options)

    assert values[slot] == expected
