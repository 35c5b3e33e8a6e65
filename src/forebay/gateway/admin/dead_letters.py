"""Lists, retries and purges dead letters: a tenant's own, and for the operator all."""

from collections import Counter
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from forebay.errors import InvalidJob
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import report
from forebay.gateway.dependencies import Authorized, Name, acting, json_body, small_body, state_of
from forebay.gateway.errors import invalid_value, without_addresses
from forebay.gateway.state import GatewayState
from forebay.messages.retries import retry_letter
from forebay.queue.admin.dead_letters import DeadLetter, discard, matching, read_dead_letters
from forebay.queue.batches.records import read_batches
from forebay.queue.records import LONGEST_NAME

router = APIRouter(prefix="/dead-letters", tags=["Dead letters"])

_LONGEST_MESSAGE = 600
_A_ROW = "It is a row of a batch, where its answer would not arrive. Run that batch's failed rows again"

Text = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]


class Letter(BaseModel):
    id: str
    failed_at: datetime
    task: str | None
    queue: str
    tenant: str | None
    lane: str | None
    batch: str | None
    attempts: int
    deaths: int
    error: str
    """The error's class."""
    message: str
    """Only its own tenant gets the server's words, since those may quote the prompt."""


class LetterPage(BaseModel):
    letters: list[Letter]
    total: int
    """How many match, on all pages."""
    errors: dict[str, int]
    """How many have each class of error, whichever class is asked for."""


class ChosenLetters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ids: list[Text] | None = Field(default=None, min_length=1, max_length=200)
    until: AwareDatetime | None = Field(default=None, description="Without ids: all that match and failed by then.")
    tenant: Text | None = None
    task: Text | None = None
    error: Text | None = None


class Retried(BaseModel):
    retried: dict[str, str]
    """The id of the new job of each."""
    skipped: dict[str, str]
    """Why each of the others cannot run again."""


class Purged(BaseModel):
    purged: int


_CHOICE = json_body(ChosenLetters, {"ids": ["ID"]})


@router.get("", response_model=LetterPage)
def list_dead_letters(
    request: Request,
    principal: Authorized,
    tenant: Name | None = None,
    task: Name | None = None,
    error: Name | None = None,
    start: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Response:
    """List the jobs that have failed, newest first, as `forebay dead` does."""
    state = state_of(request)
    own = matching(state.readings.letters(), principal.scope or tenant, task, None)
    found = matching(own, None, None, error)
    page = read_dead_letters(state.blocking_client, [letter.id for letter in found[start : start + limit]])
    errors = dict(Counter(letter.cause.type for letter in own).most_common())
    return report(LetterPage(letters=[letter_for(principal, each) for each in page], total=len(found), errors=errors))


@router.post("/retry", response_model=Retried, openapi_extra=_CHOICE)
async def retry_dead_letters(request: Request, principal: Authorized) -> Response:
    """Turn dead letters back into jobs, as `forebay dead retry` does. Each gets a new id."""
    state, chosen = state_of(request), await small_body(request, principal, ChosenLetters)
    if not principal.is_operator:
        principal.check_budget()
    return report(await acting(request, lambda: _retry(state, _chosen(state, principal, chosen))))


@router.post("/purge", response_model=Purged, openapi_extra=_CHOICE)
async def purge_dead_letters(request: Request, principal: Authorized) -> Response:
    """Delete dead letters, as `forebay dead purge` does. The jobs' outcomes stay."""
    state, chosen = state_of(request), await small_body(request, principal, ChosenLetters)

    def purge() -> Purged:
        return Purged(purged=discard(state.blocking_client, [each.id for each in _chosen(state, principal, chosen)]))

    return report(await acting(request, purge))


def letter_for(principal: Principal, letter: DeadLetter) -> Letter:
    cause = letter.cause
    message = cause.message
    if principal.may_read(letter.tenant) and cause.server_message and cause.server_message not in message:
        message = f"{message}: {cause.server_message}"
    message = message if principal.is_operator else without_addresses(message)
    facts = {name: getattr(letter, name) for name in Letter.model_fields.keys() - {"error", "message"}}
    return Letter(**facts, error=cause.type, message=message[:_LONGEST_MESSAGE])


def _chosen(state: GatewayState, principal: Principal, chosen: ChosenLetters) -> list[DeadLetter]:
    """Return the letters that are meant and are the caller's, oldest first."""
    if (chosen.ids is None) == (chosen.until is None):
        raise invalid_value("ids", "Give either 'ids', or 'until' with any of 'tenant', 'task' and 'error'")
    state.readings.letters.forget()
    found = matching(state.readings.letters(), principal.scope or chosen.tenant, chosen.task, chosen.error)
    ids = set(chosen.ids or ())
    return [each for each in reversed(found) if (each.failed_at <= chosen.until if chosen.until else each.id in ids)]


def _retry(state: GatewayState, letters: list[DeadLetter]) -> Retried:
    client, done = state.blocking_client, Retried(retried={}, skipped={})
    batches = read_batches(list({letter.batch for letter in letters if letter.batch})).run(client).batches
    fed = {batch.id for batch in batches if batch.feeder}
    for letter in letters:
        try:
            if letter.batch in fed:
                raise InvalidJob(_A_ROW)
            done.retried[letter.id] = retry_letter(client, letter.id, state.enqueue_settings)
        except InvalidJob as problem:
            done.skipped[letter.id] = str(problem)
    return done
