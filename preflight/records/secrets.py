"""Keeping tokens and passwords out of everything that we print or write."""

import re

HIDDEN = "***"

_NAME = r"TOKEN|SECRET|PASS|CRED|AUTH|COOKIE|PRIVATE|LICEN[CS]E|SIGNATURE|(?<!_P)KEY|_PWD|_PAT$|_URL|_URI|_DSN"
_FLAG = r"(?i)(?:^|[-_.])(?:token|secret|password|passwd|key|credentials?)$"
_TOKEN = r"\b(?:hf_|gh[pousr]_|sk-|nvapi-|glpat-|xox[abp]-|AKIA|eyJ|wandb_v1_)[A-Za-z0-9]{16}[\w.-]*"
_TOKEN_STARTS = ("hf_", "gh", "sk-", "nvapi-", "glpat-", "xox", "AKIA", "eyJ", "wandb_")
# Neither takes a quote or a backslash, so that JSON stays valid. A URL that was taken for a path has lost a slash.
_USER_OF_URL = r"""(:/{1,2})[^\s/"'\\]{1,2000}(?=@)"""
_QUERY_OF_URL = r"""(:/[^\s?"'\\]{1,2000}\?)[^\s"'\\]+"""


def is_secret(name: str, value: str) -> bool:
    """Say whether a variable may hold a secret, by its name or by the look of its value."""
    return bool(re.search(_NAME, name.upper())) or "-----BEGIN" in value or redacted(value) != value


def is_secret_flag(word: str) -> bool:
    """Say whether a command's word gives a secret, or announces one: `--hub_token`, `api_key=abc`."""
    return bool(re.search(_FLAG, word.partition("=")[0])) or redacted(word) != word


def redacted(text: str) -> str:
    """Hide the users, passwords and queries of URLs, and whatever looks like a well-known kind of token."""
    if ":/" in text:
        text = re.sub(_USER_OF_URL, rf"\1{HIDDEN}", text)
        text = re.sub(_QUERY_OF_URL, rf"\1{HIDDEN}", text)
    if any(start in text for start in _TOKEN_STARTS):
        text = re.sub(_TOKEN, HIDDEN, text)
    return text
