import io
import json

import pytest

from preflight.explain import explain_log
from preflight.inputs import secrets
from preflight.inputs.secrets import redacted
from preflight.measurements.file import job_file_text
from preflight.records.measurement import Death, Measurement, RunOutcome

KEY = "0123456789abcdef0123456789abcdef0badc0de"


@pytest.fixture(autouse=True)
def nothing_learned():
    secrets._known_values.cache_clear()
    yield
    secrets._known_values.cache_clear()


@pytest.mark.parametrize(
    "text",
    [
        "+ export WANDB_API_KEY={}",
        'HF_TOKEN="{}" python train.py',
        "unrecognized arguments: --wandb_api_key {} --lr 1",
        "Command '['python', '--hub-token', '{}']' failed",
        "Namespace(db_password='{}', lr=1)",
        '{{"client_secret": "{}"}}',
        "logger.api_key={}",
    ],
)
@pytest.mark.parametrize("value", [KEY, "hunter2"])
def test_a_value_behind_a_secrets_name_is_hidden(text, value):
    assert redacted(text.format(value)) == text.format("***")
    assert json.loads(redacted(json.dumps(text.format(value)))) == text.format("***")


@pytest.mark.parametrize("text", ["Authorization: Bearer {}", "MY_SERVICE_KEY={}", "  api_key: {}", "bad token {}"])
def test_behind_a_vaguer_name_it_must_look_random(text):
    assert redacted(text.format(KEY)) == text.format("***")
    assert redacted(text.format("expired")) == text.format("expired")


@pytest.mark.parametrize(
    "text",
    [
        "--eos_token <|im_end|> --pad_token endoftext --text_key content --max_tokens 4096",
        "KeyError: 'model.layers.0.self_attn.q_proj.weight'",
        "Unexpected key: model.layers.10.mlp.w1a2b3c.weight",
        "export HF_TOKEN=$MY_TOKEN; use_auth_token=True, token=None",
        '{"key": "train.batch_size"}',
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/key.json",
    ],
)
def test_other_values_stay(text):
    assert redacted(text) == text


def test_a_variables_value_is_hidden_wherever_it_turns_up_even_cut_off(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("DB_PASSWORD", "training")
    assert redacted(f"training: {KEY} is refused, as is {KEY[:20]}…") == "training: *** is refused, as is ***…"
    measurement = Measurement(outcome=RunOutcome(death=Death(error=f"ValueError: {KEY}")))
    assert "ValueError: ***" in job_file_text(measurement, "kept.yaml")


def test_a_secret_at_the_start_of_a_log_is_hidden_in_its_error():
    explain_log(io.BytesIO(f"+ export WANDB_API_KEY={KEY}\nValueError: cannot log in with {KEY}\n".encode()))
    assert redacted(f"cannot log in with {KEY}") == "cannot log in with ***"
