"""Ways of writing a loop that public repositories use, each cut down to what made it hard."""

import pytest

from preflight.runner import events
from tests.runner.rehearsal.harness import Rehearsed, on_linux

pytestmark = on_linux


def test_an_evaluation_that_draws_its_own_batches_is_skipped_through(tmp_path):
    script = """
        @torch.no_grad()
        def estimate():
            model.eval()
            for split in ("train", "test"):
                for number in range(200):
                    model(torch.ones(2, 8))
                    seen(split, number)
        for step in range(1, 5001):
            train_step()
            if step % 250 == 0: estimate()
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (5000, 20, 0)
    assert run.progress.evaluation_batches == 400
    assert {"train 199", "test 199"} <= set(run.seen)
    assert len(run.seen) < 60


@pytest.mark.parametrize(("ending", "evaluations"), [("", 0), ("model(torch.ones(8))", 1)])
def test_a_last_switch_to_evaluation_counts_only_if_the_model_is_then_called(tmp_path, ending, evaluations):
    script = f"""
        for step in range(5000):
            train_step()
        torch.nn.Sequential(model).eval()
        {ending}
        """
    assert Rehearsed(tmp_path, script).counts == (5000, evaluations, 0)


def test_conditions_on_random_values_hold_no_jump_up(tmp_path):
    script = """
        import random
        random.seed(0)
        def erase():
            width, height = random.randrange(200), random.randrange(200)
            return width < 224 and height < 224
        for epoch in range(150):
            for batch in range(12):
                for image in range(8): erase()
                train_step()
            evaluate()
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (1800, 150, 0) and not run.progress.lost_lines
    assert len(run.all(events.StepEnded)) < 30


def test_a_limit_on_the_epochs_since_the_best_one_does_not_end_the_run(tmp_path):
    script = """
        class Stopper:
            def __init__(self): self.best_epoch, self.patience = 0, 100
            def __call__(self, epoch): return epoch - self.best_epoch >= self.patience
        stopper = Stopper()
        for epoch in range(300):
            for batch in range(13): train_step()
            if stopper(epoch): break
        """
    assert Rehearsed(tmp_path, script).progress.step == 3900


def test_a_sampler_that_starts_again_by_itself_is_scanned_once(tmp_path):
    script = """
        def again():
            while True: yield from ([at, at + 1] for at in range(0, 100, 2))
        class Again:
            __iter__ = staticmethod(again)
        rows = [[0] * (5 + at) for at in range(100)]
        batches = iter(torch.utils.data.DataLoader(rows, batch_sampler=Again(), collate_fn=list))
        for step in range(1000): train_step(next(batches))
        """
    scan = Rehearsed(tmp_path, script).last(events.ScanEnded).scan
    assert (scan.is_whole, scan.scanned) == (True, 100)


def test_sampling_from_a_frozen_copy_is_an_evaluation(tmp_path):
    script = """
        average = torch.nn.Linear(8, 8).requires_grad_(False).eval()
        @torch.inference_mode()
        def sample():
            images = [torch.ones(8)]
            for _ in reversed(range(1000)): images.append(average(images[-1]))
            seen(len(torch.stack(images)))
        for step in range(1, 7001):
            train_step()
            if step % 1000 == 0: sample()
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (7000, 7, 0)
    assert set(run.seen) == {"1001"}
    assert any(jump.is_evaluation for jump in run.all(events.Jumped))


def test_an_agent_that_acts_between_its_steps_does_not_evaluate(tmp_path):
    script = """
        actor = torch.nn.Linear(8, 1).eval()
        def learn(frame):
            if frame % 20 == 0: train_step()
        for frame in range(20_000):
            with torch.no_grad(): actor(torch.ones(8))
            learn(frame)
        """
    assert Rehearsed(tmp_path, script).counts == (1000, 0, 0)


@pytest.mark.parametrize(
    ("limit", "is_set"), [(None, "limit is not None"), (-1, "limit >= 0"), (0, "limit"), (30_000, "limit >= 0")]
)
def test_a_loop_whose_limit_is_switched_off_is_endless(tmp_path, limit, is_set):
    script = f"""
        data, step, limit = loader(2000), 0, {limit}
        batches = iter(data)
        while True:
            try:
                next(batches)
            except StopIteration:
                batches = iter(data)
                next(batches)
            train_step()
            if step % 10 == 0: print(step)
            if step % 500 == 0: save()
            step += 1
            if {is_set} and step >= limit: break
        """
    run = Rehearsed(tmp_path, script)
    assert run.progress.is_endless == (limit != 30_000)
    assert run.progress.save_every == 500
    assert run.real_steps < 40


def test_saves_that_begin_with_the_first_epoch_do_not_take_the_period_of_a_log(tmp_path):
    script = """
        batches = loader(400)
        for epoch in range(200):
            for index, batch in enumerate(batches):
                train_step()
                done = epoch * len(batches) + index
                if done % 500 == 0: print(done)
            if epoch % 50 == 0: save()
        """
    assert Rehearsed(tmp_path, script).counts == (80_000, 0, 4)


def test_each_loader_starts_all_its_workers_once(tmp_path):
    script = """
        options = dict(num_workers=2, multiprocessing_context="fork")
        loaders = {"training": loader(100, **options), "test": loader(50, **options)}
        def batches(name):
            iterator = iter(loaders[name])
            seen(name, len(iterator._workers))
            return iterator
        for epoch in range(30):
            for batch in batches("training"): train_step()
            evaluate(batches("test"))
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (3000, 30, 0)
    assert run.seen[:4] == ["training 2", "test 2", "training 1", "test 1"]


def test_what_an_epochs_end_leaves_in_ram_does_not_cost_another_epoch(tmp_path):
    script = """
        batches, logs = loader(500), []
        def adjust(epoch):
            if epoch == 60: seen("adjusted")
        for epoch in range(90):
            for batch in batches: train_step()
            logs.append(bytearray(100_000))
            adjust(epoch)
            save()
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (45_000, 0, 90)
    assert run.seen == ["adjusted"]
    assert len(run.all(events.Saved)) < 8


def test_a_counter_that_sets_itself_back_has_been_seen_to_turn(tmp_path):
    script = """
        class Window:
            count = 0
            def add(self):
                self.count += 1
                if self.count > 200: self.count = 0
        window = Window()
        for step in range(50_000):
            window.add()
            train_step()
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (50_000, 0, 0)
    assert not run.progress.lost_lines


def test_the_windows_of_a_log_need_not_be_seen_to_fill(tmp_path):
    script = """
        from collections import deque
        batches = loader(500)
        for epoch in range(300):
            windows = [deque(maxlen=length) for length in (20, 50, 100)]
            for batch in batches:
                train_step()
                for window in windows: window.append(0.5)
            save()
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (150_000, 0, 300)
    assert run.real_steps < 30


def test_an_iterator_that_serves_every_evaluation_does_not_feed_the_steps(tmp_path):
    script = """
        class Repeated(IterableDataset):
            def __iter__(self): return itertools.repeat(0)
        training, test = loader(100), iter(DataLoader(Repeated()))
        def test_batches():
            for _ in range(500):
                seen("batch")
                yield next(test)
        for epoch in range(30):
            for batch in training: train_step()
            evaluate(test_batches())
        """
    run = Rehearsed(tmp_path, script)
    assert run.counts == (3000, 30, 0)
    assert len(run.seen) < 60
