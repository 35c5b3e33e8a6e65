"""Asking Cedar who may use which pool, tier and model, and where."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any, NamedTuple

import cedarpy

from forebay.fleet.hub.ledger import Requester
from forebay.fleet.resources.endpoint import EndpointSpec

_SCHEMA = files(__package__).joinpath("policy.cedarschema").read_text()
_ACTION = {"type": "Forebay::Action", "id": "deploy-inference"}


class PolicyRequest(NamedTuple):
    user: str
    groups: tuple[str, ...]
    is_member: bool
    tenant: str
    endpoint: str
    pool: str
    tier: str
    model: str
    source: str
    uri: str
    gpu_count: int
    args: tuple[str, ...]
    version: str
    hostname: str
    remaining_gpus: int
    regions: tuple[str, ...]

    @classmethod
    def about(
        cls, key: str, spec: EndpointSpec, who: Requester, tenant: str, is_member: bool, left: int, regions: set[str]
    ) -> "PolicyRequest":
        return cls(
            user=who.username,
            groups=who.groups,
            is_member=is_member,
            tenant=tenant,
            endpoint=key,
            pool=spec.resources.gpu_pool,
            tier=spec.resources.tier,
            model=spec.model.name,
            source=spec.model.source,
            uri=spec.model.uri or "",
            gpu_count=spec.resources.gpu_count,
            args=tuple(spec.engine.args),
            version=spec.engine.version or "",
            hostname=spec.hostname or "",
            remaining_gpus=left,
            regions=tuple(sorted(regions)),
        )


class PolicyDecision(NamedTuple):
    regions: list[str]
    """The regions that are allowed. With none, the endpoint is refused."""
    rules: list[str]
    """The rules that decided, by their @id."""


class Policy:
    def __init__(self, texts: Mapping[str, str]) -> None:
        """`texts` are the policies by file name."""
        self.texts = texts
        self.problem = next(filter(None, map(_problem, texts, texts.values())), "") if texts else "there is no policy"
        self.answers: dict[PolicyRequest, PolicyDecision] = {}
        """Each decision since the last `turn_page`."""
        self._earlier: dict[PolicyRequest, PolicyDecision] = {}
        self._rules = cedarpy.PolicySet.from_str("" if self.problem else "\n".join(texts.values()))

    def ask(self, question: PolicyRequest) -> PolicyDecision:
        self.answers[question] = self._earlier.get(question) or self._evaluate(question)
        return self.answers[question]

    def turn_page(self) -> dict[PolicyRequest, PolicyDecision]:
        """Return the decisions that are new since the last call, and forget those that nobody has asked for again."""
        fresh = {question: answer for question, answer in self.answers.items() if question not in self._earlier}
        self._earlier, self.answers = self.answers, {}
        return fresh

    def _evaluate(self, question: PolicyRequest) -> PolicyDecision:
        user, endpoint = _entities(question)
        ask = {"principal": user["uid"], "action": _ACTION, "resource": endpoint["uid"]}
        requests = [ask | {"context": {"region": region}} for region in question.regions]
        regions, rules = [], set()
        results = cedarpy.is_authorized_batch(requests, self._rules, [user, endpoint])
        for region, result in zip(question.regions, results, strict=True):
            found = result.diagnostics
            # Cedar skips a rule that fails, and that may be the one that forbids.
            if result.allowed and not found.errors:
                regions.append(region)
            rules |= set(found.errors) or {found.id_annotations_by_reason.get(each, each) for each in found.reasons}
        return PolicyDecision(regions, sorted(rules))


def _problem(name: str, text: str) -> str:
    errors = cedarpy.validate_policies(text, _SCHEMA).errors
    return f"{name}: {errors[0].error}" if errors else ""


def _entities(question: PolicyRequest) -> tuple[dict[str, Any], dict[str, Any]]:
    def uid(kind: str, name: str) -> dict[str, str]:
        return {"type": f"Forebay::{kind}", "id": name}

    tenant = uid("Tenant", question.tenant)
    user = {
        "uid": uid("User", question.user),
        "parents": [uid("Group", name) for name in question.groups] + [tenant] * question.is_member,
        "attrs": {"quota": {"remainingGPUs": question.remaining_gpus}},
    }
    copied = ("tier", "model", "source", "uri", "args", "version", "hostname")
    attributes = {name: getattr(question, name) for name in copied} | {
        "tenant": {"__entity": tenant},
        "namespace": question.endpoint.partition("/")[0],
        "gpuCount": question.gpu_count,
    }
    return user, {
        "uid": uid("Endpoint", question.endpoint),
        "parents": [uid("GPUPool", question.pool)],
        "attrs": attributes,
    }
