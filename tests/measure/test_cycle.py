"""`--cycle` with loaders that never end."""

from tests.measure.scripts import Run, on_linux, write_script

pytestmark = on_linux


def test_a_loader_that_counts_out_its_epochs_itself_is_cut_by_its_length(tmp_path):
    body = """
        import itertools
        class Repeating(DataLoader):
            def __init__(self):
                super().__init__(range(8), batch_sampler=itertools.repeat([0, 1]))
                self.batches = super().__iter__()
            def __len__(self):
                return 10**9
            def __iter__(self):
                for _ in range(len(self)):
                    yield next(self.batches)

        model = torch.nn.Linear(8, 1)
        train(Repeating(), model)
        with torch.no_grad():
            scores = list(Repeating())
        torch.save(model, "last.pt")
    """
    write_script(tmp_path, body)
    assert "ran 5 steps, evaluated, saved" in Run(tmp_path, "--cycle").text("job.script")


def test_a_script_that_dies_of_a_shortened_loader_is_not_to_blame(tmp_path):
    body = """
        batches = iter(DataLoader(range(1000)))
        train(next(batches) for _ in range(1000))
    """
    write_script(tmp_path, body)
    said = Run(tmp_path, "--cycle").text("job.script")

    assert "a gap in preflight" in said and "measure without --cycle" in said
