"""From looks at two ranks to what a node holds."""

import json

from preflight.inputs.records import plain
from preflight.records.observations import GpuModel, GpuPeak
from preflight.runner import events
from preflight.runner.stats import RankSample, RankStats, RunStats
from tests.measure.scripts import MiB


def values_of(*happenings, nproc=4):
    """A plain tuple is a look at the ranks, in MiB; a number one at a process outside them; the rest are events."""
    stats = RunStats(nproc)
    for one in happenings:
        if type(one) is tuple:
            stats.on_sample({rank: RankSample(size * MiB) for rank, size in enumerate(one)}, 0)
        elif isinstance(one, int):
            stats.on_sample({}, one * MiB)
        else:
            stats.on_event(events.Message(1, 0, one))
    return {name.removesuffix("_bytes"): size // MiB for name, size in plain(stats.host_use()).items() if size}


def test_an_event_arrives_with_its_types():
    peaks = events.GpuPeaks((GpuPeak("forward", models=(GpuModel("Net", 8),)),), 9, 8, None)
    for event in (peaks, events.LibrariesImported({"type": "1.0"}), events.Finished()):
        message = events.decode(json.loads(json.dumps(events.encode(events.Message(7, None, event)))))
        assert repr(message) == repr(events.Message(7, None, event))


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
    looks = ((100, 100), events.TrainingBegan(100 * MiB), (900, 100))
    assert values_of(*looks) == {"setup": 100, "rank": 100, "step": 800, "paired": 100}


def test_the_virtual_gpus_own_pages_are_left_out_and_pinned_memory_is_added():
    device = events.DeviceState(resident_bytes=50 * MiB, host_bytes=300 * MiB)
    assert values_of(device, (200,), nproc=1) == {"setup": 450}


def test_a_queue_that_shm_refused_counts_in_full():
    loader = events.LoaderUsed(num_workers=4, prefetch_factor=2)
    refusal = events.ErrorRaised("RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_3>")
    assert values_of(loader, events.BatchFetched(20 * MiB), refusal)["shm"] == 180


def test_a_batch_on_its_way_to_pinned_memory_counts_in_shm():
    loader = events.LoaderUsed(num_workers=4, prefetch_factor=2, pin_memory=True)
    assert values_of(loader, events.BatchFetched(20 * MiB), events.Finished(), (100,))["shm"] == 20


def test_a_second_rank_that_starts_late_or_ends_early_still_shows_what_is_the_firsts_alone():
    assert values_of((800,), (800, 100), (800,)) == {"setup": 100, "first_rank_setup": 700}


def test_the_pages_that_our_own_search_copies_are_not_the_workers():
    rank = RankStats()
    rank.on_event(events.TrainingBegan(100))
    rank.on_sample(RankSample(100, 20))
    rank.on_event(events.BufferSearchBegan())
    rank.on_sample(RankSample(100, 60))
    rank.on_event(events.BufferSearchEnded(0, 70))
    rank.on_sample(RankSample(100, 95))
    assert rank.workers == 25


def setup_of(*marks):
    """Each is a rank, the meeting that it is on its way to, and the MiB that it holds or counts."""
    stats = RunStats(4)
    stats.on_sample({0: RankSample(100 * MiB), 1: RankSample(100 * MiB)}, 0)
    for rank, meeting, size in marks:
        stats.on_event(events.Message(1 + rank, rank, events.RamCounted(0, size * MiB, meeting)))
    use = stats.host_use()
    return use.setup_bytes // MiB, use.first_rank_setup_bytes // MiB


def test_counted_peaks_between_the_same_meetings_are_every_ranks():
    assert setup_of((0, 2, 900), (0, 2, 100), (1, 2, 900), (1, 2, 100)) == (900, 0)


def test_counted_peaks_that_a_meeting_keeps_apart_count_once():
    assert setup_of((0, 2, 900), (0, 2, 100), (1, 3, 900), (1, 3, 100)) == (100, 800)
