"""From looks at two ranks to what a node holds."""

from preflight.measure.tally import RankLook, RankTally, Tally
from tests.measure.scripts import MiB


def values_of(*events, nproc=4):
    """A tuple is a look at the ranks, in MiB; a number one at a process outside them; a mapping is a message."""
    tally = Tally(nproc)
    for event in events:
        if isinstance(event, dict):
            tally.hear({"rank": 0} | event)
        elif isinstance(event, tuple):
            tally.see({rank: RankLook(size * MiB) for rank, size in enumerate(event)}, 0)
        else:
            tally.see({}, event * MiB)
    return {name.removesuffix("_bytes"): size // MiB for name, size in tally.values().items() if size}


def test_what_both_ranks_hold_at_once_is_every_ranks():
    assert values_of((100, 100), (900, 880), (100, 100)) == {"setup": 880}


def test_what_rank_0_builds_while_the_other_waits_counts_once():
    assert values_of((100, 100), (800, 100), (100, 100)) == {"setup": 100, "first_rank_setup": 700}


def test_ranks_that_take_turns_are_not_added_up():
    turns = values_of((800, 100), (100, 100), (100, 800))
    assert turns == {"setup": 100, "first_rank_setup": 700, "other_rank_setup": 700}


def test_peaks_of_different_moments_are_not_added_up():
    assert values_of((1000, 100), (400, 400)) == {"setup": 400}


def test_a_process_that_may_be_the_whole_job_is_not_multiplied():
    assert values_of(500) == {"first_rank_setup": 500}
    assert values_of(500, nproc=1) == {"setup": 500}


def test_it_is_known_how_far_a_lost_rank_confirmed_the_first():
    assert values_of((200, 200), (900,)) == {"setup": 900, "paired": 200}


def test_a_rank_that_trains_early_is_not_taken_to_be_loading():
    events = ((100, 100), {"training_from": 100 * MiB}, (900, 100))
    assert values_of(*events) == {"setup": 100, "rank": 100, "step": 800, "paired": 100}


def test_the_virtual_gpus_own_pages_are_left_out_and_pinned_memory_is_added():
    device = {"device": {"resident_bytes": 50 * MiB, "host_bytes": 300 * MiB}}
    assert values_of(device, (200,), nproc=1) == {"setup": 450}


def test_a_queue_that_shm_refused_counts_in_full():
    loader = {"loader": {"num_workers": 4, "prefetch_factor": 2}}
    refusal = {"error": "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_3>"}
    assert values_of(loader, {"batch_bytes": 20 * MiB}, refusal)["shm"] == 180


def test_a_batch_on_its_way_to_pinned_memory_counts_in_shm():
    loader = {"loader": {"num_workers": 4, "prefetch_factor": 2, "pin_memory": True}}
    assert values_of(loader, {"batch_bytes": 20 * MiB}, {"finished": True}, (100,))["shm"] == 20


def test_a_second_rank_that_starts_late_or_ends_early_still_shows_what_is_the_firsts_alone():
    assert values_of((800,), (800, 100), (800,)) == {"setup": 100, "first_rank_setup": 700}


def test_the_pages_that_our_own_search_copies_are_not_the_workers():
    rank = RankTally()
    rank.hear({"training_from": 100})
    rank.see(RankLook(100, 20))
    rank.hear({"is_searching": True})
    rank.see(RankLook(100, 60))
    rank.hear({"is_searching": False, "unshared_bytes": 70})
    rank.see(RankLook(100, 95))
    assert rank.workers == 25
