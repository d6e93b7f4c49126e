import pytest
from conftest import one_job
from hypothesis import given
from hypothesis import strategies as st

from runner.system import redact as module
from runner.system.redact import redact, scrub


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(module, "_known", set())
    monkeypatch.setattr(module, "_in_config", set())


COMMIT = "607a30d783dfa663caf39e06633721c8d4cfcd7e"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SORT_KEY", "openai"),
        ("MODEL_KEY", "openai-community/gpt2"),
        ("CACHE_KEY", COMMIT),
        ("DB_PASSWORD", "openai"),
        ("POSTGRES_PASSWORD", "runner"),
        ("EOS_TOKEN", "<|endoftext|>"),
        ("HF_TOKEN_PATH", "outputs"),
        ("MAX_TOKEN_COUNT", "100000"),
    ],
)
def test_a_variable_changes_no_ordinary_value(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    given = ("model=gpt2", f"model.revision={COMMIT}", "tracking.run_name=<|endoftext|> 100000")
    config = one_job(*given).config()
    assert redact(config) == config


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org/@someone/post?design=flat&max_tokens=100000&sort_key=created_at",
        "http://127.0.0.1:5000/models/m@champion",
        "ssh://git@example.org/repository",
        "postgresql://mlflow@db/mlflow",
    ],
)
def test_an_address_with_no_secret_stays_whole(text):
    module.remember(text)
    assert scrub(text) == text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "hf_abcdefgh"),
        ("OPENAI_KEY", "sk-proj-abc"),
        ("AZURE_KEY", "0f3a9c1be27d48650f3a9c1be27d4865"),
        ("AWS_SECRET_ACCESS_KEY", "wJal/K7MD+bPx"),
        ("PGPASSWORD", "hunter2"),
        ("MLFLOW_TRACKING_PASSWORD", "swordfish"),
    ],
)
def test_a_secret_stays_out_of_a_librarys_words_and_of_a_config_that_reads_it(
    name, value, monkeypatch
):
    monkeypatch.setenv(name, value)
    assert scrub(f"401 for '{value}'.") == "401 for '***'."
    job = one_job(f"tracking.tags.note=${{oc.env:{name}}}")
    assert (job.tracking.tags["note"], redact(job.config())["tracking"]["tags"]) == (
        value,
        {"note": "***"},
    )


@given(st.text("abc123/@:%#?!", min_size=6, max_size=20))
def test_no_password_in_a_tracking_address_is_kept(password):
    module.remember_address(address := f"https://me:{password}@example.org/path")
    assert password not in redact(address)
    assert redact(address).endswith("***@example.org/path")
