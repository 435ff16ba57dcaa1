"""Rewrite the tables that come from the code: python docs/generate.py

Each stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

from preflight.inputs.yaml_reader import yaml_value
from preflight.plugins import load_checks
from preflight.records.cards import CARDS
from preflight.records.keys import KEYS
from preflight.records.units import MiB

DOCS = Path(__file__).parent

KINDS = {
    "boolean": "boolean",
    "fraction": "0–1",
    "natural": "integer",
    "positive": "integer",
    "ranks": "integer",
    "ranks_or_node": "integer",
    "variables": "mapping",
}


def table(header, rows):
    return "\n".join(f"|{'|'.join(cells)}|" for cells in [header, ["---"] * len(header), *rows])


def keys():
    rows = []
    for name, key in KEYS.items():
        if isinstance(key.kind, tuple):
            kind = ", ".join(f"`{yaml_value(choice)}`" for choice in key.kind)
        else:
            kind = KINDS.get(key.kind, key.kind)
        default = "" if key.default in (None, (), {}) else f"`{yaml_value(key.default)}`"
        rows.append([f"`{name}`", kind, default, f"{key.meaning}."])
    return table(["Key", "Value", "Default", "Meaning"], rows)


def checks():
    return table(["Id", "Passes when"], [[f"`{check.id}`", check.question] for check in load_checks()])


def cards():
    rows = [
        [f"`{card.name}`", ", ".join(card.aliases), f"{card.usable // MiB:,}", card.capability, "yes" * card.is_rented]
        for card in CARDS
    ]
    return table(["Name", "Also", "MiB that CUDA sees", "Capability", "In `plan`"], rows)


TABLES = {"keys": keys, "checks": checks, "cards": cards}


def regenerated(text):
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{TABLES[match[2]]()}\n{match[3]}",
        text,
        flags=re.S,
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        if (new := regenerated(text)) != text:
            page.write_text(new, encoding="utf-8")
