"""The rules, on statuses of different ages and of many ranks."""

from tsharded.desync.diagnosis import Record, Status, Tag, find_exited, find_mismatch, find_timeout

A, B = Tag("calling 'a'", "model"), Tag("calling 'b'", "model")


def test_a_rank_that_is_slow_to_leave_a_barrier_is_not_blamed():
    late = Status(5, A, last_barrier=2, at_barrier=True, expected=B)
    assert find_mismatch({0: late, 1: Status(9, A, last_barrier=5)}) is None
    assert find_mismatch({0: late, 1: Status(4, A, last_barrier=2)}) is None
    assert "rank 1 was calling 'b'" in find_mismatch({0: late, 1: Status(9, A, last_barrier=2)})


def test_collectives_that_all_ranks_issue_do_not_count_as_untracked():
    log = [Record(4, A, issued=10), Record(5, B, issued=13)]
    assert find_exited({0: Status(5, B), 1: Status(4, A, untracked_collectives=3)}, log) is None
    assert "did not join" in find_exited(
        {0: Status(5, B), 1: Status(4, A, untracked_collectives=4)}, log
    )
    assert find_exited({0: Status(5, B), 1: Status(5, B, exited=True)}, log) is None


def test_a_message_about_thousands_of_ranks_is_short():
    statuses = {rank: Status(7, A, seconds_waited=61) for rank in range(4096)}
    assert find_timeout(statuses, silent=[9], timeout=62) is None
    assert "ranks 0-8, 10-4095 were calling 'a', and waited for rank 9" in find_timeout(
        statuses, [9], 60
    )
    statuses |= {rank: Status(6, B, place=f"at line {rank}") for rank in range(0, 4096, 2)}
    assert len(find_timeout(statuses, [], 60)) < 600
