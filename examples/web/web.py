"""A web app that streams its task's answer as server-sent events. In this folder, run each in a terminal:

forebay serve --app answering --server http://gpu-1:8000
uvicorn web:api --port 8001
curl -N localhost:8001/ask -H 'content-type: application/json' -d '{"question": "Can I return a parcel?"}'
"""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from answering import answer
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

api = FastAPI()


class Question(BaseModel):
    question: str = Field(min_length=1, max_length=2000)


def event(name: str, data: Any) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


async def events_of(job: Any) -> AsyncIterator[str]:
    try:
        place = await asyncio.to_thread(job.why)
        yield event("queued", {"position": place.position, "starts_in_seconds": place.starts_in_seconds})
        async for chunk in job.stream(timeout=120):
            if chunk.restarted:
                # A worker has died, and another starts the answer again. The page drops what it has shown.
                yield event("restart", None)
            elif chunk.data is not None:
                yield event("sources", chunk.data)
            elif chunk.text:
                yield event("text", chunk.text)
        yield event("done", await job.wait())
    except Exception as error:
        # The status has been sent, so a failure has to be an event. Its text may quote the notes.
        yield event("error", type(error).__name__)
    finally:
        # If the reader has left, this frees the GPU. A job that has ended keeps its outcome.
        asyncio.get_running_loop().run_in_executor(None, job.revoke)


@api.post("/ask")
async def ask(asked: Question) -> StreamingResponse:
    job = await answer.submit(asked.question, lane="critical")
    return StreamingResponse(events_of(job), media_type="text/event-stream")
