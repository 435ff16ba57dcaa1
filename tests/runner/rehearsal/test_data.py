"""The batches that a rehearsal picks out, the evaluations that it shortens, and the growth that it follows."""

import pytest

from preflight.records.observations import Growth
from preflight.runner.events import SaveEnded, ScanEnded
from tests.runner.rehearsal.harness import Rehearsed, on_linux

pytestmark = on_linux

MiB = 2**20
DOCUMENTS = """
    lengths = [10 + index % 7 for index in range(4001)]
    lengths[2345] = 900
    documents = [torch.zeros(length) for length in lengths]
    pad = lambda samples: torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    class Stream(IterableDataset):
        def __iter__(self): return iter(documents)
"""


@pytest.mark.parametrize(
    "arguments", ["documents", "documents, num_workers=1, multiprocessing_context='fork'", "Stream()"]
)
def test_the_longest_sample_and_the_short_last_batch_are_trained_on(tmp_path, arguments):
    body = f"""
    for batch in DataLoader({arguments}, batch_size=8, collate_fn=pad):
        train_step()
        seen(*batch.shape)
    """
    run = Rehearsed(tmp_path, DOCUMENTS + body)

    assert "8 900" in run.seen and run.seen[-1].startswith("1 ") and run.real_steps < 30
    scan = run.last(ScanEnded).scan
    assert (scan.is_whole, scan.scanned, scan.sizes_vary, scan.is_capped) == (True, 4001, True, False)


def test_an_evaluation_meets_its_longest_sample_and_ends_at_its_last_batch(tmp_path):
    body = """
    for step in range(10): train_step()
    model.eval()
    count = 0
    with torch.no_grad():
        for index, batch in enumerate(DataLoader(documents, batch_size=8, collate_fn=pad)):
            count += len(batch)
            seen(batch.shape[1])
    seen(index, count)
    """
    run = Rehearsed(tmp_path, DOCUMENTS + body)

    assert "900" in run.seen and run.seen[-1] == "500 4001" and len(run.seen) < 25
    assert run.progress.evaluation_batches == 501


def test_a_sample_that_cannot_be_read_kills_the_script_itself(tmp_path):
    body = """
        class Files(Dataset):
            def __len__(self): return 3000
            def __getitem__(self, index): return 1 / (index - 2500)
        for batch in DataLoader(Files(), batch_size=4): train_step()
    """
    Rehearsed(tmp_path, body, dies=True)

    assert "ZeroDivisionError" in (tmp_path / "output").read_text()


def test_a_dataset_that_keeps_its_samples_is_sized_and_left_as_it_was(tmp_path):
    body = """
        class Cached(Dataset):
            kept = {}
            def __len__(self): return 2000
            def __getitem__(self, index): return self.kept.setdefault(index, torch.ones(2**14))
        for batch in DataLoader(Cached(), batch_size=10): train_step()
        seen(len(Cached.kept) < 2000)
    """
    run = Rehearsed(tmp_path, body)

    assert run.last(ScanEnded).scan.kept_bytes == pytest.approx(2**16, rel=0.1) and run.seen == ["True"]


def unseen_bytes(tmp_path, keeping):
    body = f"""
        import collections
        kept, queue = [], collections.deque(maxlen=300)
        for step in range(20_000):
            train_step()
            rollout = torch.ones(2**18)
            {keeping}
    """
    growth = Rehearsed(tmp_path, body).last(Growth)
    return growth or Growth()


def test_a_leak_is_followed_through_the_skipped_steps_to_its_line(tmp_path):
    growth = unseen_bytes(tmp_path, "kept.append(rollout)")

    assert growth.unseen == pytest.approx(20_000 * MiB, rel=0.01) and growth.is_certain
    assert "kept.append" in (tmp_path / "train.py").read_text().splitlines()[int(growth.line.split(":")[1]) - 1]


@pytest.mark.parametrize(
    "keeping",
    [
        "queue.append(rollout)",
        "kept.append(rollout); kept = kept[-300:]",
        "kept.append(rollout); len(kept) > 300 and kept.pop(0)",
        "kept.append(rollout); step % 300 == 0 and kept.clear()",
    ],
)
def test_a_bounded_queue_is_no_leak(tmp_path, keeping):
    assert 250 * MiB < unseen_bytes(tmp_path, keeping).unseen < 330 * MiB


def test_a_list_of_numbers_is_no_growth(tmp_path):
    assert unseen_bytes(tmp_path, "kept.append(rollout[0].item())").unseen == 0


def test_garbage_that_waits_for_the_collector_is_no_growth(tmp_path):
    assert unseen_bytes(tmp_path, "cycle = [rollout]; cycle.append(cycle)").unseen < 50 * MiB


def test_numbered_files_that_are_no_checkpoints_are_shown_to_the_supervisor(tmp_path):
    body = """
        for step in range(1, 10_001):
            train_step()
            if step % 250 == 0: open(f"sample-{step}.png", "w").close()
    """
    first = Rehearsed(tmp_path, body).all(SaveEnded)[0]

    assert (first.step, first.is_checkpoint) == (250, False) and 35 < first.saves_ahead < 41


@pytest.mark.parametrize("dataset", ["documents", "Stream()"])
def test_a_batch_that_no_fork_can_make_is_made_by_the_script(tmp_path, dataset):
    body = f"""
    own_pid = os.getpid()
    def pad_on_the_gpu(samples):
        assert os.getpid() == own_pid, "Cannot re-initialize CUDA in forked subprocess"
        return pad(samples)
    for batch in DataLoader({dataset}, batch_size=8, collate_fn=pad_on_the_gpu):
        train_step()
        seen(*batch.shape)
    """
    run = Rehearsed(tmp_path, DOCUMENTS + body)

    assert "8 900" in run.seen and run.seen[-1].startswith("1 ")


def test_a_plain_step_comes_between_a_jump_and_the_largest_batch(tmp_path):
    body = """
    for index, batch in enumerate(DataLoader(documents, batch_size=8, collate_fn=pad)):
        seen(index)
        train_step()
    """
    assert {"292", "293"} <= set(Rehearsed(tmp_path, DOCUMENTS + body).seen)


def test_another_ranks_largest_sample_is_not_mixed_into_a_bucket(tmp_path):
    body = """
        dist = torch.distributed
        dist.is_initialized, dist.get_world_size, dist.get_rank = lambda: True, lambda: 2, lambda: 0
        images = [torch.zeros(size) for size in [10] * 200 + [20] * 200 + [90] * 400]
        for batch in DataLoader(images, batch_size=4, sampler=range(400)):
            train_step()
            seen(*batch.shape)
    """
    assert "4 90" in Rehearsed(tmp_path, body).seen


def test_a_comprehension_gets_a_result_for_each_batch_of_an_evaluation(tmp_path):
    body = """
        for step in range(10): train_step()
        model.eval()
        with torch.no_grad():
            scores = torch.cat([seen("batch") or rows for (rows,) in loader(10_007, 100)])
        seen(len(scores))
    """
    run = Rehearsed(tmp_path, body)

    assert run.seen[-1] == "10007" and len(run.seen) < 20
