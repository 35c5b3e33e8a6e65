"""Builds the call of the claim script, which leases jobs and grants permits, and parses its reply."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from forebay.queue.consumer import bounds_of, seconds_or_none
from forebay.queue.producer import parse_words
from forebay.queue.records import (
    SUSPECT_PREFIX,
    Claim,
    FreeSlots,
    Grant,
    Lease,
    Need,
    PermitRequest,
    Rule,
    ServerSet,
    decode_name,
    decode_need,
    encode_name,
)
from forebay.queue.scripts import Blobs, ScriptCall
from forebay.settings import AdmissionSettings, RoutingSettings


def encode_rules(rules: Mapping[Need, Rule]) -> bytes:
    """Return the text in which the claim script looks a need's rule up."""
    lines = [f"{need.encode()} {_id_of(rule)}" for need, rule in rules.items()]
    lines += (f"#{_id_of(rule)} {_text_of(rule)}" for rule in set(rules.values()) if isinstance(rule, ServerSet))
    return "\n".join(["", *lines, ""]).encode()


def claim(
    worker: str,
    step: int,
    *,
    slots: FreeSlots,
    admission: AdmissionSettings,
    routing: RoutingSettings,
    queues: Iterable[str] = (),
    rules: bytes = b"",
    looks_at_all: bool = True,
    expected: int = 1,
    asks: Iterable[PermitRequest] = (),
    server_weights: Mapping[str, float] | None = None,
    suspect_slot: str | None = None,
    blobs: Blobs | None = None,
) -> ScriptCall[Claim | None]:
    """Build the call. `rules` come from `encode_rules`, and `expected` is a guess at how many jobs it will get.

    Without `looks_at_all` it may pass over needs for which no worker has had a server for some seconds.
    """
    blobs = Blobs() if blobs is None else blobs
    fields = {
        "worker": worker,
        "step": step,
        "queues": [encode_name(queue) for queue in queues],
        "slots": slots._asdict(),
        "suspect_slot": suspect_slot or False,
        "load_factor": routing.strategy == "prefix_affinity" and routing.load_factor,
        "server_weights": {encode_name(server): weight for server, weight in (server_weights or {}).items()},
        "rules": blobs.add(rules),
        "looks_at_all": looks_at_all,
        "expected": expected,
        "asks": list(map(_ask, asks)),
    }
    return ScriptCall("claim", fields | bounds_of(admission), _parse_claim, blobs, is_durable=True)


class Exchanged(NamedTuple):
    fenced: set[str]
    claim: Claim | None
    should_share: bool
    """Whether the next finish should go without a claim, so that other workers get a chance at the room."""


def finish_and_claim(finish: ScriptCall[set[str]], **options: Any) -> ScriptCall[Exchanged]:
    """Make one call of a finish and of a claim with these options."""
    then = claim(finish.fields["worker"], finish.fields["step"], blobs=finish.blobs, **options)

    def parse(reply: list[Any]) -> Exchanged:
        return Exchanged(finish.parse(reply[0]), then.parse(reply[1]), bool(reply[2]))

    return ScriptCall("finish_and_claim", finish.fields | then.fields, parse, finish.blobs, is_durable=True)


@lru_cache(maxsize=1024)
def _text_of(rule: ServerSet) -> str:
    return f"{encode_name(rule.pool)}:{','.join(map(encode_name, rule.servers))}"


@lru_cache(maxsize=1024)
def _id_of(rule: Rule) -> str:
    if isinstance(rule, bool):
        return "+" if rule else "-"
    # The script names the servers of an ask in the same way.
    return hashlib.sha1(_text_of(rule).encode(), usedforsecurity=False).hexdigest()[:10]


def _ask(ask: PermitRequest) -> dict[str, Any]:
    servers = ",".join("*" * (server == ask.preferred) + encode_name(server) for server in ask.server_set.servers)
    return {
        "permit": ask.permit,
        "lane": ask.lane,
        "tenant": encode_name(ask.tenant),
        "need": SUSPECT_PREFIX * ask.is_suspect
        + f"permit:{encode_name(ask.model)}:{encode_name(ask.server_set.pool)}:{servers}",
        "size": ask.size.encode() if ask.size else False,
        "is_a_tasks": ask.from_user_task,
        "job": ask.job_id or False,
    }


def _parse_claim(reply: list[Any] | None) -> Claim | None:
    if reply is None:
        return None
    leased, grants, revoked, needs, next_due_ms, starved, stranded, urgent, is_short_of_memory = reply
    return Claim(
        leases=list(map(_parse_lease, leased)),
        grants={
            permit.decode(): Grant(decode_name(server), int(waited_ms) / 1000, is_bypass == b"1")
            for permit, server, waited_ms, is_bypass in zip(*[iter(grants)] * 4, strict=True)
        },
        revoked=parse_words(revoked),
        needs=list(map(decode_need, parse_words(needs))),
        next_due_seconds=seconds_or_none(next_due_ms),
        starved=bool(starved),
        stranded=list(map(decode_need, parse_words(stranded))),
        urgent=list(map(decode_need, parse_words(stranded[:urgent]))),
        is_short_of_memory=bool(is_short_of_memory),
    )


def _parse_lease(fields: list[Any]) -> Lease:
    job_id, token, place, server, attempts, deaths, waited_ms, is_bypass, sequence, message = fields
    queue, lane, tenant, need, is_suspect = _parse_place(place)
    return Lease(
        id=job_id.decode(),
        token=token.decode(),
        queue=queue,
        lane=lane,
        tenant=tenant,
        need=need,
        server=decode_name(server) or None,
        attempts=attempts,
        deaths=deaths,
        is_suspect=is_suspect,
        waited_seconds=waited_ms / 1000,
        is_bypass=bool(is_bypass),
        message=message,
        sequence=sequence,
    )


@lru_cache(maxsize=4096)
def _parse_place(place: bytes) -> tuple[str, str, str, Need, bool]:
    queue, lane, rest = place.decode().split(":", 2)
    need, _, tenant = rest.rpartition(":")
    return decode_name(queue), lane, decode_name(tenant), decode_need(need), need.startswith(SUSPECT_PREFIX)
