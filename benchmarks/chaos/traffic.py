"""Which jobs are large or long. The callers and the server both go by a job's number."""

from typing import Any

TIMEOUT_SECONDS = 3
LONG_SECONDS = 3 * TIMEOUT_SECONDS
LARGE_REPLY = "x" * 700_000
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4 * 2**20}}


def kind_of(job_id: str) -> str:
    number = int(job_id.removeprefix("job-")) if job_id.startswith("job-") else 0
    if number % 4000 in (1001, 1005):
        return "long"
    return {3: "large request", 7: "large reply"}.get(number % 500, "plain")


def request_of(job_id: str) -> dict[str, Any]:
    image = [{"role": "user", "content": [_IMAGE]}] if kind_of(job_id) == "large request" else []
    return {"messages": [*image, {"role": "user", "content": job_id}]}
