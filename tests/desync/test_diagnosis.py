"""The rules, on statuses of different ages and of many ranks."""

from tsharded.desync.diagnosis import Mark, Status, Tag, absence, desertion, disagreement

A, B = Tag("calling 'a'", "model"), Tag("calling 'b'", "model")


def test_a_rank_that_is_slow_to_leave_a_meeting_is_not_blamed():
    late = Status(5, A, met=2, held=True, expected=B)
    assert disagreement({0: late, 1: Status(9, A, met=5)}) is None
    assert disagreement({0: late, 1: Status(4, A, met=2)}) is None
    assert "rank 1 was calling 'b'" in disagreement({0: late, 1: Status(9, A, met=2)})


def test_collectives_that_all_ranks_issue_are_no_strays():
    log = [Mark(4, A, issued=10), Mark(5, B, issued=13)]
    assert desertion({0: Status(5, B), 1: Status(4, A, strays=3)}, log) is None
    assert "did not join" in desertion({0: Status(5, B), 1: Status(4, A, strays=4)}, log)
    assert desertion({0: Status(5, B), 1: Status(5, B, left=True)}, log) is None


def test_a_message_about_thousands_of_ranks_is_short():
    statuses = {rank: Status(7, A, waited=61) for rank in range(4096)}
    assert absence(statuses, silent=[9], timeout=62) is None
    assert "ranks 0-8, 10-4095 were calling 'a', and waited for rank 9" in absence(
        statuses, [9], 60
    )
    statuses |= {rank: Status(6, B, place=f"at line {rank}") for rank in range(0, 4096, 2)}
    assert len(absence(statuses, [], 60)) < 600
