"""A recording inside a request, where it is a data URL so that the request is JSON like any other."""

import base64
import binascii
import io
import mimetypes
import os
import wave
from contextlib import suppress
from pathlib import Path
from typing import Any

from forebay.errors import InvalidParameters

LARGEST_AUDIO = 32 * 2**20
"""The limit on a recording in bytes, with which its job fits a message. vLLM's own limit is 25 MiB by default."""
_USUAL_BYTES_A_SECOND = 16_000
_SILENCE_RATE = 16_000
_HEADER_CHARACTERS = 4096
_UNKNOWN_TYPE = "application/octet-stream"


def audio_url(audio: Any, filename: str = "") -> str:
    """Return a recording as a data URL. A string is never a path, so a job cannot make a worker read its files."""
    try:
        if isinstance(audio, os.PathLike):
            with Path(audio).open("rb") as file:
                return audio_url(file)
        if isinstance(audio, io.BufferedIOBase | io.RawIOBase):
            audio, filename = audio.read(LARGEST_AUDIO + 1), str(getattr(audio, "name", ""))
    except OSError as error:
        raise InvalidParameters(f"Cannot read {error.filename or 'the recording'!r}: {error.strerror}") from None
    if isinstance(audio, str) and audio.startswith("data:") and ";base64," in audio[:200]:
        return audio
    if not isinstance(audio, bytes | bytearray):
        raise InvalidParameters(
            "Bad request field 'file': it has to be a data URL, or in Python bytes, a pathlib.Path or a binary file"
        )
    if not audio:
        raise InvalidParameters("The recording is an empty file")
    if len(audio) > LARGEST_AUDIO:
        raise InvalidParameters(f"The recording is over {LARGEST_AUDIO // 2**20} MiB. Compress it, or cut it in parts.")
    kind = mimetypes.guess_type("audio" + Path(filename).suffix)[0] or _UNKNOWN_TYPE
    return f"data:{kind};base64,{base64.b64encode(audio).decode()}"


def as_file(url: str) -> tuple[str, bytes]:
    """Return a name for the recording, by whose ending some servers tell its format, and its content."""
    head, _, data = url.partition(",")
    try:
        content = base64.b64decode(data)
    except (binascii.Error, ValueError):
        raise InvalidParameters("Bad request field 'file': its data URL is not in base64") from None
    return "audio" + (mimetypes.guess_extension(head[5:].partition(";")[0]) or ".wav"), content


def seconds_of(url: str) -> float:
    """Return a recording's length. It is exact for plain WAV, and for any other format it assumes 128 kbit/s."""
    start = url.find(",") + 1
    rate = _USUAL_BYTES_A_SECOND
    with suppress(wave.Error, EOFError, ValueError, RuntimeError):
        header = base64.b64decode(url[start : start + _HEADER_CHARACTERS])
        with wave.open(io.BytesIO(header)) as sound:
            rate = sound.getframerate() * sound.getnchannels() * sound.getsampwidth() or rate
    return (len(url) - start) * 3 / 4 / rate


def silence(seconds: float) -> str:
    """Return a silent recording, as a data URL."""
    with wave.open(content := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, _SILENCE_RATE, 0, "NONE", ""))
        sound.writeframes(bytes(2 * round(seconds * _SILENCE_RATE)))
    return f"data:audio/x-wav;base64,{base64.b64encode(content.getvalue()).decode()}"
