"""How long kernels take on a card. docs/validation.md says what the constants were fitted on."""

from math import sqrt
from typing import NamedTuple

from preflight.records.cards import Card
from preflight.records.observations import Kernels

LAUNCH_SECONDS = 3e-6  # between two kernels, as in aiconfigurator
BANDWIDTH_SHARE = 0.88  # of the stated one, for a kernel that only streams
TRANSFER_BYTES = 12e9  # a second, between the card and RAM
CPU_BYTES = 20e9  # a second, that a rank's CPUs stream

PRODUCT_SHARE = 0.78  # of the tensor cores' stated rate, through a whole run
GEFORCE_SHARE = 0.92  # these have slower tensor cores, and run above their stated clock
FP32_SHARES = {64: 0.86, 128: 0.7}  # by lanes: of 128, half also do the integer work
FP32_POWER = 2.5  # by this much sooner is fp32 limited by power
OVERLAP = 0.5  # of the shorter of a product's arithmetic and its traffic, which the longer hides

UNALIGNED_LIMIT = 350  # operations in a cycle of a multiprocessor
CONVOLUTION_LIMIT = 8000  # likewise: finding each window's addresses adds to its arithmetic
CONVOLUTION_SHARE = 1.2  # of a product's rate; cuDNN needs fewer operations than we count
TRANSPOSES = 1.1  # passes more: tensor cores want the channels last, so cuDNN copies a planar image there and back
CUDNN_ATTENTION = 0.75  # of a product's rate
EFFICIENT_ATTENTION = 0.6  # of FlashAttention's

MOST_BOOST = 1.25  # over its stated rate, which a card's clock is taken never to reach
WINOGRAD = 4  # a convolution may take this many times fewer operations


class Generation(NamedTuple):
    """What a compute capability decides."""

    lanes: int  # fp32 units in a multiprocessor
    # A card short of power lowers its clock. It sustains this times the root of its watts and its 16-bit TFLOPS.
    efficiency: float
    flash: float  # FlashAttention 2's rate, as a share of a product's; it does not use Hopper's instructions


GENERATIONS = {
    "6.0": Generation(64, 0.48, 0.5),
    "7.0": Generation(64, 0.48, 0.5),
    "7.5": Generation(64, 0.4, 0.5),
    "8.0": Generation(64, 0.67, 0.7),
    "8.6": Generation(128, 0.52, 0.9),
    "8.9": Generation(128, 0.56, 0.9),
    "9.0": Generation(128, 0.77, 0.45),
    "9.4": Generation(128, 0.58, 0.45),
    "10.0": Generation(128, 0.95, 0.25),
    "10.3": Generation(128, 0.95, 0.25),
    "12.0": Generation(128, 0.65, 0.9),
}


class Cost(NamedTuple):
    """What one kind of kernel takes. A kind that is not listed only streams, or is a product."""

    passes: float = 1  # over its traffic
    cycles: float = 0  # of a multiprocessor for each operation, where working out addresses is the limit


COSTS = {
    "fused": Cost(1.2),
    "strided": Cost(1.15, 0.75),
    "rows": Cost(1.45, 0.9),
    "window": Cost(1.3, 4.5),
    "batch norm": Cost(1.0, 1.1),
    "planar batch norm": Cost(1.1, 2.1),
    "depthwise convolution": Cost(2.8, 1 / 32),
    "flash attention": Cost(2),
    "efficient attention": Cost(2),
    "cudnn attention": Cost(2),
}


def seconds(kernels: Kernels, card: Card) -> float:
    """Return how long the card is busy with them."""
    return kernels.launches * LAUNCH_SECONDS + _running_seconds(kernels, card)


def least_seconds(kernels: Kernels, card: Card) -> float:
    """Return the time of their arithmetic alone, at a rate that no run beats."""
    if not kernels.arithmetic:
        return 0
    rate = _peak_rate(card, kernels.arithmetic)
    if "convolution" in kernels.kind:
        rate *= WINOGRAD
    elif "attention" in kernels.kind:  # it may use TF32 without being asked
        rate = max(rate, _peak_rate(card, "tf32"))
    return kernels.operations / (MOST_BOOST * rate)


def _running_seconds(kernels: Kernels, card: Card) -> float:
    if kernels.kind == "cpu":
        return kernels.traffic / CPU_BYTES
    if kernels.kind == "transfer":
        return kernels.traffic / TRANSFER_BYTES
    cost = COSTS.get(kernels.kind, Cost())
    one_pass = kernels.traffic / (BANDWIDTH_SHARE * card.peaks.memory * 1e9)
    moving = cost.passes * one_pass
    if cost.cycles or not kernels.arithmetic:
        return max(moving, cost.cycles * kernels.operations / _cycles(card))
    computing = kernels.operations / _rate(kernels, card)
    running = max(computing, moving) + (1 - OVERLAP) * min(computing, moving)
    if kernels.kind == "planar convolution" and _uses_tensor_cores(card, kernels.arithmetic):
        running += TRANSPOSES * one_pass
    return running


def _rate(kernels: Kernels, card: Card) -> float:
    """Return the operations a second that this kind of kernel reaches."""
    rate, flash = product_rate(card, kernels.arithmetic), GENERATIONS[card.capability].flash
    if kernels.kind == "unaligned product":
        return min(rate, UNALIGNED_LIMIT * _cycles(card))
    if "convolution" in kernels.kind:
        return 1 / (1 / (CONVOLUTION_SHARE * rate) + 1 / (CONVOLUTION_LIMIT * _cycles(card)))
    shares = {
        "flash attention": flash,
        "efficient attention": flash * EFFICIENT_ATTENTION,
        "cudnn attention": max(flash, CUDNN_ATTENTION),
    }
    return rate * shares.get(kernels.kind, 1)


def product_rate(card: Card, arithmetic: str) -> float:
    """Return the operations a second that it sustains in a large product."""
    generation, peaks = GENERATIONS[card.capability], card.peaks
    if _uses_tensor_cores(card, arithmetic):
        share = GEFORCE_SHARE if "GeForce" in card.title else PRODUCT_SHARE
        powered = generation.efficiency * sqrt(peaks.watts / peaks.tensor)
    else:
        share = FP32_SHARES[generation.lanes]
        powered = generation.efficiency * sqrt(peaks.watts / peaks.fp32) / FP32_POWER
    return min(share, powered) * _peak_rate(card, arithmetic)


def _peak_rate(card: Card, arithmetic: str) -> float:
    peaks = card.peaks
    if _uses_tensor_cores(card, arithmetic):
        return 1e12 * peaks.tensor * {"8-bit": 2, "16-bit": 1, "tf32": 0.5}[arithmetic]
    if arithmetic == "fp64" and card.capability in ("7.5", "8.6", "8.9", "10.3", "12.0"):
        return 1e12 * peaks.fp32 / 32
    return 1e12 * peaks.fp32


def _uses_tensor_cores(card: Card, arithmetic: str) -> bool:
    return arithmetic in ("8-bit", "16-bit") or (arithmetic == "tf32" and float(card.capability) >= 8)


def _cycles(card: Card) -> float:
    """Return the cycles of all its multiprocessors in a second."""
    return card.peaks.fp32 * 1e12 / (2 * GENERATIONS[card.capability].lanes)
