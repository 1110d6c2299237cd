"""Pure rules that turn the ranks' statuses into an error message, or into None if all is well.

Each rank numbers the tags that it announces, and its *position* is the number of the latest.
Statuses are written at different times, so each rule must hold however old a status is. Only the
timeout can blame a rank that is merely slow.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Tag(NamedTuple):
    """The label of one thing that all ranks must do, such as a collective."""

    doing: str  # Completes "rank 1 was ...".
    model: str = ""  # Shown only if the ranks differ in it, as is `detail`.
    detail: str = ""


FIRST_TAG = Tag("in tsharded.shard")


class Record(NamedTuple):
    """A tag, as one rank announced it."""

    position: int
    tag: Tag
    issued: int  # How many collectives the default group had been given by then.


@dataclass(frozen=True)
class Status:
    """One rank's answer to the coordinator."""

    position: int = 0
    tag: Tag = FIRST_TAG
    last_barrier: int = 0  # The position of the last barrier that all ranks reached.
    at_barrier: bool = False  # Whether the rank waits at one, which is then at `position`.
    expected: Tag | None = None  # What a rank did at that position if it is not at the barrier.
    seconds_waited: float = 0
    backend_error: str = ""  # Of one of its collectives.
    exited: bool = False
    # Collectives issued since `position`, if its host or its device may be blocked in the last.
    untracked_collectives: int = 0
    place: str = ""  # Where its training thread is in the program.
    round: int = -1  # Of the question that this answers.


Statuses = Mapping[int, Status]  # By global rank.

_SAME_UNITS_ADVICE = (
    "Every rank must call the same units in the same order, and train the same parameters. "
    "Give a unit that one rank does not need a dummy input, or leave it out of `units`."
)
_SAME_CALLS_ADVICE = (
    "Most often a rank has run out of batches, or has raised an error: read its output. Give "
    "every rank the same number of batches, and make these calls on all of them."
)
_MOST_SHOWN = 6


def find_mismatch(statuses: Statuses) -> str | None:
    """Find ranks that have announced different tags at one position."""
    # A rank may still report a barrier that another has passed. It is only slow to leave.
    last_barrier = max(status.last_barrier for status in statuses.values())
    blocked = [s for s in statuses.values() if s.at_barrier and s.position > last_barrier]
    if not blocked:
        return None
    first = min(blocked, key=lambda status: status.position)
    tags: dict[int, Tag] = {}
    for rank, status in statuses.items():
        if status.at_barrier and status.position == first.position:
            tags[rank] = status.tag
        elif status.position >= first.position and first.expected is not None:
            tags[rank] = first.expected  # With any other tag, it would be at the barrier too.
    distinct = set(tags.values())
    if len(distinct) < 2:
        return None

    show_model = len({tag.model for tag in distinct if tag.model}) > 1
    show_detail = len({(tag.doing, tag.model) for tag in distinct}) < len(distinct)
    texts = dict.fromkeys(statuses, "not there yet")
    texts |= {rank: _describe(tag, show_model, show_detail) for rank, tag in tags.items()}
    all_in_models = all(tag.model for tag in distinct)
    advice = _SAME_UNITS_ADVICE if all_in_models else _SAME_CALLS_ADVICE
    return f"the ranks disagree: {_by_rank(texts)}. {advice}"


def find_exited(statuses: Statuses, log: Sequence[Record]) -> str | None:
    """Find ranks that will never reach a tag in `log`, which holds this rank's latest records.

    Such a rank has exited, or is blocked in a collective that this rank did not issue.
    """
    records = {record.position: record for record in log}
    texts = {}
    missed = []
    for rank, status in statuses.items():
        reached = records.get(status.position)
        following = records.get(status.position + 1)
        if following is None:
            continue
        if status.exited:
            texts[rank] = "gone, having exited or destroyed its process group"
        elif reached and status.untracked_collectives > following.issued - reached.issued:
            texts[rank] = f"in a collective that the others did not join, {status.place}"
        else:
            continue
        missed.append(following)
    if not missed:
        return None
    first = min(missed)
    ahead = {rank: first.tag.doing for rank, s in statuses.items() if s.position >= first.position}
    return f"the ranks disagree: {_by_rank(ahead | texts)}. {_SAME_CALLS_ADVICE}"


def find_timeout(statuses: Statuses, silent: Collection[int], timeout: float) -> str | None:
    """Find whom to blame, once a collective has failed or a rank has waited for too long.

    `silent` are the ranks that no longer answer the coordinator.
    """
    present = {rank: s for rank, s in statuses.items() if rank not in silent and not s.exited}
    backend_error = next((s.backend_error for s in present.values() if s.backend_error), "")
    if not backend_error and all(s.seconds_waited < timeout for s in present.values()):
        return None
    waiting = {rank: s for rank, s in present.items() if s.seconds_waited or s.backend_error}

    blamed = dict.fromkeys(silent, "not answering: killed, stopped or cut off")
    blamed |= {rank: "gone, having exited" for rank, s in statuses.items() if s.exited}
    # A lost rank explains a failed collective. Ranks that are just behind are then not to blame.
    if not (backend_error and blamed):
        furthest = max(status.position for status in waiting.values())
        for rank, status in present.items():
            if rank not in waiting and status.position < furthest:
                blamed[rank] = status.place
    if not blamed:  # Such as a device that hangs, or a collective of the user's inside a unit.
        blamed = {rank: status.place for rank, status in present.items()}

    doing = _by_rank({rank: status.tag.doing for rank, status in waiting.items()})
    wait = f"{doing}, and waited for {_name_ranks(blamed)}"
    return timeout_message(wait, _by_rank(blamed), backend_error, timeout)


def timeout_message(wait: str, cause: str, backend_error: str, timeout: float) -> str:
    cause = cause[0].upper() + cause[1:]
    if backend_error:
        return f"a collective failed: {wait}. {cause}. The backend's error was: {backend_error}"
    return (
        f"timed out after {timeout:g} s: {wait}. {cause}. If a rank is only slow, pass a longer "
        "`timeout` to tsharded.shard."
    )


def _describe(tag: Tag, show_model: bool, show_detail: bool) -> str:
    extras = []
    if show_model and tag.model:
        extras.append(tag.model)
    if show_detail and tag.detail:
        extras.append(tag.detail)
    return f"{tag.doing} ({', '.join(extras)})" if extras else tag.doing


def _by_rank(texts: Mapping[int, str]) -> str:
    """Join ranks with the same text, as in "ranks 0, 2 were here; rank 1 was there"."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(texts):
        groups.setdefault(texts[rank], []).append(rank)
    parts = []
    for text, ranks in groups.items():
        verb = "were" if len(ranks) > 1 else "was"
        parts.append(f"{_name_ranks(ranks)} {verb} {text}")
    return _join_first_few(parts, "; ")


def _name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3", or "ranks 0-8, 10"."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    parts = [str(low) if low == high else f"{low}-{high}" for low, high in spans]
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {_join_first_few(parts, ', ')}"


def _join_first_few(parts: list[str], separator: str) -> str:
    if len(parts) > _MOST_SHOWN:
        parts = [*parts[:_MOST_SHOWN], "and more"]
    return separator.join(parts)
