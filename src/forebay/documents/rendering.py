"""From a page of a file to an image that a model can read: upright, 8-bit, opaque and within a pixel budget."""

import io
import math
from collections.abc import Sequence
from typing import IO, NamedTuple

import pillow_heif
import pypdfium2
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageStat, UnidentifiedImageError

from forebay.documents import damage, file_types, tiff
from forebay.documents.job import MOST_PAGES, Unreadable, Wanted
from forebay.documents.orientation import likely_turns

MOST_PIXELS = 250_000_000
"""The most pixels of a stored image. A phone's largest photo has 200 million."""

_HIGHEST_DPI = 300
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF", "GIF", "BMP", "JPEG2000")
_FAINTEST_INK = 230
_PASSWORD_ERRORS = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)

# Checked here instead, for each page and with a message of ours.
Image.MAX_IMAGE_PIXELS = None
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)


class Page(NamedTuple):
    pages: int
    """The number of pages in the document, or 0 if the page was asked for by its offset."""
    media_type: str
    content: bytes
    is_unchanged: bool = False
    other_turns: Sequence[int] = ()
    offsets: Sequence[int] = ()


def render(file: IO[bytes], wanted: Wanted) -> Page:
    """Draw the page that is wanted, or raise Unreadable."""
    start = file.read(file_types.START_BYTES)
    file.seek(0)
    if not (file_types.is_pdf(start) or file_types.is_image(start)):
        raise Unreadable("corrupt", f"it is not a {file_types.NAMES} file" if start else "the file is empty")
    try:
        return (_of_pdf if file_types.is_pdf(start) else _of_tiff if tiff.is_tiff(start) else _of_image)(file, wanted)
    except Unreadable:
        raise
    except MemoryError:
        raise Unreadable("too_large", f"page {wanted.page + 1} needs too much memory to decode") from None
    except UnidentifiedImageError:
        raise Unreadable("corrupt", "it is damaged or cut short, or of a rare variant of its format") from None
    except Exception as error:
        # The code may be left from an earlier file.
        if getattr(error, "err_code", None) in _PASSWORD_ERRORS and file.seek(0) == 0 and b"/Encrypt" in file.read():
            raise Unreadable("encrypted", "it is encrypted. Save a copy without the password") from None
        # A decoder raises errors of every kind at a damaged file.
        raise Unreadable("corrupt", f"it is damaged or cut short: {error}") from None


def _of_pdf(file: IO[bytes], wanted: Wanted) -> Page:
    pdf = pypdfium2.PdfDocument(file)
    try:
        count = _checked_count(len(pdf))
        if not wanted.page:
            file.seek(0)
            damage.check_streams(file.read())
        # Or a filled form would come out blank.
        pdf.init_forms()
        page = pdf[wanted.page]
        damage.check_pictures(page, f"page {wanted.page + 1}")
        width, height = page.get_size()
        # The renderer rounds up, which the fitting below would have to undo.
        scale = min(_HIGHEST_DPI / 72, 0.998 * math.sqrt(wanted.max_pixels / (width * height)))
        image = _fitted(page.render(scale=scale).to_pil().convert("RGB"), wanted.max_pixels)
        return _encoded(image, count, _turns_of(image, wanted))
    finally:
        pdf.close()


def _of_tiff(file: IO[bytes], wanted: Wanted) -> Page:
    offsets = [] if wanted.offset else tiff.page_offsets(file, MOST_PAGES)
    count = _checked_count(len(offsets))
    page = _of_image(tiff.starting_at(file, wanted.offset or offsets[wanted.page]), wanted)
    return page._replace(pages=count, offsets=offsets)


def _of_image(file: IO[bytes], wanted: Wanted) -> Page:
    with Image.open(file, formats=_FORMATS) as stored:
        # The further frames of a JPEG are a phone's preview, and a TIFF file is opened at its page.
        count = 1 if stored.format in ("MPO", "TIFF") else _checked_count(getattr(stored, "n_frames", 1))
        if count > 1:
            stored.seek(wanted.page)
        width, height = stored.size
        if width * height > MOST_PIXELS:
            raise Unreadable(
                "too_large", f"it has {width:,} by {height:,} pixels, and the limit is {MOST_PIXELS:,} in all"
            )
        _check_whole(file, stored)
        if _is_fit_to_send(stored, wanted.max_pixels):
            stored.load()
            if (turns := _turns_of(stored, wanted))[0]:
                return _encoded(stored, 1, turns)
            file.seek(0)
            return Page(1, Image.MIME[stored.format or ""], file.read(), is_unchanged=True, other_turns=turns[1:])
        # A JPEG decodes several times faster at a half, a quarter or an eighth of its size.
        stored.draft(None, _size_within(stored.size, wanted.max_pixels))
        stretch = _stretch_of(stored)
        ImageOps.exif_transpose(stored, in_place=True)
        image = _fitted(_opaque(stored), wanted.max_pixels, stretch)
        return _encoded(image, count, _turns_of(image, wanted))


def _check_whole(file: IO[bytes], stored: Image.Image) -> None:
    file.seek(0)
    kind = stored.format
    if kind in ("JPEG", "MPO"):
        damage.check_jpeg(file.read(), "it")
    elif kind == "TIFF" and stored.info.get("compression") in ("group4", "jpeg"):
        damage.check_tiff(file)
    elif kind == "PNG":
        # Decoding does not look at the checksums.
        Image.open(file, formats=["PNG"]).verify()


def _turns_of(image: Image.Image, wanted: Wanted) -> list[int]:
    return likely_turns(image) if wanted.turn is None else [wanted.turn]


def _checked_count(pages: int) -> int:
    if pages > MOST_PAGES:
        raise Unreadable("too_large", f"it has more than {MOST_PAGES:,} pages. Split it")
    return pages


def _is_fit_to_send(image: Image.Image, max_pixels: int) -> bool:
    pixels = image.width * image.height
    return (
        image.format in ("PNG", "JPEG")
        and image.mode in ("RGB", "L")
        and pixels <= max_pixels
        and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        and not image.has_transparency_data
        and not getattr(image, "is_animated", False)
    )


def _stretch_of(image: Image.Image) -> float:
    """Return how far to stretch the page. A fax has half as many lines to the inch as it has dots in a line."""
    across, down = image.info.get("dpi", (1, 1)) if image.format == "TIFF" else (1, 1)
    stretch = float(across) / float(down) if across and down else 1
    if not 0.25 <= stretch <= 4:
        return 1
    return 1 / stretch if image.getexif().get(ExifTags.Base.Orientation, 1) >= 5 else stretch


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _in_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            return (
                ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
        except ImageCms.PyCMSError:
            return image.convert("RGB")
    if image.has_transparency_data:
        # What is transparent is often black underneath, and so is the text.
        layer = image.convert("RGBA")
        on_white = _on_paper(layer, "white")
        is_blank = ImageStat.Stat(on_white.convert("L")).extrema[0][0] > _FAINTEST_INK
        return _on_paper(layer, "black") if is_blank else on_white
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _on_paper(layer: Image.Image, color: str) -> Image.Image:
    paper = Image.new("RGB", layer.size, color)
    paper.paste(layer, mask=layer)
    return paper


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep image to 8 bits. Pillow's own conversion cuts off at 255, which leaves a scan white."""
    values = image.convert("F") if image.mode in ("I", "F") else image.convert("I").convert("F")
    brightest = float(values.getextrema()[1])  # type: ignore[arg-type]
    white = 1 if brightest <= 1 else max(2 ** math.ceil(math.log2(brightest + 1)) - 1, 255)
    gray = values.point(lambda value: value * (255 / white)).convert("L")
    # Pillow heeds this tag only up to 8 bits.
    return ImageOps.invert(gray) if image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0 else gray


def _fitted(image: Image.Image, max_pixels: int, stretch: float = 1) -> Image.Image:
    size = _size_within((image.width, max(round(image.height * stretch), 1)), max_pixels)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def _size_within(size: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    scale = min(math.sqrt(max_pixels / (size[0] * size[1])), 1)
    width, height = (min(max(int(side * scale), 1), max_pixels) for side in size)
    return width, height


def _encoded(image: Image.Image, count: int, turns: list[int]) -> Page:
    """Return the image as JPEG. PNG would take ten times as long to write, and for a photo five times the bytes."""
    content = io.BytesIO()
    image.rotate(turns[0], expand=True).save(content, "JPEG", quality=92, exif=b"", comment=b"")
    return Page(count, "image/jpeg", content.getvalue(), other_turns=turns[1:])
