"""A worked example: digest a product's reviews.

from tasks.reviews import digest
digest.delay(["Broke in a week.", "Quiet, and cheap to run."]).get(timeout=120)
"""

import asyncio

from forebay import current_client
from workers.app import app


@app.task
async def summarize(text: str) -> str:
    """An `async def` task shares the event loop with hundreds of others. An outage is waited out inside the call."""
    reply = await current_client().chat(f"Summarize in one sentence: {text}", max_tokens=60)
    return reply.text


@app.task
def headline(text: str) -> str:
    """A plain `def` task runs in a thread, so it may block, and its client does."""
    reply = current_client(blocking=True).chat(f"Write a short headline for: {text}", max_tokens=20)
    return reply.text.strip()


@app.task
async def digest(reviews: list[str]) -> dict[str, object]:
    """Children inherit the tenant and the lane, and spread over all workers. The parent holds no slot as it waits."""
    jobs = [await summarize.submit(review) for review in reviews]
    summaries = await asyncio.gather(*(job.wait() for job in jobs))
    title = await headline.submit(" ".join(summaries))
    return {"headline": await title.wait(), "summaries": summaries}
