"""Runs batch.jsonl through a gateway, with nothing but OpenAI's SDK."""

import os
import time
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "any, until you make one"),
    # Enough for a gateway that is still starting.
    max_retries=6,
)
file = client.files.create(file=Path(__file__).with_name("batch.jsonl"), purpose="batch")
batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
while batch.status in ("validating", "in_progress", "finalizing"):
    time.sleep(1)
    batch = client.batches.retrieve(batch.id)
print(batch.status, batch.errors or "")
for file_id in filter(None, [batch.output_file_id, batch.error_file_id]):
    print(client.files.content(file_id).text)
