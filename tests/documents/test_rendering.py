import io
import os
import random
import signal
import struct
import zlib
from contextlib import suppress

import psutil
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from forebay.documents import decoders, rendering
from forebay.documents.decoders import Decoders
from forebay.documents.job import Unreadable, Wanted
from tests.documents.pages import BLUE, RED, corners, letter, page, saved

WHITE, GRAY, BLACK = (255, 255, 255), (128, 128, 128), (0, 0, 0)
# As in a decoder's process.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rendered(content, number=0, max_pixels=10**6):
    made = rendering.render(io.BytesIO(content), Wanted(number, max_pixels))
    return made, Image.open(io.BytesIO(made.content))


def rewritten(pdf, change):
    writer, file = pypdf.PdfWriter(clone_from=io.BytesIO(pdf)), io.BytesIO()
    change(writer)
    writer.write(file)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "turn"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_photo_is_turned_upright_once(kind, orientation, turn):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation

    _, image = rendered(saved(page().transpose(Image.Transpose[turn]), kind, exif=tags))

    assert (image.size, corners(image), dict(image.getexif())) == ((200, 100), [RED, WHITE], {})


def deep(mode, white):
    image = Image.new(mode, (200, 100), white)
    image.paste(Image.new(mode, (100, 50), white / 2 if mode == "F" else white // 2))
    return image


def see_through(mode):
    image = Image.new("RGBA", (200, 100), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 100, 50))
    return image.convert(mode)


@pytest.mark.parametrize(
    ("image", "kind", "color"),
    [
        (page().convert("CMYK"), "JPEG", RED),
        (page().convert("CMYK"), "TIFF", RED),
        (page().convert("P"), "PNG", RED),
        (page(BLACK).convert("1"), "TIFF", BLACK),
        (deep("I;16", 65535), "PNG", GRAY),
        (deep("I;16", 4095), "TIFF", GRAY),
        (deep("I;16B", 65535), "TIFF", GRAY),
        (deep("F", 1.0), "TIFF", GRAY),
        *((see_through(mode), "PNG", BLACK) for mode in ("RGBA", "LA", "P")),
        (see_through("RGBA"), "WEBP", BLACK),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
def test_colors_come_out_right(image, kind, color):
    made, image = rendered(saved(image, kind))

    assert (corners(image), made.is_unchanged) == ([color, WHITE], False)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "PDF"])
def test_a_large_page_fills_its_pixel_budget_and_keeps_its_shape(kind):
    _, image = rendered(saved(page(size=(2000, 1000)), kind), max_pixels=50_000)

    assert 48_000 < image.width * image.height <= 50_000
    assert image.width / image.height == pytest.approx(2, abs=0.03)


def test_an_image_that_needs_nothing_is_sent_as_it_is():
    content = saved(page(), "PNG")

    assert rendered(content)[0][:4] == (1, "image/png", content, True)


def test_a_fax_is_stretched_to_its_true_shape():
    assert rendered(saved(page().convert("1"), "TIFF", dpi=(200, 100)))[1].size == (200, 200)


@pytest.mark.parametrize("kind", ["TIFF", "PDF"])
def test_each_page_of_a_file_is_rendered(kind):
    content = saved(page(RED), kind, page(BLUE))

    assert [(made.pages, corners(image)[0]) for made, image in (rendered(content, n) for n in (0, 1))] == [
        (2, RED),
        (2, BLUE),
    ]


def test_a_pdf_may_be_turned_or_locked_against_editing_or_start_late():
    sideways = saved(page().transpose(Image.Transpose.ROTATE_90), "PDF")
    turned = rewritten(sideways, lambda pdf: pdf.pages[0].rotate(90))
    locked = rewritten(turned, lambda pdf: pdf.encrypt("", "owner"))

    for content in (turned, locked, b"Content-Type: application/pdf\n\n" + turned):
        assert corners(rendered(content)[1]) == [RED, WHITE]


def png_that_claims(width, height):
    content = saved(page(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "corrupt"),
        (b"<html>Not found</html>", "corrupt"),
        *(
            (saved(Image.effect_noise((99, 99), 50), kind)[:2000], "corrupt")
            for kind in ("PNG", "JPEG", "WEBP", "TIFF", "PDF")
        ),
        (rewritten(saved(page(), "PDF"), lambda pdf: pdf.encrypt("secret")), "encrypted"),
        (png_that_claims(100_000, 100_000), "too_large"),
        (saved(page(), "PDF", *[page()] * 3), "too_large"),
        (saved(page(), "TIFF", *[page()] * 20), "too_large"),
    ],
    ids=lambda value: ascii(value[:9]),
)
def test_a_file_that_cannot_be_read_says_why(monkeypatch, content, code):
    monkeypatch.setattr(rendering, "MOST_PAGES", 3)

    with pytest.raises(Unreadable) as raised:
        rendered(content)

    assert raised.value.code == code


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "TIFF", "PDF"]), st.integers())
def test_a_damaged_file_is_a_page_within_the_budget_or_unreadable(kind, seed):
    chance, content = random.Random(seed), bytearray(saved(page(size=(40, 20)), kind))
    for _ in range(3):
        content[chance.randrange(min(len(content), 300))] = chance.randrange(256)

    with pytest.MonkeyPatch.context() as patch, suppress(Unreadable):
        patch.setattr(rendering, "MOST_PIXELS", 10**6)
        _, image = rendered(bytes(content), max_pixels=10_000)
        assert image.width * image.height <= 10_000


def test_a_decoder_that_dies_is_replaced_and_one_that_hangs_fails_its_file(monkeypatch, tmp_path):
    content = saved(page(), "PNG")
    os.mkfifo(never := tmp_path / "never")
    with Decoders(1) as pool:
        pool.render(content, Wanted(0, 10**6)).result()
        (decoder,) = (
            each for each in psutil.Process().children() if "forebay.documents.decoder_main" in each.cmdline()
        )
        decoder.send_signal(signal.SIGSEGV)

        assert pool.render(content, Wanted(0, 10**6)).result().url.startswith("data:image/png;base64,")
        monkeypatch.setattr(decoders, "PAGE_SECONDS", 0.2)
        with pytest.raises(Unreadable, match=r"takes more than 0\.2 s"):
            pool.render(never, Wanted(0, 10**6)).result()


def test_white_ink_on_nothing_is_put_on_black():
    image = Image.new("RGBA", (200, 100))
    image.paste("white", (0, 0, 100, 50))

    assert corners(rendered(saved(image, "PNG"))[1]) == [WHITE, BLACK]


def test_a_tiff_that_is_cut_anywhere_never_passes_for_a_shorter_one():
    content = saved(page(size=(4, 4)), "TIFF", *[page(size=(4, 4))] * 2, compression="tiff_lzw")

    counts = set()
    for cut in range(8, len(content) + 1):
        with suppress(Unreadable):
            counts.add(rendered(content[:cut])[0].pages)

    assert counts == {3}


@pytest.mark.parametrize("kind", ["HEIF", "AVIF", "GIF", "BMP", "JPEG2000"])
def test_the_pictures_of_phones_and_old_scanners_are_read(kind):
    made, image = rendered(saved(page(), kind))

    assert (made.media_type, corners(image)) == ("image/jpeg", [RED, WHITE])


@pytest.mark.parametrize("kind", ["PNG", "PDF", "TIFF"])
@pytest.mark.parametrize("turn", [0, 90, 270])
def test_a_scan_that_lies_sideways_is_turned_upright(kind, turn):
    _, image = rendered(saved(letter().rotate(turn, expand=True), kind))

    assert (corners(image)[0], image.height > image.width) == (RED, True)


def overwritten(content, after, skip, filler):
    at = content.index(after) + skip
    return content[:at] + filler + content[at + len(filler) :]


def with_deflated_text(pdf):
    def write(writer):
        stream = pypdf.generic.ContentStream(None, None)
        stream.set_data(b"".join(b"%d 9 m 90 %d l S\n" % (n, n * n % 97) for n in range(200)))
        writer.pages[0].replace_contents(stream)
        writer.pages[0].compress_content_streams()

    return rewritten(pdf, write)


@pytest.mark.parametrize(
    ("whole", "damage"),
    [
        (saved(letter(), "PDF"), (b"\xff\xda", 9000, b"\xff\xd9")),
        (saved(letter(), "PDF"), (b"\xff\xd8", 2, bytes(700))),
        (saved(letter(), "JPEG"), (b"\xff\xda", 9000, b"\xff\xd9")),
        (saved(letter(), "JPEG"), (b"\xff\xda", 6000, bytes(4096))),
        (saved(letter().crop((0, 0, 600, 707)), "JPEG"), (b"\xff\xda", 3000, b"\x28\xa2\x8a\x00" * 500)),
        (saved(letter().convert("1"), "TIFF", compression="group4"), (b"II", 800, bytes(300))),
        (with_deflated_text(saved(page(), "PDF")), (b"stream\nx", 300, bytes(40))),
    ],
    ids=["half gray", "blank", "ended early", "a lost sector", "out of step", "a fax", "text"],
)
def test_a_page_that_does_not_decode_whole_is_corrupt(whole, damage):
    assert rendered(whole)[0].pages == 1
    with pytest.raises(Unreadable, match="corrupt"):
        rendered(overwritten(whole, *damage))


def test_a_jpeg_with_padding_or_something_after_its_end_is_whole():
    content = saved(letter(), "JPEG")

    for each in (content[:-2] + bytes(500) + content[-2:], content + b"a video"):
        assert rendered(each)[0].is_unchanged


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_a_page_of_a_tiff_is_reached_without_reading_those_before_it(tmp_path, options):
    content = saved(page(RED), "TIFF", *[page(RED)] * 8, page(BLUE), **options)
    first = rendered(content)[0]
    (path := tmp_path / "a.tif").write_bytes(content[: first.offsets[4]] + bytes(40) + content[first.offsets[4] + 40 :])

    with path.open("rb") as on_disk:
        for file in (on_disk, io.BytesIO(path.read_bytes())):
            last = rendering.render(file, Wanted(9, 10**6, offset=first.offsets[9]))
            assert (first.pages, corners(Image.open(io.BytesIO(last.content)))[0]) == (10, BLUE)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "HEIF"])
def test_each_frame_is_a_page(kind):
    made, image = rendered(saved(page(RED), kind, page(BLUE)), 1)

    assert (made.pages, corners(image)[0]) == (2, BLUE)


def test_pdf_files_that_were_joined_byte_for_byte_are_corrupt():
    with pytest.raises(Unreadable, match="several PDF files"):
        rendered(saved(page(RED), "PDF") + saved(page(BLUE), "PDF"))


@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.booleans(),
    st.sampled_from(["L", "RGB", "CMYK"]),
    st.sampled_from([0, 2]),
)
def test_a_sound_jpeg_of_any_size_is_not_taken_for_damaged(width, height, progressive, mode, subsampling):
    noise = Image.frombytes("RGB", (width, height), random.Random(width).randbytes(3 * width * height))

    assert rendered(saved(noise.convert(mode), "JPEG", progressive=progressive, subsampling=subsampling))[0].pages == 1
