import copy
from dataclasses import KW_ONLY, FrozenInstanceError, asdict, field, replace

import pytest

from preflight.records.record import record


@record
class Sample:
    name: str
    size: int = 1
    _: KW_ONLY
    notes: tuple = field(default_factory=tuple, compare=False, repr=False)


def test_it_behaves_as_a_frozen_dataclass():
    one = Sample("a", notes=("x",))
    assert asdict(one) == {"name": "a", "size": 1, "notes": ("x",)}
    assert one == Sample(size=1, name="a") != replace(one, size=2)
    assert len({one, Sample("a"), copy.deepcopy(one)}) == 1
    assert repr(one) == "Sample(name='a', size=1)"
    with pytest.raises(FrozenInstanceError):
        one.size = 2


@pytest.mark.parametrize(
    ("ordered", "named"), [((), {}), (("a", 1, ()), {}), (("a",), {"name": "b"}), (("a",), {"colour": 1})]
)
def test_wrong_arguments_are_refused(ordered, named):
    with pytest.raises(TypeError):
        Sample(*ordered, **named)
