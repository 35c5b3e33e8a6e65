"""Finding the damage that decoders pass over. They draw what they could read, and leave the rest blank or gray."""

import re
import zlib
from typing import Any

import pypdfium2
import simplejpeg

from forebay.documents.orders import Unreadable

_JPEG_DAMAGE = re.compile(r"premature end|bad (huffman|arithmetic) code|instead of rst|progression", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_MOST_PADDING = 16
_FLATE_STREAM = re.compile(
    rb"/Filter\s*+\[?\s*+/FlateDecode\b(?:(?!endobj).){0,2000}?>>\s*+stream[ ]*+(?:\r\n?|\n)", re.DOTALL
)
_JOINT = re.compile(rb"%%EOF\s{0,8}%PDF-")
_STREAM_END = re.compile(rb"\s{0,4}endstream")
_FLUSH_MARK = b"\0\0\xff\xff"
_PIECE = 2**14


def check_jpeg(content: bytes, what: str) -> None:
    """Raise Unreadable if part of the picture is missing. libjpeg only warns of that, and Pillow drops its warnings."""
    try:
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        # A decoder that has lost its place often ends early. Some cameras only fill their data up with one byte.
        extra = int(found[1]) if (found := _LEFT_OVER.search(str(error))) else 0
        is_lost = extra > _MOST_PADDING and len(set(content[: content.rfind(b"\xff\xd9")][-_MOST_PADDING:])) > 1
        if is_lost or _JPEG_DAMAGE.search(str(error)):
            raise Unreadable("corrupt", f"{what} is damaged or cut short: {error}") from None


def check_pictures(page: Any, what: str) -> None:
    """Raise Unreadable if a picture on a PDF's page does not decode whole."""
    for picture in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
        filters = picture.get_filters(skip_simple=True)
        if filters in (["DCTDecode"], ["DCT"]):
            content = bytes(picture.get_data(decode_simple=True))
            check_jpeg(content, f"a picture on {what}")
            if _has_jpeg_header(content):
                continue
        try:
            if filters:
                picture.get_bitmap().close()
        except pypdfium2.PdfiumError:
            raise Unreadable("corrupt", f"a picture on {what} is damaged, and would be left blank") from None


def check_streams(pdf: bytes) -> None:
    """Raise Unreadable if a compressed part of a PDF, such as a page's text, does not unpack to its end."""
    if _JOINT.search(pdf):
        raise Unreadable("corrupt", "it is several PDF files joined byte for byte, of which only one would be read")
    # Those of an encrypted file cannot be unpacked here.
    for stream in () if b"/Encrypt" in pdf else _FLATE_STREAM.finditer(pdf):
        if not (_STREAM_END.match(pdf, stream.end()) or _unpacks(pdf, stream.end())):
            raise Unreadable(
                "corrupt", f"it is damaged or cut short: the data at byte {stream.end():,} does not unpack"
            )


def _has_jpeg_header(content: bytes) -> bool:
    try:
        simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return False
    return True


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
