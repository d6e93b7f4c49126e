"""Image vectors, zero-shot images and CTC speech: what the contract tests leave out."""

import shutil
from pathlib import Path

import jiwer
import media_models as media
import numpy as np
import pytest
import soundfile
import transformers
from conftest import agree, make_resnet, make_vit, one_job, predict, run_here, save_image_model
from exporting import exported, packages
from test_contract import TASKS, assert_same, inputs_of, saved

from runner.job import Model
from runner.models.files import Files
from runner.tasks import selection
from runner.tasks.task import Side

pytestmark = pytest.mark.usefixtures("exports_here")

QUICK = ("workload=encoder", "hardware=cpu", "timing.runs=1", "timing.warmup=0")


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return media.save_wav2vec2(tmp_path_factory.mktemp("models") / "ctc", media.make_wav2vec2())


def job_for(model, *overrides):
    return one_job(f"model.name={model}", *QUICK, *overrides)


def test_a_convolutional_networks_pooled_vector_is_flat():
    model = save_image_model("model", make_resnet().resnet)
    vectors = predict(job_for(model), media.images())
    assert np.array(vectors) == pytest.approx(np.array(media.pooled_vectors(model)), abs=1e-5)


def test_images_that_keep_their_proportions_share_a_batch_only_at_one_shape():
    model = save_image_model("model", make_resnet().resnet)
    transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 40}, do_center_crop=False
    ).save_pretrained(model)
    paths, expected = media.images(), media.pooled_vectors(model)
    vectors = predict(job_for(model), paths * 2)
    assert np.array(vectors) == pytest.approx(np.array(expected * 2), abs=1e-5)

    Path("photos").mkdir()
    for number, path in enumerate([*paths, paths[0]]):
        shutil.copyfile(path, f"photos/{number}.png")
    observed = run_here(job_for(model, "data.path=photos", "workload.batch_size=6")).observed
    assert (observed["batch_size"], observed["image_size"]) == (2, "varies")
    traced = run_here(job_for(model, "data.path=photos", "optimization=onnx"))
    assert (traced.status, "several sizes" in traced.error) == ("unsupported", True)


def test_a_pooler_that_would_be_random_is_refused():
    model = save_image_model("model", make_vit())
    result = run_here(job_for(model, "task=image-feature-extraction", "data.limit=1"))
    assert "such as pooler.dense.bias; they would be random" in result.error


def test_a_hypothesis_and_other_labels_get_a_graph_of_their_own():
    model = media.save_dual_encoder("model", media.make_dual_encoder("CLIP"))
    for labels, template in ((["sun", "rain"], "{}"), (["sun", "rain", "a train"], "It is {}!")):
        keys = (f"task.labels=[{','.join(labels)}]", f"task.hypothesis='{template}'")
        answers = predict(job_for(model, *keys, "optimization=onnx"), media.images())
        expected = media.image_topics(model, labels, hypothesis_template=template)
        assert [a["scores"] for a in answers] == [
            pytest.approx(row["scores"], abs=2e-4) for row in expected
        ]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [((), "Zero-shot needs labels"), ((f"task.labels=[a,{'b ' * 80}b]",), "limit of 77")],
)
def test_labels_that_clip_cannot_take_are_refused(keys, reason):
    model = media.save_dual_encoder("model", media.make_dual_encoder("CLIP"))
    result = run_here(job_for(model, *keys, "data.limit=1"))
    assert (result.status, reason in result.error) == ("unsupported", True)


def test_subfolders_give_zero_shot_an_accuracy():
    model = media.save_dual_encoder("model", media.make_dual_encoder("Siglip"))
    found = [row["label"] for row in media.image_topics(model, ["sun", "rain"])]
    truth = ["sun", "sun", "rain", "sun", "rain"]
    for path, label in zip(map(Path, media.images()), truth, strict=True):
        Path("photos", label).mkdir(parents=True, exist_ok=True)
        path.rename(Path("photos", label, path.name))
    result = run_here(job_for(model, "task.labels=[sun,rain]", "data.path=photos"))
    assert result.metrics["accuracy"] == np.mean(np.array(found) == truth)


def test_recordings_share_a_batch_only_at_one_length_and_are_scored_by_word(wav2vec2):
    heard = media.transcripts(wav2vec2)
    references = [f"{text} and more" for text in heard]
    for path, reference in zip(media.recordings("talks"), references, strict=True):
        Path(path).with_suffix(".txt").write_text(reference)
    result = run_here(job_for(wav2vec2, "data.path=talks", "workload.batch_size=5"))
    assert [row["output"] for row in result.outputs] == heard
    assert result.observed["batch_size"] == 2
    assert "too few recordings that may share a batch" in " ".join(result.warnings)
    assert result.metrics["audio_s"] == pytest.approx(57_401 / media.RATE, abs=1e-3)
    assert result.layout["columns"][0] == "audio_s_per_s"
    plain = jiwer.SubstituteRegexes({"[</>]": " "})
    assert result.metrics["wer"] == pytest.approx(jiwer.wer(plain(references), plain(heard)))


def test_padding_would_change_this_models_transcripts(wav2vec2):
    hear = transformers.pipeline("automatic-speech-recognition", str(wav2vec2), device="cpu")
    samples = [soundfile.read(path, dtype="float32")[0] for path in media.recordings()[:2]]
    assert not hear(samples, batch_size=2)[0]["text"].startswith(media.transcripts(wav2vec2)[0])


@pytest.mark.parametrize(
    ("seconds", "reason"), [(0.01, "too short to hear"), (601, "limit of 600 s. Split it")]
)
def test_a_recording_that_takes_no_single_pass_is_named(wav2vec2, seconds, reason):
    Path("talks").mkdir()
    soundfile.write("talks/a.wav", np.zeros(int(seconds * 1000)), 1000)
    error = run_here(job_for(wav2vec2, "data.path=talks")).error
    assert ("a.wav" in error, reason in error) == (True, True)


def test_a_ctc_model_is_told_from_whisper_under_one_name(wav2vec2):
    named = "task=automatic-speech-recognition"
    assert predict(job_for(wav2vec2, named), media.recordings()) == media.transcripts(wav2vec2)
    for task in ((), (named,)):
        error = run_here(job_for(wav2vec2, *task, "task.language=de")).error
        assert error.endswith("Unset task.language.")
    error = run_here(one_job(f"model.name={wav2vec2}", "workload=generation")).error
    assert error.endswith("Use workload=encoder.")


def test_agreement_counts_the_words_that_both_sides_have(wav2vec2):
    def compare(old, new):
        sides = (Side({}, [{"text": text} for text in texts]) for texts in (old, new))
        return selection.task_for(job_for(wav2vec2), Files(Model(str(wav2vec2)))).compare(*sides)

    found = compare(["A B C D", "E F", "", "G"], ["A X C D", "Y E F", "", "G"])
    assert found.metrics["top1_agreement"] == (3 + 2 + 1) / (4 + 3 + 1)
    assert (found.metrics["exact_match_rate"], found.changed) == (1 / 3, [True, True, False, False])


def test_two_silent_sides_pass_no_gate():
    model = media.make_wav2vec2()
    model.lm_head.bias.data[0] = 1e3
    folder = media.save_wav2vec2("model", model)
    result = agree(folder, folder, "data.limit=2", "workload.min_agreement=0.5")
    assert (result.error, result.metrics["gate_passed"]) == (None, 0)


@pytest.mark.parametrize("name", ["ctc", "clip"])
def test_one_call_is_timed_and_its_memory_is_estimated(wav2vec2, name):
    model, keys = wav2vec2, ["workload.input_tokens=100"]
    if name == "clip":
        model = media.save_dual_encoder("model", media.make_dual_encoder("CLIP"))
        keys.append("task.labels=[sun,rain]")
    timed = run_here(job_for(model, "workload=forward", "workload.batch_size=3", *keys))
    assert (timed.error, timed.metrics["items"]) == (None, 3)
    planned = run_here(job_for(model, "workload=batch_search", "dry_run=true", *keys))
    assert planned.error is None
    inputs = 32_319 if name == "ctc" else 3 * 32 * 32
    assert planned.metrics["estimate.activations_per_item_bytes"] > 4 * inputs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("image vectors", "openvino"), ("ctc", "onnx")])
def test_an_export_gives_the_pipelines_answers_without_torch(name, backend):
    expected = TASKS[name].oracle(saved(name))
    model = exported("model.name=model", "workload=encoder", f"optimization={backend}")
    assert_same(model.predict(inputs_of(name)), expected)
    assert "torch" not in packages()
