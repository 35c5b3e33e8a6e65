"""A classifier and Whisper on real vLLM, through the gateway and `forebay run`."""

import json
import shutil
import subprocess

import pytest

from tests.real.comparing import check_recording, check_same_replies
from tests.real.conftest import KEY, RERANKER, WHISPER, needs_vllm
from tests.support.gateway import Gateway
from tests.support.processes import FOREBAY, run, variables
from tests.support.programs import lacking

pytestmark = needs_vllm


def tenant_at(cell, folder, server):
    return Gateway(cell, folder / "files", servers=server, server_api_key=KEY, gateway__wait_seconds=60).tenant()


@pytest.fixture
def speak(tmp_path):
    if not shutil.which("espeak-ng"):
        lacking("espeak-ng")

    def speak(text, path):
        subprocess.run(["espeak-ng", "-s", "130", "-w", path, text], check=True)
        return path

    return speak


def test_a_cross_encoder_answers_as_it_does_directly(cell, tmp_path, reranker_server):
    paths = ["/v1/rerank", "/score", "/classify", "/pooling"]

    check_same_replies(tenant_at(cell, tmp_path, reranker_server), reranker_server, RERANKER, paths)
    check_recording("rerank", reranker_server)


def test_whisper_answers_as_it_does_directly(cell, tmp_path, whisper_server):
    paths = ["/v1/audio/transcriptions", "/v1/audio/translations"]

    check_same_replies(tenant_at(cell, tmp_path, whisper_server), whisper_server, WHISPER, paths)
    check_recording("whisper", whisper_server)


def test_speech_is_written_down_through_openais_sdk_and_from_a_folder(cell, tmp_path, whisper_server, speak):
    (folder := tmp_path / "calls").mkdir()
    spoken = speak("Good morning, and thank you for calling.", folder / "a.wav")
    speak("The weather is very nice today.", folder / "b.wav")
    (folder / "c.mp3").write_text("no audio")
    me = tenant_at(cell, tmp_path, whisper_server)

    said = me.sdk.audio.transcriptions.create(file=spoken, model=WHISPER, language="en")
    command = [*FOREBAY, "run", folder, "-o", tmp_path / "out.jsonl", "--ordered", "--server", whisper_server]
    status, printed = run(command, env=variables(server_api_key=KEY), timeout=300)

    first, second, third = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert status == 1, printed
    assert ("morning" in said.text, "morning" in first["answer"], "today" in second["answer"]) == (True,) * 3
    assert "audio data" in third["error"]["message"]
