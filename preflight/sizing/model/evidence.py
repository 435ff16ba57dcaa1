"""Weighing what a model's config, its weights and its name each say of it."""

from preflight.records.model import ModelSize, WeightsFile

AGREEMENT = 0.1  # dimensions describe a set of weights when their counts are this close
NAME_AGREEMENT = 0.25  # a name rounds its size, and may leave out the embeddings


def is_close(size: ModelSize | None, count: int | None, within: float = AGREEMENT) -> bool:
    """Tell whether a model has about this many parameters."""
    return bool(size and count and abs(size.parameters / count - 1) <= within)


def recounted(config: ModelSize | None, count: int, source: str) -> ModelSize:
    """Take the count of the weights. Dimensions that were only assumed are kept if they explain it."""
    if config and is_close(config, count):
        return config._replace(parameters=count, source=source, guessed=False)
    return ModelSize(count, source, approximate=True)


def combined(config: ModelSize | None, files: WeightsFile | None) -> ModelSize | None:
    """Join a config with the weights beside it."""
    size = config
    if config and config.guessed and not (files and files.parameters):
        size = config._replace(source="a config.json of an unknown family")
    # Quantized files pack several weights into one number, so their config knows better.
    elif files and files.parameters and (not config or (config.approximate and not config.quant_bits)):
        size = recounted(config, files.parameters, f"{files.format} headers")
    return size and size._replace(weights=files, dtype=(files.dtype if files else None) or size.dtype)


def with_name(found: ModelSize | None, named: ModelSize | None) -> ModelSize | None:
    """Complete a guess, or a bare count, by what the name tells."""
    if found is None:
        return named
    if not found.guessed:
        return _with_dimensions(found, named)
    if named is None or (named.approximate and is_close(found, named.parameters, NAME_AGREEMENT)):
        return found
    return named._replace(
        weights=found.weights,
        dtype=found.dtype,
        quant_bits=found.quant_bits or named.quant_bits,
        packed_bits=found.packed_bits or named.packed_bits,
    )


def _with_dimensions(counted: ModelSize, named: ModelSize | None) -> ModelSize:
    """Weights alone tell no dimensions. Those of a known model are taken where its count is theirs."""
    from preflight.sizing.model.networks import network_with

    is_confirmed = named and not named.approximate and is_close(named, counted.parameters)
    known = named if is_confirmed else network_with(counted.parameters)
    if known is None:
        return counted
    is_whole_pipeline = not is_close(known, counted.parameters)
    return counted._replace(
        parameters=known.parameters if is_whole_pipeline else counted.parameters,
        architecture=known.architecture,
        parts=known.parts,
        network=known.network,
        companions=known.companions or counted.companions,
        approximate=False,
    )
