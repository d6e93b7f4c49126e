"""image-text-to-text: transformers' own texts, for chats with any number of images."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import QUICK, agree, make_tokenizer, one_job, predict, run_here, trained
from PIL import Image
from serving import at

import runner
from benchmarks import mock_server
from runner.backends import suitability
from runner.inputs import synthetic

TEXT = {"vocab_size": 336, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.3}
TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
TEXT |= {"eos_token_id": 1, "pad_token_id": 0, "bos_token_id": None}
VISION = {"hidden_size": 64, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
NEW_TOKENS = 6


def template(mark):
    """As LLaVA's, it takes only lists of parts."""
    return (
        "{% for m in messages %}{{ m['role'] }}: {% for part in m['content'] %}"
        f"{{% if part['type'] == 'image' %}}{mark}{{% else %}}{{{{ part['text'] }}}}{{% endif %}}"
        "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def tokenizer_with(**special):
    return make_tokenizer(pad_token="<pad>", extra_special_tokens=special)


def idefics3():
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        images, tokenizer_with(), image_seq_len=4, chat_template=template("<image>")
    )
    config = transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        initializer_range=0.3,
    )
    return config, processor


def llava():
    tokenizer = tokenizer_with(image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 8, "default", template("<image>"), num_additional_image_tokens=1
    )
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_id=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    return config, processor


def gemma3():
    marks = {"boi_token": "<start>", "eoi_token": "<end>", "image_token": "<soft>"}
    tokenizer = tokenizer_with(**marks)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, template("<start>"), 4)
    config = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 16, "tie_word_embeddings": False},
        vision_config=VISION,
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in marks},
    )
    return config, processor


class Saved:
    def __init__(self, folder, family, seed=0):
        config, self.processor = family()
        torch.manual_seed(seed)
        self.model = trained(transformers.AutoModelForImageTextToText.from_config(config))
        for weight in self.model.parameters():
            if weight.ndim > 1:  # so that the images count
                weight.data.normal_(std=0.3)
        self.model.generation_config = transformers.GenerationConfig(eos_token_id=1, pad_token_id=0)
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        self.folder = Path(folder).absolute()

    def inputs(self, chat):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        return self.processor.apply_chat_template(chat, **options, return_tensors="pt")

    def new_ids(self, chat):
        inputs = self.inputs(chat)
        ids = self.model.generate(**inputs, max_new_tokens=NEW_TOKENS)
        return ids[0, inputs["input_ids"].shape[1] :]

    def answer(self, chat):
        return self.processor.decode(self.new_ids(chat), skip_special_tokens=True)

    @torch.no_grad()
    def logits(self, chat, ids):
        """From one forward pass with no cache, over the prompt and these tokens."""
        inputs = self.inputs(chat)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], ids[None, :-1]], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        return self.model(**inputs).logits[0, -len(ids) :]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("models") / "idefics3", idefics3)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """With one image, with another, with none, and with two in two turns."""
    folder, parts = tmp_path_factory.mktemp("images"), []
    for seed, size in enumerate([(60, 40), (60, 40), (30, 90)]):
        synthetic.image(seed).resize(size).save(path := folder / f"{seed}.png")
        parts.append({"type": "image", "path": str(path)})

    def turn(role, *content):
        content = [{"type": "text", "text": c} if isinstance(c, str) else c for c in content]
        return {"role": role, "content": content}

    return [
        [turn("user", parts[0], "What is this?")],
        [turn("user", parts[1], "What is this?")],
        [turn("user", "Why is the sky blue?")],
        [turn("user", "Look", parts[2]), turn("assistant", "Yes"), turn("user", parts[0], "And?")],
    ]


def chats_file(chats):
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    return "data.path=chats.jsonl"


def job_of(saved, *overrides):
    usual = ("hardware=cpu", *QUICK, f"workload.new_tokens={NEW_TOKENS}", "timing.runs=1")
    return one_job(f"model.name={saved.folder}", *usual, *overrides)


@pytest.mark.parametrize("family", [idefics3, llava, gemma3])
def test_chats_get_transformers_texts_alone_and_in_a_padded_batch(family, chats):
    saved = Saved("model", family)
    expected = list(map(saved.answer, chats))
    assert len(set(expected)) == len(chats)
    for size in (1, 4):
        job = job_of(saved, "task=image-text-to-text", f"workload.batch_size={size}")
        assert predict(job, chats) == expected
    assert predict(job, ["Why is the sky blue?"]) == [expected[2]]


def test_a_job_on_a_file_gives_the_pipelines_texts_and_counts_the_images_tokens(smol, chats):
    given = (chats_file(chats), "workload.fixed_length=false", "workload.batch_size=2")
    result = run_here(job_of(smol, *given))
    pipe = transformers.pipeline("image-text-to-text", str(smol.folder))
    options = {"return_full_text": False, "generate_kwargs": {"max_new_tokens": NEW_TOKENS}}
    expected = [pipe(text=chat, **options)[0]["generated_text"] for chat in chats]
    assert [row["output"] for row in result.outputs] == expected
    assert result.observed["task"] == "image-text-to-text"
    assert result.metrics["input_tokens"] == sum(smol.inputs(c)["input_ids"].numel() for c in chats)
    assert result.metrics["preprocess_s"] > 0


def test_agreement_is_that_of_one_forward_pass_over_the_baselines_text(smol, chats):
    other = Saved("other", idefics3)
    other.model.model.connector.modality_projection.proj.weight.data[:8] *= 2  # sees otherwise
    other.model.save_pretrained("other")
    given = (chats_file(chats), f"workload.new_tokens={NEW_TOKENS}", "workload.batch_size=3")
    result = agree(other.folder, smol.folder, *given)
    p, q = (
        torch.cat([side.logits(chat, smol.new_ids(chat)) for chat in chats]).log_softmax(-1)
        for side in (smol, other)
    )
    assert result.metrics["compared_tokens"] == len(p)
    same = (p.argmax(1) == q.argmax(1)).float().mean().item()
    assert result.metrics["top1_agreement"] == pytest.approx(same) and same < 1
    kl = (p.exp() * (p - q)).sum(1).mean().item()
    assert result.metrics["kl_mean"] == pytest.approx(kl, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("nf4", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ("int8", {"load_in_8bit": True}),
    ],
)
def test_a_quantized_model_gives_the_texts_of_transformers_own(chats, precision, settings):
    saved = Saved("model", idefics3)
    in_floats = list(map(saved.answer, chats))
    saved.model = transformers.AutoModelForImageTextToText.from_pretrained(
        "model", quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu"
    )
    if precision == "nf4":  # on some CPUs, its kernel would round to bfloat16
        saved.model = saved.model.dequantize()
    texts = predict(job_of(saved, f"precision={precision}", "precision.compute_dtype=fp32"), chats)
    assert texts == list(map(saved.answer, chats)) != in_floats


def test_a_model_that_also_runs_on_texts_takes_its_task_from_the_inputs(chats):
    saved = Saved("model", gemma3)
    on_texts = run_here(job_of(saved, "data.limit=1"))
    on_images = run_here(job_of(saved, chats_file(chats)))
    assert (on_texts.status, on_texts.observed["task"]) == ("ok", "text-generation")
    assert (on_images.status, on_images.observed["task"]) == ("ok", "image-text-to-text")


def test_built_in_and_synthetic_prompts_hold_an_image(smol):
    result = run_here(job_of(smol, "data.limit=2"))
    assert [row["prompt"][:7] for row in result.outputs] == ["[image:"] * 2
    result = run_here(job_of(smol, "workload.input_tokens=200", "workload.batch_size=2"))
    assert result.metrics["input_tokens"] == 400
    assert "takes" in run_here(job_of(smol, "workload.input_tokens=8")).error


def test_an_images_mark_in_a_text_is_refused(smol):
    with pytest.raises(runner.JobError, match="0 images, and the model's mark for one, <image>"):
        predict(job_of(smol), ["What is an <image> tag?"])


@pytest.mark.parametrize("backend", ["compile", "onnx", "openvino", "ctranslate2"])
def test_other_back_ends_refuse_image_chats_by_the_config_alone(smol, backend):
    with pytest.raises(runner.JobError, match=f"optimization={backend} takes no image chats"):
        suitability.check(job_of(smol, f"optimization={backend}"))


def test_a_server_gets_each_image_as_a_data_url(smol, chats):
    with mock_server.running(ttft_ms=0, gap_ms=0) as mock:
        given = (*at(mock.url), chats_file(chats[3:]), "workload.new_tokens=2")
        result = agree(smol.folder, smol.folder, *given)
        request = mock.seen()["requests"][-1]
    first, _, last = (message["content"] for message in request["messages"])
    assert [part["type"] for part in first + last] == ["text", "image_url", "image_url", "text"]
    sent = re.fullmatch("data:image/png;base64,(.*)", first[1]["image_url"]["url"])[1]
    original = Image.open(chats[3][0]["content"][1]["path"])
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(sent))), original)
    assert (result.metrics["exact_match_rate"], "top1_agreement" in result.metrics) == (0, False)
    assert "no token ids together with images" in " ".join(result.warnings)


@pytest.mark.slow
def test_a_tune_hands_over_a_predictor_of_image_chats(smol, chats):
    given = ("workload=tune", "optimization=eager", "precision=fp32", "workload.batch_size=2")
    given += ("optimization.attention=eager",)  # or it would be its own baseline
    result = run_here(job_of(smol, *given, chats_file(chats * 2), "timing.processes=2"))
    assert (result.error, result.metrics["top1_agreement"]) == (None, 1)
    with runner.load("job/best.yaml") as loaded:
        assert loaded(chats) == list(map(smol.answer, chats))
