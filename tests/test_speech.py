"""Speech recognition: transformers' transcripts, on recordings as people have them."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from conftest import agree, make_whisper, one_job, predict, run_here, save_whisper

import runner
from runner.inputs import media, synthetic
from runner.reporting import naming, tables
from runner.tasks.scoring import word_error_rate

pytestmark = pytest.mark.usefixtures("exports_here")

QUICK = ("hardware=cpu", "timing.runs=1", "timing.warmup=0")
BACKENDS = ["eager", "ctranslate2"]
SECONDS = (1, 70, 4, 30, 41)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("models") / "whisper", make_whisper())


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder, sound = (
        tmp_path_factory.mktemp("talks"),
        np.concatenate([synthetic.sound(n) for n in range(3)]),
    )
    for index, seconds in enumerate(SECONDS):
        samples = np.resize(np.roll(sound, 50_000 * index), seconds * 16_000) / 4**index
        soundfile.write(folder / f"{index}.wav", samples, 16_000)
    return sorted(map(str, folder.iterdir()))


def by_transformers(folder, paths, **settings):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    extract, texts = transformers.WhisperFeatureExtractor(), []
    for samples, rate in map(soundfile.read, paths):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * rate else {}
        inputs = extract(samples, sampling_rate=rate, return_tensors="pt", **whole)
        ids = model.generate(**inputs, return_timestamps=bool(whole), **settings)[0]
        texts.append(" ".join(f"w{token}" for token in ids.tolist() if token < 50257))
    return texts


def run(model, *overrides):
    return run_here(one_job(f"model.name={model}", *QUICK, *overrides))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("language", [None, "German"])
def test_short_and_long_recordings_in_one_batch_give_transformers_texts(
    whisper, recordings, backend, language
):
    given = (
        f"optimization={backend}",
        f"task.language={language or 'null'}",
        "workload.batch_size=4",
    )
    texts = predict(one_job(f"model.name={whisper}", *QUICK, *given), recordings)
    assert texts == by_transformers(whisper, recordings, language=language)
    assert len(set(texts)) == 5
    assert len(texts[1].split()) > 13  # more than one window holds


@pytest.mark.slow
def test_beams_and_a_saved_language_are_followed(recordings):
    model = save_whisper("french", make_whisper(), language="fr", task="translate")
    job = one_job(f"model.name={model}", *QUICK, "workload.num_beams=3")
    assert predict(job, recordings[:3]) == by_transformers(model, recordings[:3], num_beams=3)


def test_a_job_transcribes_whole_and_counts_the_seconds(whisper, recordings):
    texts = by_transformers(whisper, recordings)
    references = [texts[0].upper() + "!", "", f"{texts[2]} and more", *texts[3:]]
    rows = [f"{path},{text}" for path, text in zip(recordings, references, strict=True)]
    Path("talks.csv").write_text("\n".join(["path,sentence", *rows]))
    result = run(whisper, "data.path=talks.csv", "workload.new_tokens=2")
    assert [row["output"] for row in result.outputs] == texts
    metrics = result.metrics
    assert metrics["wer"] == pytest.approx(2 / len(" ".join(references).split()))
    assert (metrics["audio_s"], metrics["labelled_items"]) == (sum(SECONDS), 4)
    assert metrics["audio_s_per_s"] == pytest.approx(
        sum(SECONDS) / result.samples["run_ms"][0][0] * 1000
    )
    assert metrics["decode_s"] > 0 < metrics["preprocess_s"]
    assert naming.what_was_read(result).startswith("read 5 recordings from column path; answers")
    assert "transcribed whole" in naming.what_was_read(result)
    assert tables.sweep([result, result]).header.count("audio (s/s)") == 1


def test_wer_is_over_all_words_without_case_and_punctuation():
    outputs = [" The cat sat.", "it's a well-known dog", ""]
    rate = word_error_rate(outputs, ["the cat sat down", "Its a well known frog!", "two words"])
    assert rate.metrics["wer"] == pytest.approx((1 + 1 + 2) / (4 + 5 + 2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_model_agrees_with_itself_at_every_step(whisper, recordings, backend):
    given = (f"optimization={backend}", f"data.path={Path(recordings[0]).parent}")
    result = agree(whisper, whisper, *given, "workload.batch_size=2")
    assert result.metrics["top1_agreement"] == result.metrics["exact_match_rate"] == 1
    assert result.metrics["kl_mean"] < 1e-5
    assert result.metrics["compared_tokens"] > 50
    assert "Fidelity: 5 recordings. " in tables.detail(result).as_text()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_candidate_that_would_end_early_fails_the_gate(whisper, recordings, backend):
    (model := make_whisper()).proj_out.weight.data[50257] *= 5
    given = (f"optimization={backend}", f"data.path={recordings[2]}", "workload.min_agreement=0.99")
    result = agree(save_whisper("hasty", model), whisper, *given)
    assert (result.error, result.metrics["gate_passed"]) == (None, 0)


def test_kl_is_that_of_one_forward_pass_over_the_baselines_text(whisper, recordings):
    (model := make_whisper()).model.decoder.layer_norm.weight.data[:4] *= 1.5
    other = save_whisper("other", model)
    result = agree(other, whisper, f"data.path={recordings[0]}", "task.language=en")
    samples, rate = soundfile.read(recordings[0])
    inputs = transformers.WhisperFeatureExtractor()(
        samples, sampling_rate=rate, return_tensors="pt"
    )
    models = list(
        map(transformers.WhisperForConditionalGeneration.from_pretrained, (whisper, other))
    )
    ids = models[0].generate(**inputs, language="en", force_unique_generate_call=True)
    with torch.no_grad():
        logits = torch.cat(
            [model(**inputs, decoder_input_ids=ids[:, :-1]).logits[:, 3:] for model in models]
        )
    logits[..., [1, 2, *range(50258, 50364)]] = logits[:, 0, [220, 50257]] = -1e9
    p, q = logits.log_softmax(-1)
    assert result.metrics["compared_tokens"] == len(p)
    assert result.metrics["kl_mean"] == pytest.approx(
        (p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_built_in_sounds_take_the_workloads_length(whisper, backend):
    result = run(whisper, f"optimization={backend}", "workload.new_tokens=2", "data.limit=3")
    assert (result.metrics["output_tokens"], result.metrics["audio_s"]) == (6, 30)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8", "nf4"])
@pytest.mark.slow
def test_every_precision_runs_and_built_in_sounds_say_so(whisper, precision):
    result = agree(
        whisper, whisper, f"precision={precision}", "workload.new_tokens=3", "data.limit=1"
    )
    assert result.metrics["kl_mean"] > 0
    assert result.observed.get("quantization", result.observed["dtype"])[-1] == precision[-1]
    assert any("built-in recordings are made by code" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.flac", 44_100, 2), ("a.ogg", 22_050, 6), ("a.mp3", 48_000, 2)],
)
def test_any_rate_and_channel_count_gives_the_same_tone(name, rate, channels):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    samples = np.zeros((rate, channels))
    samples[:, 0] = 0.6 * tone
    soundfile.write(name, samples, rate)
    expected = 0.6 / channels * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
    actual = media.read_audio(Path(name), 16_000)
    assert len(actual) == 16_000
    assert actual[800:-800] == pytest.approx(expected[800:-800], abs=0.02)


@pytest.mark.slow
def test_a_text_file_beside_a_recording_is_its_reference(whisper):
    Path("talks/anna").mkdir(parents=True)
    for name in "ab":
        soundfile.write(f"talks/anna/{name}.flac", synthetic.sound(0), 16_000)
    assert "each subfolder's name" in " ".join(run(whisper, "data.path=talks").warnings)
    Path("talks/anna/a.txt").write_text(by_transformers(whisper, ["talks/anna/a.flac"])[0])
    result = run(whisper, "data.path=talks")
    assert result.metrics["wer"] == 0
    assert "WER covers the 1 of 2 recordings that have a reference." in result.warnings


def test_a_wav_that_is_cut_short_is_refused_and_a_streamed_one_is_not():
    soundfile.write(path := Path("a.wav"), np.zeros(1000), 16_000)
    whole = path.read_bytes()
    path.write_bytes(whole[:40] + b"\xff" * 4 + whole[44:])
    assert len(media.read_audio(path, 16_000)) == 1000
    path.write_bytes(whole[:900])
    with pytest.raises(runner.JobError, match="it is cut short"):
        media.read_audio(path, 16_000)


@pytest.mark.parametrize(("name", "content"), [("a.wav", b""), ("a.m4a", b"\0\0\0 ftypM4A " * 9)])
def test_a_recording_that_cannot_be_read_is_named(whisper, name, content):
    Path(name).write_bytes(content)
    result = run(whisper, f"data.path={name}")
    assert (result.status, f"{name}': " in result.error) == ("failed", True)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("task.language=Gernan", "has no 'Gernan'. Did you mean 'german'"),
        ("task.chat=true", "Unset task.chat"),
        ("workload.do_sample=true", "Speech is not sampled"),
        ("workload.new_tokens=13", "A window holds 12 new tokens"),
        ("optimization=compile", "optimization=compile takes no recordings"),
        ("workload=encoder", "Use workload=generation"),
        ("workload=forward", "Use workload=generation"),
        ("workload=pipeline", "takes no recordings"),
    ],
)
def test_what_cannot_run_says_why(whisper, setting, reason):
    result = run(whisper, setting)
    assert result.status == "unsupported"
    assert reason in result.error


@pytest.mark.slow
def test_a_batch_search_runs_on_sounds(whisper):
    result = run(whisper, "workload=batch_search", "workload.max_batch_size=2")
    assert (result.metrics["max_batch_size"], result.metrics["audio_s"]) == (2, 20)


@pytest.mark.slow
def test_a_tune_hands_over_a_predictor_of_paths(whisper, recordings):
    given = ("optimization=ctranslate2", "precision=fp32", "workload.batch_size=1", *QUICK)
    given += (f"data.path={Path(recordings[0]).parent}", "timing.processes=2")
    given += ("workload.min_agreement=0.99",)
    result = run_here(one_job("workload=tune", f"model.name={whisper}", *given))
    assert (result.error, result.metrics["top1_agreement"]) == (None, 1)
    assert result.metrics["gate_passed"] == 1
    with runner.load("job/best.yaml") as loaded:
        assert loaded(recordings) == by_transformers(whisper, recordings)
