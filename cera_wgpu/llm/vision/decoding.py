"""From an image as a user gives it to the RGB picture that a person sees."""

import base64
import io
import os
import re
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

import numpy as np

from cera_wgpu.errors import Error, FormatError, LimitError
from cera_wgpu.io.text import refuse_pointer
from cera_wgpu.llm.extras import extra

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_PIXELS, MOST_BYTES = 64_000_000, 64 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # of Pillow's others, some run programs
DATA_URL = re.compile(r"\s*data:[^,]{0,256}?(;base64)?,", re.IGNORECASE)


def url_bytes(url: str) -> bytes:
    """Returns what a data URL holds. No other URL is ever opened."""
    if not (start := DATA_URL.match(url)):
        raise FormatError(
            f"an image's URL must hold the image, as in data:image/png;base64,..., since none is ever "
            f"fetched; got {url!r:.80}"
        )
    _check_bytes((len(url) - start.end()) * 3 // 4)
    try:
        data = unquote_to_bytes(url[start.end() :])
        if start[1]:  # which some programs wrap into lines, write with - and _, or leave unpadded
            digits = b"".join(data.split()).rstrip(b"=")
            return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError as error:
        raise FormatError(f"an image's data URL is not valid base64: {error}") from None
    return data


def file_bytes(path: str | os.PathLike[str]) -> bytes:
    if isinstance(path, str) and re.match(r"data:|[a-z]{2,9}://", path, re.IGNORECASE):
        return url_bytes(path)
    file = Path(path).expanduser()
    try:
        if stat.S_ISDIR(file.stat().st_mode):
            raise FormatError(f"{path} is a folder, not an image")
        with file.open("rb") as opened:
            data = opened.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise FormatError(f"the image {path!s:.300}: {getattr(error, 'strerror', None) or error}") from None
    refuse_pointer(data, str(path))
    return data


def _check_bytes(count: int) -> None:
    if count > MOST_BYTES:
        raise LimitError(f"an image's file can have {MOST_BYTES >> 20} MiB at most")


def picture(given: object) -> "Picture":
    """Decodes a file's bytes or a PIL image. It is turned upright, and what is transparent becomes white."""
    pillow = extra("PIL.Image", "vision")
    if not isinstance(given, bytes | pillow.Image):
        raise FormatError(f"an image is a path, bytes or a PIL image, got a {type(given).__name__}")
    try:
        image: Any = given
        if isinstance(given, bytes):
            _check_bytes(len(given))
            image = pillow.open(io.BytesIO(given), formats=FORMATS)  # which reads only the header
        width, height = image.size
        if width * height > MOST_PIXELS:
            raise LimitError(f"an image can have {MOST_PIXELS:,} pixels at most, got {width} by {height}")
        if not width * height:
            raise FormatError("the image has no pixels")
        return _in_rgb(extra("PIL.ImageOps").exif_transpose(image))
    except Error:
        raise
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise LimitError(f"an image can have {MOST_PIXELS:,} pixels at most") from None
    except pillow.UnidentifiedImageError:
        start = f"it starts with {given[:16]!r}" if isinstance(given, bytes) and given else "it is empty"
        raise FormatError(f"the image is damaged, or none of {', '.join(FORMATS)}: {start}") from None
    except Exception as error:  # the decoders raise errors of many types
        raise FormatError(f"the image cannot be decoded: {error!s:.200}") from None


def _in_rgb(image: "Picture") -> "Picture":
    from PIL import Image, ImageCms

    if image.mode.startswith(("I", "F")):  # of which Pillow would keep only the darkest 256 levels
        values = np.asarray(image)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        grey = np.rint(np.nan_to_num(values.astype(np.float32) * (255 / white))).clip(0, 255)
        grey[values == image.info.get("transparency")] = 255
        image = Image.fromarray(grey.astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
