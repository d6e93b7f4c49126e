"""Exports of the tasks that take images and recordings, in a program and behind a server."""

import base64
import json
from pathlib import Path

import media_models as media
import pytest
import test_vision_language as vision
from conftest import save_image_model
from exporting import config, exported_here, load, packages, served
from PIL import Image
from test_contract import assert_same

import runner
from runner.runtime.answers import plain

ENCODER = ("workload=encoder", "optimization=onnx")


def url(path):
    return f"data:image/png;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def asking(**image):
    parts = [{"type": "image", **image}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


# Each returns the overrides, what a program passes, what a client sends, and the library's answers.
def vectors():
    save_image_model("model", media.make_dinov2())
    return ENCODER, media.images(), list(map(url, media.images())), media.pooled_vectors("model")


def topics():
    media.save_dual_encoder("model", media.make_dual_encoder("Siglip"))
    expected = media.image_topics("model", ["sun", "rain"], hypothesis_template="It is {}!")
    keys = (*ENCODER, "task.labels=[sun,rain]", "task.hypothesis='It is {}!'")
    return keys, media.images(), list(map(url, media.images())), expected


def speech():
    media.save_wav2vec2("model", media.make_wav2vec2())
    paths = media.recordings()
    return ENCODER, paths, list(map(url, paths)), media.transcripts("model")


def chats():
    model, paths = vision.Saved("model", vision.idefics3), media.images()[:2]
    given = [asking(path=path) for path in paths]
    sent = [asking(url=url(path)) for path in paths]
    return (
        (f"workload.new_tokens={vision.NEW_TOKENS}",),
        given,
        sent,
        list(map(model.answer, given)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", [vectors, topics, speech, chats])
def test_load_an_export_and_its_server_give_the_librarys_answers(case):
    overrides, given, sent, expected = case()
    folder = exported_here("model.name=model", *overrides)
    with runner.load(config("model.name=model", "hardware=cpu", *overrides)) as predict:
        assert_same(predict(given + sent), expected * 2)
    assert_same(load(folder).predict(given + sent), expected * 2)
    assert ("torch" in packages()) == (case is chats)
    with served(folder) as post:
        assert_same(post(inputs=sent), list(map(plain, expected)))
        status, message = post(inputs=given)
    assert (status, "opens no other file" in message, "/" in message) == (400, True, False)


def test_a_chats_images_have_the_guards_of_any_image(monkeypatch):
    from mlflow.pyfunc.scoring_server import invocations

    overrides, given, sent, expected = chats()
    model = load(exported_here("model.name=model", *overrides), max_pixels=2000)
    assert model.predict(given) == expected != expected[::-1]

    def post(inputs):
        return invocations(json.dumps({"inputs": inputs}), "application/json", model, None)

    monkeypatch.setenv("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "true")
    assert json.loads(post(sent).response)["predictions"] == expected
    Image.new("RGB", (100, 100)).save("large.png")
    for chat, reason in [
        (given[0], "opens no other file"),
        (asking(url=media.images()[0]), "opens no other file"),
        (asking(url=url("large.png")), "max_pixels is 2,000"),
    ]:
        with pytest.raises(Exception, match=reason) as refusal:
            post([chat])
        assert refusal.value.get_http_status_code() == 400
        assert "What is this?" not in refusal.value.serialize_as_json()
