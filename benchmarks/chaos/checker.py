"""The verdict. It reads the callers' log and the server's, and knows nothing of the queue that was between them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Verdict(NamedTuple):
    accepted: int
    repeated: int
    """Answers beyond one for each job. The promise allows these."""
    lost: int
    """Accepted, and with no outcome at the end."""
    two_outcomes: int
    failed: int
    wrong_answers: int
    """A success whose answer the server never gave to that job."""
    callbacks_lost: int
    callbacks_doubled: int
    """Sent as two jobs, or with an answer other than the job's outcome."""
    waits_broken: int
    """Calls of `get()` that raised for trouble with Redis."""

    @property
    def breaches(self) -> int:
        return sum(self[2:])


class BatchVerdict(NamedTuple):
    batches: int
    pauses: int
    batches_unended: int
    rows_lost: int
    """Rows with no answer, in a batch that was not cancelled."""
    rows_doubled: int
    rows_wrong: int
    """Rows with an answer that the server never gave to them."""
    counts_wrong: int
    pauses_broken: int
    """Pauses at whose end the server had answered more rows than had started before them."""

    @property
    def breaches(self) -> int:
        return sum(self[2:])


def judge_batches(operators_log: Iterable[str], server_log: Iterable[str]) -> BatchVerdict:
    seen: defaultdict[str, list[list[str]]] = defaultdict(list)
    for event, *words in map(str.split, operators_log):
        seen[event].append(words)
    sizes, cancelled = {name: int(rows) for name, rows in seen["batch"]}, {name for (name,) in seen["cancelled"]}
    given = {(prompt, answer) for answer, prompt, *_ in map(str.split, server_log) if prompt.startswith("row-")}
    answers = {(name, prompt): answer for name, prompt, answer in seen["row"] if answer != "-"}
    answered = Counter(name for name, _ in answers)
    return BatchVerdict(
        batches=len(sizes),
        pauses=len(seen["paused"]),
        batches_unended=len(sizes) - len(seen["ended"]),
        rows_lost=sum(rows - answered[name] for name, rows in sizes.items() if name not in cancelled),
        rows_doubled=len(seen["row"]) - len({prompt for _, prompt, _ in seen["row"]}),
        rows_wrong=sum((prompt, answer) not in given for (_, prompt), answer in answers.items()),
        counts_wrong=sum(
            (int(total), int(done)) != (sizes[name], answered[name]) for name, total, done in seen["ended"]
        ),
        pauses_broken=sum(int(after) > int(started) for _, started, after in seen["paused"]),
    )


def has_callback(job_id: str) -> bool:
    return job_id.endswith("0")


def judge(callers_log: Iterable[str], server_log: Iterable[str]) -> Verdict:
    accepted: set[str] = set()
    final: dict[str, tuple[str, ...]] = {}
    outcomes: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    waits_broken = 0
    for event, job_id, *outcome in map(str.split, callers_log):
        if event == "accepted":
            accepted.add(job_id)
        elif event == "raised":
            waits_broken += 1
        else:
            outcomes[job_id].add(tuple(outcome))
            if event == "final":
                final[job_id] = tuple(outcome)

    answers: defaultdict[str, set[str]] = defaultdict(set)
    callbacks: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    for answer, prompt, *rest in map(str.split, server_log):
        if prompt == "callback":
            callbacks[rest[0]].add(tuple(rest[1:]))
        elif prompt in accepted:
            answers[prompt].add(answer)

    succeeded = {job_id: answer for job_id, (status, answer) in final.items() if status == "SUCCESS"}
    return Verdict(
        accepted=len(accepted),
        repeated=sum(len(given) - 1 for given in answers.values()),
        lost=len(accepted - final.keys()),
        two_outcomes=sum(len(seen) > 1 for seen in outcomes.values()),
        failed=sum(any(status != "SUCCESS" for status, _ in seen) for seen in outcomes.values()),
        wrong_answers=sum(answer not in answers[job_id] for job_id, answer in succeeded.items()),
        callbacks_lost=sum(has_callback(job_id) and job_id not in callbacks for job_id in succeeded),
        callbacks_doubled=sum(
            len(fired) > 1 or any(answer != succeeded.get(job_id, answer) for answer, _ in fired)
            for job_id, fired in callbacks.items()
        ),
        waits_broken=waits_broken,
    )
