"""Finding the damage that decoders pass over. They draw what they could read, and leave the rest blank or gray."""

import re
import zlib
from contextlib import suppress
from typing import IO, Any

import pypdfium2
import pyvips

from forebay.documents.job import Unreadable

_DAMAGE = re.compile(
    r".*(premature|bad (huffman|arithmetic) code|bad code word|length mismatch|instead of rst|progression|no image).*",
    re.IGNORECASE,
)
_JPEG_END = b"\xff\xd9"
_SEQUENTIAL_FRAMES = (b"\xff\xc0", b"\xff\xc1")
_STRIP_ROWS = 8
"""libvips looks for warnings before each strip of so many rows, and so misses those of the last."""
_LEAST_STRIPS = 50
_FLATE_STREAM = re.compile(
    rb"/Filter\s*+\[?\s*+/FlateDecode\b(?:(?!endobj).){0,2000}?>>\s*+stream[ ]*+(?:\r\n?|\n)", re.DOTALL
)
_JOINT = re.compile(rb"%%EOF\s{0,8}%PDF-")
_STREAM_END = re.compile(rb"\s{0,4}endstream")
_FLUSH_MARK = b"\0\0\xff\xff"
_PIECE = 2**14

pyvips.cache_set_max(0)


def check_jpeg(content: bytes, what: str) -> None:
    """Raise Unreadable if part of the picture is missing. libjpeg only warns of that, and Pillow drops its warnings."""
    try:
        height = pyvips.Image.jpegload_buffer(content).height
        shrink = next((each for each in (8, 4, 2) if height >= each * _STRIP_ROWS * _LEAST_STRIPS), 1)
        _decode_strictly(content, shrink)
    except pyvips.Error as error:
        _check_complaint(str(error), what)
        return
    # A decoder that has lost its place may end early. Then there is data for rows that the picture does not have.
    if taller := _with_height(content, height + 16 + 3 * _STRIP_ROWS * shrink):
        with suppress(pyvips.Error):
            _decode_strictly(taller, shrink)
            raise Unreadable("corrupt", f"{what} is damaged: its picture ends before its data does")


def check_tiff(file: IO[bytes]) -> None:
    """Raise Unreadable if the first page does not decode whole. libtiff fills in the lines that it cannot read."""
    source = pyvips.SourceCustom()
    source.on_read(file.read)
    source.on_seek(file.seek)
    try:
        pyvips.Image.tiffload_source(source, fail_on="warning", access="sequential").avg()
    except pyvips.Error as error:
        _check_complaint(str(error), "a page")


def check_pictures(page: Any, what: str) -> None:
    """Raise Unreadable if a picture on a PDF's page does not decode whole."""
    for picture in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
        filters = picture.get_filters(skip_simple=True)
        if filters in (["DCTDecode"], ["DCT"]):
            content = bytes(picture.get_data(decode_simple=True))
            check_jpeg(content, f"a picture on {what}")
            with suppress(pyvips.Error):
                # Where its header can be read, that check has decoded it.
                pyvips.Image.jpegload_buffer(content)
                continue
        try:
            if filters:
                picture.get_bitmap().close()
        except pypdfium2.PdfiumError:
            raise Unreadable("corrupt", f"a picture on {what} is damaged, and would be left blank") from None


def check_streams(pdf: bytes) -> None:
    """Raise Unreadable if the file is several PDFs joined, or a compressed part of it does not unpack to its end."""
    if _JOINT.search(pdf):
        raise Unreadable("corrupt", "it is several PDF files joined byte for byte, of which only one would be read")
    # Those of an encrypted file cannot be unpacked here.
    for stream in () if b"/Encrypt" in pdf else _FLATE_STREAM.finditer(pdf):
        if not (_STREAM_END.match(pdf, stream.end()) or _unpacks(pdf, stream.end())):
            raise Unreadable(
                "corrupt", f"it is damaged or cut short: the data at byte {stream.end():,} does not unpack"
            )


def _decode_strictly(jpeg: bytes, shrink: int) -> None:
    pyvips.Image.jpegload_buffer(jpeg, shrink=shrink, fail_on="warning", access="sequential").avg()


def _check_complaint(complaint: str, what: str) -> None:
    """Pass over the warnings that many sound files draw, such as for a tag that is not known."""
    if found := _DAMAGE.search(complaint):
        raise Unreadable("corrupt", f"{what} is damaged or cut short: {found[0].rpartition(': ')[2]}")


def _with_height(jpeg: bytes, height: int) -> bytes | None:
    """Return the file with another height in its header, or None if it is progressive, or padded at its end."""
    at = 2
    while jpeg[at : at + 1] == b"\xff" and not jpeg.startswith(_SEQUENTIAL_FRAMES, at):
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    end = jpeg.find(_JPEG_END, at)
    if not jpeg.startswith(_SEQUENTIAL_FRAMES, at) or height >= 2**16 or len(set(jpeg[end - 16 : end])) == 1:
        return None
    return jpeg[: at + 5] + height.to_bytes(2) + jpeg[at + 7 :]


def _unpacks(pdf: bytes, start: int) -> bool:
    """Some programs leave out the checksum, or the last block's mark, and all readers allow it."""
    unpacker, checksum, at = zlib.decompressobj(-zlib.MAX_WBITS), 1, start + 2
    try:
        while not unpacker.eof and (piece := pdf[at : at + _PIECE]):
            checksum = zlib.adler32(unpacker.decompress(piece), checksum)
            at += len(piece)
    except zlib.error:
        pass
    if not unpacker.eof:
        return pdf[start : pdf.find(b"endstream", start)].rstrip(b"\r\n").endswith(_FLUSH_MARK)
    end = at - len(unpacker.unused_data)
    return pdf[end : end + 4] == checksum.to_bytes(4) or bool(_STREAM_END.match(pdf, end))
