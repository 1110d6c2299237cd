"""From what the ranks say of themselves to what went wrong. Plain Python.

Each rank numbers the things that it must do together with the others, and its *position* is the
number of the latest. Statuses are written at different times, so each rule here holds however old
a status is: only the timeout can blame a rank that is merely slow.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Tag(NamedTuple):
    """One thing that all ranks must do."""

    doing: str
    model: str = ""
    detail: str = ""


FIRST = Tag("in tsharded.shard")


class Mark(NamedTuple):
    """A tag, as one rank came to it."""

    position: int
    tag: Tag
    issued: int  # How many collectives the default group had been given by then.


@dataclass(frozen=True)
class Status:
    position: int = 0
    tag: Tag = FIRST
    met: int = 0  # The position of the last meeting that all ranks came to.
    held: bool = False  # At a meeting, which is at `position`.
    expected: Tag | None = None  # What a rank did there if it did not come to the meeting.
    waited: float = 0  # For how many seconds it has been waiting for others.
    broken: str = ""  # The error of one of its collectives.
    left: bool = False
    strays: int = 0  # Collectives since `position`, if its host or its device is in the last.
    place: str = ""  # In its program.
    round: int = -1  # Of the question that this answers.


Statuses = Mapping[int, Status]

_UNEVEN = (
    "Most often a rank has run out of batches, or has raised an error: read its output. Give "
    "every rank the same number of batches, and make these calls on all of them."
)
_SHOWN = 6


def disagreement(statuses: Statuses) -> str | None:
    met = max(status.met for status in statuses.values())
    held = [status for status in statuses.values() if status.held and status.position > met]
    if not held:
        return None
    first = min(held, key=lambda status: status.position)
    tags: dict[int, Tag] = {}
    for rank, status in statuses.items():
        if status.held and status.position == first.position:
            tags[rank] = status.tag
        elif status.position >= first.position and first.expected is not None:
            tags[rank] = first.expected
    kinds = set(tags.values())
    if len(kinds) < 2:
        return None
    models = len({tag.model for tag in kinds} - {""}) > 1
    details = len({tag[:2] for tag in kinds}) < len(kinds)
    words = {rank: _describe(tag, models, details) for rank, tag in tags.items()}
    words |= {rank: "not there yet" for rank in statuses if rank not in tags}
    advice = (
        "Every rank must call the same units in the same order, and train the same parameters. "
        "Give a unit that one rank does not need a dummy input, or leave it out of `units`."
    )
    if not all(tag.model for tag in kinds):
        advice = _UNEVEN
    return f"the ranks disagree: {_by_rank(words)}. {advice}"


def desertion(statuses: Statuses, log: Sequence[Mark]) -> str | None:
    """Ranks that will never come. `log` is the end of this rank's own."""
    marks = {mark.position: mark for mark in log}
    words, missed = {}, []
    for rank, status in statuses.items():
        last, following = marks.get(status.position), marks.get(status.position + 1)
        if following is None:
            continue
        if status.left:
            words[rank] = "gone, having exited or destroyed its process group"
        elif last is not None and status.strays > following.issued - last.issued:
            words[rank] = f"in a collective that the others did not join, {status.place}"
        else:
            continue
        missed.append(following)
    if not missed:
        return None
    position, tag, _ = min(missed)
    ahead = {rank: tag.doing for rank, status in statuses.items() if status.position >= position}
    return f"the ranks disagree: {_by_rank(ahead | words)}. {_UNEVEN}"


def absence(statuses: Statuses, silent: Collection[int], timeout: float) -> str | None:
    """A collective has failed, or a rank has waited for too long."""
    present = {rank: s for rank, s in statuses.items() if rank not in silent and not s.left}
    broken = next((status.broken for status in present.values() if status.broken), "")
    if not broken and all(status.waited < timeout for status in present.values()):
        return None
    waiting = {rank: s for rank, s in present.items() if s.waited or s.broken}
    front = max(status.position for status in waiting.values())
    words = {rank: "gone, having exited" for rank, status in statuses.items() if status.left}
    words |= dict.fromkeys(set(silent) - {*words}, "not answering: killed, stopped or cut off")
    if not (broken and words):
        late = {rank: s for rank, s in present.items() if rank not in waiting}
        words |= {rank: s.place for rank, s in late.items() if s.position < front}
    if not words:  # Such as a device that hangs, or a collective inside a unit.
        words = {rank: status.place for rank, status in present.items()}
    doing = _by_rank({rank: status.tag.doing for rank, status in waiting.items()})
    return gave_up(f"{doing}, and waited for {_ranks(words)}", _by_rank(words), broken, timeout)


def gave_up(wait: str, cause: str, broken: str, timeout: float) -> str:
    cause = cause[0].upper() + cause[1:]
    if broken:
        return f"a collective failed: {wait}. {cause}. The backend's error was: {broken}"
    return (
        f"timed out after {timeout:g} s: {wait}. {cause}. If a rank is only slow, pass a longer "
        "`timeout` to tsharded.shard."
    )


def _describe(tag: Tag, model: bool, detail: bool) -> str:
    extras = [text for text, shown in ((tag.model, model), (tag.detail, detail)) if text and shown]
    return f"{tag.doing} ({', '.join(extras)})" if extras else tag.doing


def _by_rank(words: Mapping[int, str]) -> str:
    groups: dict[str, list[int]] = {}
    for rank in sorted(words):
        groups.setdefault(words[rank], []).append(rank)
    parts = [
        f"{_ranks(ranks)} {'were' if ranks[1:] else 'was'} {text}" for text, ranks in groups.items()
    ]
    return _some(parts, "; ")


def _ranks(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in (ordered := sorted(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    return f"{'ranks' if ordered[1:] else 'rank'} {_some(parts, ', ')}"


def _some(parts: list[str], between: str) -> str:
    return between.join(parts[:_SHOWN]) + (f"{between}and more" if parts[_SHOWN:] else "")
