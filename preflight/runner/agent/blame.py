"""Whether a value that the virtual GPU invented may be to blame for an exception. It needs no torch."""

from __future__ import annotations

_has_invented = False


def note_invention() -> None:
    """Take note that an invented value has reached Python, or has become a shape."""
    global _has_invented
    _has_invented = True


def acquit(*_: object) -> None:
    """Forget the values so far, as a step has ended well in spite of them."""
    global _has_invented
    _has_invented = False


def follows_invented_value() -> bool:
    """Say whether an invented value has reached Python, or become a shape, since the last step ended."""
    return _has_invented
