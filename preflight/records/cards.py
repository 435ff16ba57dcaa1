"""The common GPUs: the one table behind `--gpu`, `plan`, the virtual GPU and "use a larger card"."""

import re
from typing import NamedTuple

from preflight.records.errors import InputError
from preflight.records.units import GiB, MiB


class Card(NamedTuple):
    """A model of GPU. On a real machine these facts are read from the device instead."""

    name: str  # as `--gpu` takes it
    title: str  # as the driver gives it
    memory: int  # as nvidia-smi shows it
    usable: int  # what CUDA sees: the rest is the driver's
    capability: str
    multiprocessors: int
    is_rented: bool  # clouds and clusters commonly offer it, so `plan` lists it
    aliases: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        """Its name and size, as in `an L40S (44 GiB)`."""
        model = self.name.partition("-")[0]
        if "RTX" in self.title:
            model = f"RTX {model}"
        article = "an" if model[0] in "AHLR" else "a"
        return f"{article} {model} ({self.usable // GiB} GiB)"


def _card(name: str, title: str, memory: int, usable: int, capability: str, units: int, *aliases: str) -> Card:
    is_rented = "GeForce" not in title or name in ("4090", "5090")
    return Card(name, title, memory * MiB, usable * MiB, capability, units, is_rented, aliases)


# Smallest first. Sizes are in MiB, from public nvidia-smi and out-of-memory logs. A card's usable size differs by
# up to 2% between drivers.
CARDS = (
    _card("3070", "NVIDIA GeForce RTX 3070", 8192, 7870, "8.6", 46),
    _card("4060", "NVIDIA GeForce RTX 4060", 8188, 7810, "8.9", 24),
    _card("3080", "NVIDIA GeForce RTX 3080", 10240, 9910, "8.6", 68),
    _card("2080Ti", "NVIDIA GeForce RTX 2080 Ti", 11264, 10820, "7.5", 68),
    _card("3060", "NVIDIA GeForce RTX 3060", 12288, 11920, "8.6", 28),
    _card("4070", "NVIDIA GeForce RTX 4070", 12282, 11880, "8.9", 46),
    _card("T4", "Tesla T4", 15360, 14930, "7.5", 40),
    _card("5080", "NVIDIA GeForce RTX 5080", 16303, 15840, "12.0", 84),
    _card("4080", "NVIDIA GeForce RTX 4080", 16376, 15940, "8.9", 76),
    _card("V100-16GB", "Tesla V100-SXM2-16GB", 16384, 16144, "7.0", 80, "V100"),
    _card("L4", "NVIDIA L4", 23034, 22516, "8.9", 58),
    _card("A10", "NVIDIA A10", 23028, 22516, "8.6", 72, "A10G"),
    _card("3090", "NVIDIA GeForce RTX 3090", 24576, 24074, "8.6", 82),
    _card("4090", "NVIDIA GeForce RTX 4090", 24564, 24074, "8.9", 128),
    _card("A5000", "NVIDIA RTX A5000", 24564, 24122, "8.6", 64),
    _card("5090", "NVIDIA GeForce RTX 5090", 32607, 32109, "12.0", 170),
    _card("V100-32GB", "Tesla V100-SXM2-32GB", 32768, 32494, "7.0", 80),
    _card("A100-40GB", "NVIDIA A100-SXM4-40GB", 40960, 40326, "8.0", 108),
    _card("A40", "NVIDIA A40", 46068, 45414, "8.6", 84),
    _card("L40S", "NVIDIA L40S", 46068, 45460, "8.9", 142, "L40"),
    _card("A6000", "NVIDIA RTX A6000", 49140, 48540, "8.6", 84),
    _card("6000Ada", "NVIDIA RTX 6000 Ada Generation", 49140, 48510, "8.9", 142),
    _card("A100-80GB", "NVIDIA A100-SXM4-80GB", 81920, 81079, "8.0", 108, "A100", "A800"),
    _card("H100", "NVIDIA H100 80GB HBM3", 81559, 81079, "9.0", 132, "H100-80GB", "H800"),
    _card("PRO6000", "NVIDIA RTX PRO 6000 Blackwell", 97887, 97250, "12.0", 188),
    _card("H200", "NVIDIA H200", 143771, 143155, "9.0", 132, "H200-141GB"),
    _card("B200", "NVIDIA B200", 183359, 182632, "10.0", 148),
)


class CardChoice(NamedTuple):
    """What `--gpu NAME[:N]` asks for."""

    card: Card
    count_per_node: int | None  # None: one per rank

    def __str__(self) -> str:
        return f"{self.card.name}:{self.count_per_node}" if self.count_per_node else self.card.name


def find_card(name: str) -> Card | None:
    """Return the card of this name. Case, dashes and words such as `NVIDIA` or `SXM4` do not matter."""
    wanted = _bare(name)
    for card in CARDS:
        if wanted in map(_bare, (card.name, card.title, *card.aliases)):
            return card
    return None


def cards_meant(request: str) -> list[Card]:
    """Return the cards that a cluster's name for a GPU may mean, smallest first: `a100` is either size."""
    family = [card for card in CARDS if _bare(card.name.partition("-")[0]) == _bare(request)]
    if family:
        return family
    card = find_card(request)
    return [card] if card else []


def parse_choice(text: str) -> CardChoice:
    """Read the value of `--gpu`."""
    name, colon, count = text.strip().partition(":")
    card = find_card(name)
    if card is None:
        from difflib import get_close_matches

        names = {_bare(card.name): card.name for card in CARDS}
        nearest = ", ".join(names[bare] for bare in get_close_matches(_bare(name), names, cutoff=0))
        raise InputError(f"--gpu {text}: no such card; the nearest are {nearest}. Describe any other with --machine")
    if not colon:
        return CardChoice(card, None)
    if not re.fullmatch(r"[1-9][0-9]{0,3}", count):
        raise InputError(f"--gpu {text}: write the number of cards after the colon, as in {card.name}:8")
    return CardChoice(card, int(count))


def _bare(name: str) -> str:
    letters = re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|[^a-z0-9]", "", name.lower())
    return re.sub(r"(?<=\d\d)gb?$", "", letters)
