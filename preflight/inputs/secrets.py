"""Keeping tokens and passwords out of everything that we print or write.

A secret is known by its look, by the name in front of it, or as a value that was seen behind such a name before.
"""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

HIDDEN = "***"

_NAME = r"TOKEN|SECRET|PASS|CRED|AUTH|COOKIE|PRIVATE|LICEN[CS]E|SIGNATURE|(?<!_P)KEY|_PWD|_PAT$|_URL|_URI|_DSN"
_FLAG = r"(?i)(?:^|[-_.])(?:token|secret|password|passwd|key|credentials?)$"
_TOKEN = r"\b(?:hf_|gh[pousr]_|sk-|nvapi-|glpat-|xox[abp]-|AKIA|eyJ|wandb_v1_)[A-Za-z0-9]{16}[\w.-]*"
_TOKEN_STARTS = ("hf_", "gh", "sk-", "nvapi-", "glpat-", "xox", "AKIA", "eyJ", "wandb_")
# Neither takes a quote or a backslash, so that JSON stays valid. A URL that was taken for a path has lost a slash.
_USER_OF_URL = r"""(:/{1,2})[^\s/"'\\]{1,2000}(?=@)"""
_QUERY_OF_URL = r"""(:/[^\s?"'\\]{1,2000}\?)[^\s"'\\]+"""

# The end of a name and its value: `API_KEY=abc`, `--token abc`, `'--token', 'abc'`, `"password": "abc"`, `Bearer abc`.
_NAME_ENDINGS = ("key", "key_id", "token", "secret", "password", "passwd", "credential", "credentials", "bearer")
_NAMED_VALUE = (
    rf"(?i)(?P<ending>{'|'.join(_NAME_ENDINGS)})"
    r"""(?P<link>(?:\\?["'])?(?: ?[=:] ?|, (?=\\?["'])| +)(?:\\?["'])?)"""
    r"""(?=(?P<value>[^\s"'\\,;`()<>\[\]{}$/~.*=-][^\s"'\\,;`()<>\[\]{}]{3,2000}))"""
)
_SURE_NAME = (
    r"(?i)(secret|passw(or)?d|(api|access|secret|private|wandb|comet)[-_.]?key(_id)?"
    r"|(^-*|(hf|hub|api|auth|access|session|refresh|bot|github|gh)[-_.]?)token)$"
)
_NO_SECRETS = ("true", "false", "none", "null")
_LEAST_RANDOM_LETTERS = 16
_LEAST_LEARNED_LETTERS = 7
_TELLING_LETTERS = 12  # a message may have been cut off in the middle of a secret
_MOST_LEARNED = 100


def is_secret(name: str, value: str) -> bool:
    """Say whether a variable may hold a secret, by its name or by the look of its value."""
    return bool(re.search(_NAME, name.upper())) or "-----BEGIN" in value or redacted(value) != value


def is_secret_flag(word: str) -> bool:
    """Say whether a command's word gives a secret, or announces one: `--hub_token`, `api_key=abc`."""
    return bool(re.search(_FLAG, word.partition("=")[0])) or redacted(word) != word


def learn(texts: Iterable[str]) -> None:
    """Hide from now on, wherever they turn up, the values that stand behind secret-looking names in these texts."""
    for text in texts:
        _learn_values(_known_values(), text)


def learn_variables(variables: Mapping[str, str | None]) -> None:
    """Do as `learn` does, for the values of these variables."""
    learn(f"{name}={value}" for name, value in variables.items())


@cache
def _known_values() -> set[str]:
    known: set[str] = set()
    _learn_values(known, " ".join(sys.argv))
    for name, value in os.environ.items():
        if name.lower().endswith(_NAME_ENDINGS):
            _learn_values(known, f"{name}={value}")
    return known


def _learn_values(known: set[str], text: str) -> None:
    for start, end in _named_values(text):
        value = text[start:end]
        # A password such as "training" cannot be hidden everywhere, nor can a number.
        is_word = value.isdecimal() or (value.isalpha() and len(value) < _TELLING_LETTERS - 1)
        if len(value) >= _LEAST_LEARNED_LETTERS and not is_word and len(known) < _MOST_LEARNED:
            known.add(value)


def _named_values(text: str) -> list[tuple[int, int]]:
    """Return where the values of secret-looking names start and end."""
    lowered = text.lower()
    if not any(ending in lowered for ending in _NAME_ENDINGS):
        return []
    spans: list[tuple[int, int]] = []
    for found in re.finditer(_NAMED_VALUE, text):
        is_inside_last = bool(spans) and found.start("value") < spans[-1][1]
        if not is_inside_last and _is_secret_value(found):
            spans.append(found.span("value"))
    return spans


def _is_secret_value(found: re.Match[str]) -> bool:
    """`--hub_token` always has a secret. `--text_key` and `--eos_token`, or a sentence, only if it looks random."""
    value, link = found["value"], found["link"]
    before = found.string[max(found.start() - 60, 0) : found.start()]
    name = re.split(r"[^\w.-]", before)[-1] + found["ending"]
    if value.lower() in _NO_SECRETS or ":/" in value:
        return False
    is_given = name.startswith("--") or "=" in link or (":" in link and not link.startswith(":"))
    if is_given and re.search(_SURE_NAME, name):
        return True
    changes = len(re.findall(r"\d[A-Za-z]|[a-z][A-Z]", value))
    return len(value) >= _LEAST_RANDOM_LETTERS and changes >= 3 and "." not in value


def redacted(text: str) -> str:
    """Hide the values of secret-looking names, the users, passwords and queries of URLs, and well-known tokens."""
    for value in sorted(_known_values(), key=len, reverse=True):
        text = _without_value(text, value)
    for start, end in reversed(_named_values(text)):
        text = text[:start] + HIDDEN + text[end:]
    if ":/" in text:
        text = re.sub(_USER_OF_URL, rf"\1{HIDDEN}", text)
        text = re.sub(_QUERY_OF_URL, rf"\1{HIDDEN}", text)
    if any(start in text for start in _TOKEN_STARTS):
        text = re.sub(_TOKEN, HIDDEN, text)
    return text


def _without_value(text: str, value: str) -> str:
    while (start := text.find(value[:_TELLING_LETTERS])) >= 0:
        length = len(value)
        while not text.startswith(value[:length], start):
            length -= 1
        text = text[:start] + HIDDEN + text[start + length :]
    return text


def redacted_data(data: Any) -> Any:
    """Apply `redacted` to each text among plain values, before they are stored."""
    if isinstance(data, str):
        return redacted(data)
    if isinstance(data, dict):
        return {key: redacted_data(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [redacted_data(value) for value in data]
    return data
