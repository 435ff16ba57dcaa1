"""What the tests of the GPU estimate share."""

from tests.support import context_for

PARAMETERS = 8_030_261_248
EMBEDDING = 128_256 * 4096
LLAMA = {
    "model.path": "meta-llama/Llama-3.1-8B",
    "train.batch_size": 1,
    "train.seq_len": 16,
    "train.precision": "bf16-true",
}
LONG = LLAMA | {"train.seq_len": 8192, "model.method": "lora"}


def gpu(job, machine=None):
    return context_for(job, machine).estimates.gpu


def terms(estimate):
    return {term.name: term for term in estimate.terms}


def held(job, name, machine=None):
    """The expected bytes of one term at the peak."""
    return terms(gpu(job, machine))[name].expected
