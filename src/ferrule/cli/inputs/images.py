"""Images: PGM and PPM, PNG and JPEG, at their full depth."""

from __future__ import annotations

import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ferrule.cli.inputs import fitting
from ferrule.engine.networks.graph import Input
from ferrule.errors import FileError
from ferrule.files import open_input
from ferrule.ir.types import SCALARS
from ferrule.runtime import limits
from ferrule.runtime.host_arrays import NUMPY_TYPES, Array, format_shape

_GAP = rb"(?:\s|#[^\r\n]*+)++"
_NETPBM_HEADER = re.compile(rb"P([2356])" + (_GAP + rb"(\d{1,18})") * 3 + rb"(?:#[^\r\n]*)?\s")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601.


def has_signature(start: bytes) -> bool:
    is_netpbm = re.match(rb"P[2356][\s#]", start) is not None
    return is_netpbm or start.startswith((_PNG_SIGNATURE, b"\xff\xd8\xff"))


def _check_size(width: int, height: int) -> None:
    limits.check("the number of pixels", width * height, limits.IMAGE_PIXELS)
    if not width * height:
        raise FileError("the image has no pixels")


def _read_netpbm(path: Path) -> tuple[Array, int]:
    """Pillow would rescale samples whose maximum is not 255, and cut colour ones to 8 bits."""
    with open_input(path) as file:
        header = _NETPBM_HEADER.match(file.read(1 << 16))
        if not header:
            raise FileError("its header must give a width, a height and the largest value")
        kind, width, height, white = map(int, header.groups())
        _check_size(width, height)
        if not 0 < white < 1 << 16:
            raise FileError(f"its largest value must be from 1 to 65535, but is {white}")
        file.seek(header.end())
        body = file.read()
    count = width * height * (3 if kind in (3, 6) else 1)
    samples: Array
    if kind in (5, 6):
        dtype = np.dtype(">u2" if white > 255 else "u1")
        if body[count * dtype.itemsize :].strip() or header[0][-1:] + body[:1] == b"\r\n":
            count_held = len(body) // dtype.itemsize
        else:
            count_held = min(count, len(body) // dtype.itemsize)
        samples = np.frombuffer(body, dtype, count_held)
    else:
        body = re.sub(rb"#[^\r\n]*", b"", body).strip()
        if wrong := re.search(rb"[^\d\s]\S*|\d{19}", body):
            raise FileError(f"expected a pixel's value, got {wrong[0][:20]!r}")
        samples = np.fromstring(body, np.int64, sep=" ")
    if samples.size != count:
        raise FileError(f"its header describes {count:,} values, but it holds {samples.size:,}")
    if samples.max() > white:
        raise FileError(f"it holds the value {samples.max()}, above its stated largest, {white}")
    return samples.astype(np.uint16).reshape(height, width, -1), white


def _read_deep_png(path: Path, orientation: int) -> Array:
    """Pillow keeps only the high byte of 16-bit samples, unless they are plain grey."""
    import png

    try:
        with open_input(path) as file:
            width, height, rows, _ = png.Reader(file=file).read()
            pixels = np.stack([np.asarray(row, np.uint16) for row in islice(rows, height)])
    except (png.Error, zlib.error, EOFError) as error:
        raise ValueError(error) from None
    planes = [Image.fromarray(x) for x in pixels.reshape(height, width, -1).transpose(2, 0, 1)]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = orientation
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes])


def _read_compressed(path: Path) -> tuple[Array, int]:
    try:
        with (
            open_input(path) as file,
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        ):
            start = file.read(25)
            is_deep = start.startswith(_PNG_SIGNATURE) and start[24:] == b"\x10"
            with Image.open(file, formats=["PNG", "JPEG"]) as opened:
                _check_size(*opened.size)
                if is_deep and opened.mode in ("RGB", "RGBA", "LA"):
                    orientation = opened.getexif().get(ExifTags.Base.Orientation, 1)
                    return _read_deep_png(path, orientation), 65535
                image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError:
        raise FileError(f"it has more than the limit of {limits.IMAGE_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise FileError(f"it cannot be decoded: {error}") from None
    if image.mode in ("P", "1", "CMYK"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.atleast_3d(np.asarray(image)).astype(np.uint16), 65535 if is_deep else 255


def _layouts(pixels: Array, wanted: Input) -> Iterator[Array]:
    """The arrangements of [height, width, channels] that the input's shape could mean."""
    channels, shape = pixels.shape[2], wanted.shape
    if channels == 1:
        if len(shape) >= 3 and shape[-1] == 1:
            yield pixels
        yield pixels[..., 0]
        if fitting.can_flatten(pixels.shape[:2], shape):
            yield pixels.reshape(-1)
    # Channels never go on a dynamic axis beside fixed ones, where they would pass for a batch.
    elif len(shape) >= 3:
        if shape[-3] == channels or (len(shape) > 3 and shape[-1] != channels):
            yield pixels.transpose(2, 0, 1)
        if shape[-1] == channels:
            yield pixels


def _versions(pixels: Array, white: int) -> Iterator[tuple[Array, str]]:
    """The image with each number of channels that it can have, and what that loses."""
    has_alpha = pixels.shape[2] in (2, 4)
    colour = pixels[..., :-1] if has_alpha else pixels
    if has_alpha and (pixels[..., -1] != white).any():
        yield pixels, ""
        raise FileError("it has transparent pixels; save it on a solid background")
    if (colour == colour[..., :1]).all():
        yield colour[..., :1], ""
        yield colour[..., :1].repeat(3, axis=2), ""
    yield colour, ""
    yield pixels, ""
    if colour.shape[2] == 3:
        yield np.rint(colour @ _LUMA)[..., None], "its colours were turned to grey"


def read_image(path: Path, wanted: Input, note: Callable[[str], None]) -> Array:
    """Scaled to [0, 1] for a float input, and as stored for any other."""
    with open_input(path) as file:
        is_netpbm = file.read(1) == b"P"
    pixels, white = _read_netpbm(path) if is_netpbm else _read_compressed(path)
    for version, loss in _versions(pixels, white):
        for layout in _layouts(version, wanted):
            if fitting.fits(layout.shape, wanted.shape):
                if loss:
                    note(loss)
                if SCALARS[wanted.dtype].is_float:
                    return (layout / white).astype(NUMPY_TYPES[wanted.dtype])
                return layout
    raise FileError(
        f"expected the shape {format_shape(wanted.shape)}, but the image is {pixels.shape[0]} "
        f"high and {pixels.shape[1]} wide; resize it"
    )
