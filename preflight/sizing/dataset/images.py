"""An image's decoded size, from its header."""

import struct

import imagesize

from preflight.sizing.dataset.formats import TENSOR_OVERHEAD_BYTES, Piece, Position

RGB = 3
PILLOW_RGB = 4  # a Pillow image pads each pixel
# Deflate shrinks data 1,032 times at best, and a pixel may be one bit. A large image that claims more is lying.
MAX_PIXELS_PER_BYTE = 1032 * 8
LARGE_PIXELS = 2**24
MAX_TIFF_PIXEL_BYTES = 8  # 16-bit RGBA; a larger file raises it

_PNG, _TIFF = b"\x89PNG", (b"II", b"MM")


def read_image(position: Position) -> Piece:
    """Size an image with its own channels. A script may drop the alpha channel, or make RGB of grey."""
    head = position.file.read(32)
    try:
        info = imagesize.get_info(position.file, dpi=False, colors=False)
    except (ValueError, struct.error, LookupError, ArithmeticError, AttributeError):
        raise ValueError("its header is damaged") from None
    pixels = info.width * info.height
    if info.width <= 0 or info.height <= 0:
        raise ValueError("not an image")
    if pixels > max(LARGE_PIXELS, position.size * MAX_PIXELS_PER_BYTE):
        raise ValueError("its header claims more pixels than the file can hold")
    channels = info.channels if 0 < info.channels <= 4 else RGB
    least = min(channels, RGB) if info.channels > 0 and not head.startswith(b"GIF") else 1
    depth = 2 if head.startswith(_PNG) and head[24] == 16 else 1
    most = pixels * depth * (RGB if channels == 1 else PILLOW_RGB)
    if head.startswith(_TIFF):  # its depth and its pages are not read
        most = max(pixels * MAX_TIFF_PIXEL_BYTES, position.size)
    return Piece(
        disk=position.size,
        samples=1,
        ram=pixels * channels * depth,
        low=pixels * least,
        high=most + TENSOR_OVERHEAD_BYTES,
        values=pixels * channels,
        dtype="uint16" if depth == 2 else "uint8",
    )
