"""Runs failed jobs again from their dead letters."""

from contextlib import suppress

from forebay.errors import InvalidJob
from forebay.messages.build import job_from_dead_letter
from forebay.messages.parse import EnqueueSettings
from forebay.queue.admin.dead_letters import all_dead_letters, read_dead_letter, revive
from forebay.queue.connection import Redis


def retry_letter(client: Redis, letter_id: str, enqueue_settings: EnqueueSettings) -> str:
    """Turn a dead letter into a new job, and return its id. Raises InvalidJob."""
    letter = read_dead_letter(client, letter_id)
    if letter is None or not revive(letter_id, job := job_from_dead_letter(letter, enqueue_settings)).run(client):
        raise InvalidJob("There is no such dead letter")
    return job.id


def retry_jobs_of(client: Redis, batch_id: str, enqueue_settings: EnqueueSettings) -> int:
    """Run again each failed job of a `delay_many` whose dead letter is kept, and return how many."""
    retried = 0
    for letter in reversed([letter for letter in all_dead_letters(client) if letter.batch == batch_id]):
        with suppress(InvalidJob):
            retry_letter(client, letter.id, enqueue_settings)
            retried += 1
    return retried
