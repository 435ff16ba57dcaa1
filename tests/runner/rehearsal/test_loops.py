"""The length and the schedule of a run, for each way of writing a loop."""

import pytest

from tests.runner.rehearsal.harness import Rehearsed, on_linux

pytestmark = on_linux

# Each script, with the steps, evaluations and saves that it has when it is really run.
LOOPS = {
    "range": ("for step in range(600_000): train_step()", (600_000, 0, 0)),
    "while with a break": (
        """
        step = 0
        while True:
            if step % 2000 == 0:
                evaluate()
                if step > 0: save()
            train_step()
            step += 1
            if step > 600_000: break
        """,
        (600_001, 300, 300),
    ),
    "epochs": (
        """
        def one_epoch(batches):
            for index, batch in enumerate(batches): train_step()
        def main():
            training, validation = loader(10_001, 10), loader(5000, 10)
            for epoch in range(90):
                one_epoch(training)
                evaluate(validation)
                if (epoch + 1) % 10 == 0: save()
        main()
        """,
        (90_090, 90, 9),
    ),
    "accumulation": (
        """
        batches = loader(4000)
        for epoch in range(20):
            for index, batch in enumerate(batches):
                model(torch.ones(8)).sum().backward()
                if (index + 1) % 8 == 0: optimizer.step()
            save()
        """,
        (10_000, 0, 20),
    ),
    "a step limit within epochs": (
        """
        batches, step = loader(700), 0
        for epoch in range(1000):
            for batch in batches:
                train_step()
                step += 1
                if step % 5000 == 0: save()
                if step >= 100_000: break
            if step >= 100_000: break
        """,
        (100_000, 0, 20),
    ),
    "a generator that cycles": (
        """
        def cycle(batches):
            while True:
                for batch in batches: yield batch
        class Trainer:
            step = 0
            def train(self):
                batches = cycle(loader(100))
                while self.step < 700_000:
                    train_step(next(batches))
                    self.step += 1
                    if self.step % 1000 == 0: save()
        Trainer().train()
        """,
        (700_000, 0, 700),
    ),
    "an iterator that is started again": (
        """
        data = loader(300)
        batches = iter(data)
        for step in range(1, 50_001):
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(data)
                batch = next(batches)
            train_step()
            if step % 10_000 == 0: evaluate(loader(100))
        """,
        (50_000, 5, 0),
    ),
    "tokens": (
        """
        state, next_save = {"tokens": 0}, 2**24
        while state["tokens"] < 2**30:
            train_step()
            state["tokens"] += 4096
            if state["tokens"] >= next_save:
                save()
                next_save += 2**24
        """,
        (2**18, 0, 64),
    ),
    "a progress bar": (
        """
        from tqdm import tqdm, trange
        for epoch in trange(30):
            for index, batch in enumerate(tqdm(data := loader(500) if epoch == 0 else data)): train_step()
            evaluate()
        """,
        (15_000, 30, 0),
    ),
    "a new loader in each epoch": (
        """
        for epoch in range(30):
            for batch in loader(500): train_step()
            save()
        """,
        (15_000, 0, 30),
    ),
    "slices of a tensor": (
        """
        rows = torch.zeros(60_000)
        for epoch in range(50):
            for start in range(0, len(rows), 128): train_step(rows[start : start + 128])
            evaluate()
        save()
        """,
        (23_450, 50, 1),
    ),
    "zip": (
        """
        left, right = loader(900), loader(1200)
        for epoch in range(10):
            for a, b in zip(left, right): train_step()
        """,
        (9000, 0, 0),
    ),
    "islice": ("for batch in itertools.islice(itertools.cycle(loader(50)), 80_000): train_step()", (80_000, 0, 0)),
    "workers that persist": (
        """
        batches = loader(640, 4, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        for epoch in range(100):
            for batch in batches: train_step()
            save()
        """,
        (16_000, 0, 100),
    ),
    "three loops": (
        """
        for iteration in range(1, 245):
            for epoch in range(4):
                for start in range(0, 512, 128): train_step()
        save()
        """,
        (3904, 0, 1),
    ),
    "a stream": (
        """
        class Stream(IterableDataset):
            def __iter__(self): return iter(range(3000))
        batches = DataLoader(Stream(), batch_size=10)
        for epoch in range(12):
            for batch in batches: train_step()
            save()
        """,
        (3600, 0, 12),
    ),
    "a prefetcher": (
        """
        class Prefetcher:
            def __init__(self, batches): self.batches = batches
            def __len__(self): return len(self.batches)
            def __iter__(self):
                ahead = None
                for batch in self.batches:
                    if ahead is not None: yield ahead
                    ahead = batch
                yield ahead
        batches = Prefetcher(loader(1000))
        for epoch in range(40):
            for index, batch in enumerate(batches):
                train_step()
                if index == len(batches) - 1: evaluate()
        """,
        (40_000, 40, 0),
    ),
    "epochs of two steps": (
        """
        batches = loader(2)
        for epoch in range(5000):
            for batch in batches: train_step()
            if epoch % 500 == 499: save()
        """,
        (10_000, 0, 10),
    ),
    "epochs of one step": (
        """
        batches = loader(1)
        for epoch in range(5000):
            for batch in batches: train_step()
            evaluate()
        """,
        (5000, 5000, 0),
    ),
    "patience": (
        """
        batches, bad_epochs = loader(100), 0
        for epoch in range(200):
            for batch in batches: train_step()
            bad_epochs += 1
            if bad_epochs >= 10: break
        """,
        (20_000, 0, 0),
    ),
    "a list of batches": (
        """
        batches = [torch.zeros(1)] * 800
        epoch = 0
        while epoch < 25:
            for batch in batches: train_step()
            epoch += 1
            save()
        """,
        (20_000, 0, 25),
    ),
    "a helper that tests several limits": (
        """
        def has_reached(count, limit): return limit != -1 and count >= limit
        batches, epoch = loader(500), 0
        while not has_reached(epoch, 300):
            for batch in batches:
                for _ in range(6): has_reached(0, -1)
                train_step()
            epoch += 1
        """,
        (150_000, 0, 0),
    ),
    "two stages": (
        """
        for step in range(5000): train_step()
        for step in range(7000): train_step()
        save()
        """,
        (12_000, 0, 1),
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_followed_to_its_end_in_a_few_steps(tmp_path, name):
    body, counts = LOOPS[name]
    if "tqdm" in body:
        pytest.importorskip("tqdm")
    run = Rehearsed(tmp_path, body)

    assert run.counts == counts
    assert run.real_steps < 70 and not run.progress.lost_lines


LATE_CONDITIONS = {
    "step == 12_345": 12_345,
    "step in (777, 50_000)": 777,
    "step >= 30_000 and step % 1000 == 0": 30_000,
    "step / 100_000 > 0.75": 75_001,
    "step // 400 == 9": 3600,
    "len(history) == 4321": 4320,
    "step == total - 1": 99_999,
    "step == int(0.1 * total)": 10_000,
    "schedule.last_epoch == 600": 599,
    "optimizer.param_groups[0]['lr'] < 0.05": 1999,
    "is_due(step)": 8191,
    "rounds == 40": 19_999,
}


@pytest.mark.parametrize("condition", LATE_CONDITIONS)
def test_what_starts_later_is_reached_at_its_own_step(tmp_path, condition):
    body = f"""
        total, history, rounds = 100_000, [], 0
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2000])
        def is_due(step): return (step + 1) % 8192 == 0
        for step in range(total):
            train_step()
            schedule.step()
            history.append(0.5)
            if (step + 1) % 500 == 0: rounds += 1
            if {condition}: seen(step)
    """
    assert Rehearsed(tmp_path, body).seen[:1] == [str(LATE_CONDITIONS[condition])]


def test_what_starts_in_a_later_epoch_is_reached(tmp_path):
    body = """
        batches = loader(300)
        for epoch in range(100):
            size = 128 if epoch < 60 else 256
            for batch in batches: train_step()
            if size == 256: seen(epoch)
    """
    assert Rehearsed(tmp_path, body).seen[0] == "60"


def test_a_schedule_that_is_one_step_short_dies_at_the_end(tmp_path):
    body = """
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9990)
        for step in range(10_000):
            train_step()
            schedule.step()
    """
    assert Rehearsed(tmp_path, body, dies=True).progress.step == 9991


@pytest.mark.parametrize("loops", [("for _ in itertools.count()", "if True"), ("while True", "for _ in batches")])
def test_an_endless_loop_ends_once_all_of_it_was_seen(tmp_path, loops):
    body = f"""
        batches, step = loader(300), 0
        {loops[0]}:
            {loops[1]}:
                train_step()
                step += 1
                if step % 5000 == 0: save()
    """
    run = Rehearsed(tmp_path, body)

    assert run.progress.is_endless and run.progress.save_every == 5000


def test_a_condition_on_the_clock_is_named(tmp_path):
    body = """
        began = time.time()
        for step in range(1000):
            train_step()
            if time.time() - began > 3600: save()
    """
    (line,) = Rehearsed(tmp_path, body).progress.clock_lines

    assert "time.time() - began" in (tmp_path / "train.py").read_text().splitlines()[int(line.split(":")[1]) - 1]


def test_no_step_is_skipped_up_to_a_death_that_is_to_be_confirmed(tmp_path):
    run = Rehearsed(tmp_path, "for step in range(1000): train_step(); seen(step)", walks_until=100)

    assert run.seen[:99] == [str(step) for step in range(99)] and run.real_steps < 120


def test_the_checkpoint_of_a_skipped_epoch_can_be_deleted(tmp_path):
    body = """
        batches = loader(50)
        for epoch in range(100):
            for batch in batches: train_step()
            torch.save(1, f"{epoch}.pt")
            if epoch >= 3: os.remove(f"{epoch - 3}.pt")
    """
    assert Rehearsed(tmp_path, body).counts == (5000, 0, 100)
