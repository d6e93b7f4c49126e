"""A server decodes as transformers does, with the same tools and variables, or is unsupported."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers
from conftest import PROMPTS, agree, edit_json, make_tokenizer, one_job, predict
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from serving import at, load_test, program, require_llama_server, result_of, save_llama
from test_vision_language import Saved, chats_file, idefics3

import runner
from benchmarks import mock_server, peers
from runner.backends.server import llama_cpp
from runner.backends.server.stop_strings import StopFinder
from runner.errors import UnsupportedError
from runner.system import machine

TEMPLATE = (
    "{% if tools %}{% for t in tools %}tool {{ t['function']['name'] }}: "
    "{{ t['function']['description'] }}\n{% endfor %}{% endif %}"
    "{% if mood %}mood: {{ mood }}\n{% endif %}"
    "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
NO_ARGUMENTS = {"type": "object", "properties": {}}
CLOCK = {"name": "clock", "description": "Tells the time", "parameters": NO_ARGUMENTS}
CHAT = {
    "messages": [{"role": "user", "content": "Is it late?"}],
    "tools": [{"type": "function", "function": CLOCK}],
    "chat_template_kwargs": {"mood": "calm"},
}
ONE = ("workload.requests=1", "workload.fixed_length=false")
TOKENIZER = make_tokenizer()


def with_saved(folder, **entries):
    copy = shutil.copytree(folder, "changed", dirs_exist_ok=True)
    edit_json(Path(copy, "generation_config.json"), **entries)
    Path(copy, "chat_template.jinja").write_text(TEMPLATE)
    return copy


def generate(folder, prompt, count=24):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if isinstance(prompt, dict):
        options = {"tools": prompt["tools"], **prompt["chat_template_kwargs"]}
        prompt = tokenizer.apply_chat_template(
            prompt["messages"], tokenize=False, add_generation_prompt=True, **options
        )
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    new = model.generate(ids, max_new_tokens=count, tokenizer=tokenizer)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def answers(folder, url, prompts, *overrides):
    given = (f"model.name={folder}", *at(url), "workload.new_tokens=24", *overrides)
    return list(predict(one_job("workload=generation", *given), prompts))


@pytest.mark.slow
def test_a_load_test_sends_tools_variables_white_space_and_the_saved_settings(gpt):
    rows = [CHAT, {"messages": CHAT["messages"]}]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = ("data.path=chats.jsonl", "task.template_kwargs={mood:glad}", "workload.requests=2")
    first, second = load_test(*given)[1]["requests"]
    assert {key: first[key] for key in CHAT} == CHAT
    assert (second["chat_template_kwargs"], "tools" in second) == ({"mood": "glad"}, False)

    Path("code.jsonl").write_text(json.dumps({"prompt": "\n def f():\n    "}))
    folder = with_saved(gpt, repetition_penalty=1.3, stop_strings="\n\n", top_k=7, min_p=0.2)
    result, seen = load_test(*ONE, "data.path=code.jsonl", f"model.name={folder}", owner="vllm")
    expected = {"prompt": "\n def f():\n    ", "repetition_penalty": 1.3, "stop": ["\n\n"]}
    expected |= {"temperature": 0, "top_k": -1, "min_p": 0, "presence_penalty": 0}
    assert seen["requests"][0].items() >= expected.items()
    assert result.observed["decoding"]["repetition_penalty"] == 1.3


@pytest.mark.parametrize("owner", ["vllm", "sglang", ""])
def test_a_penalty_that_the_job_does_not_have_is_switched_off_on_the_server(owner):
    (request,) = load_test(*ONE, owner=owner)[1]["requests"]
    assert (request["repetition_penalty"], request["frequency_penalty"]) == (1, 0)


@pytest.mark.parametrize(
    ("owner", "saved", "overrides"),
    [
        ("sglang", {"repetition_penalty": 1.2}, []),
        ("", {"repetition_penalty": 1.2}, []),
        ("vllm", {"no_repeat_ngram_size": 2}, []),
        ("llamacpp", {"bad_words_ids": [[5, 6]]}, []),
        ("vllm", {"num_beams": 2}, []),
        ("vllm", {"stop_strings": ["<pad>"]}, []),
        ("", {"top_k": 5}, ["workload.do_sample=true"]),
    ],
)
def test_a_setting_that_a_server_does_not_apply_is_named(gpt, owner, saved, overrides):
    with mock_server.running(owner=owner) as mock:
        with pytest.raises(UnsupportedError, match=next(iter(saved))):
            answers(with_saved(gpt, **saved), mock.url, ["Hi"], *overrides)
        assert mock.seen()["count"] == 0


@pytest.mark.parametrize("field", ["tools", "chat_template_kwargs", "temperature"])
def test_no_answer_comes_from_a_server_that_refuses_a_part_of_the_request(gpt, field):
    with mock_server.running(refuses=field) as mock, pytest.raises(UnsupportedError, match=field):
        answers(with_saved(gpt), mock.url, [CHAT])


@pytest.mark.parametrize("setting", [{"field": "tool_calls"}, {"field": "reasoning"}])
def test_an_answer_that_the_chat_route_took_apart_is_fetched_whole(gpt, setting):
    with mock_server.running(gap_ms=0, **setting) as mock:
        answers(folder := with_saved(gpt), mock.url, [CHAT])
        last = mock.seen()["requests"][-1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert last["path"] == "/v1/completions"
    assert last["prompt"] == tokenizer.apply_chat_template(
        CHAT["messages"], CHAT["tools"], mood="calm", add_generation_prompt=True, tokenize=False
    )


@given(st.sampled_from(PROMPTS), st.integers(1, 5), st.integers(0, 60), st.integers(1, 6))
def test_a_text_ends_with_the_token_that_completes_a_stop_string(text, split, start, length):
    ids = TOKENIZER.encode(text)
    stop = text[start : start + length] or "."
    criteria = transformers.StopStringCriteria(TOKENIZER, [stop])
    tensor = TOKENIZER(text, return_tensors="pt")["input_ids"]
    ends = (n for n in range(split + 1, len(ids) + 1) if criteria(tensor[:, :n], None)[0])
    expected = TOKENIZER.decode(ids[split : next(ends, len(ids))])
    find_end, found = StopFinder([stop], TOKENIZER, ids[:split]), ""
    for token in ids[split:]:
        piece = TOKENIZER.decode([token])
        last = find_end(piece)
        found += last or piece
        if last:
            break
    assert found == expected


def test_a_gate_on_chats_of_which_one_has_an_image_is_refused():
    folder = Saved("model", idefics3).folder
    Image.new("RGB", (8, 8)).save("a.png")
    parts = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "What is it?"}]
    chats = [[{"role": "user", "content": content}] for content in (parts, "Hi")]
    with mock_server.running(ttft_ms=0, gap_ms=0) as mock:
        given = (*at(mock.url), chats_file(chats), "workload.new_tokens=2")
        result = agree(folder, folder, *given, "workload.min_agreement=0.5")
    assert (result.status, "gate_passed" in result.metrics) == ("unsupported", False)
    assert "no token ids together with images" in result.error


def test_an_event_of_several_tokens_is_cut_after_the_one_that_stops(gpt):
    with mock_server.running(tokens_per_event=3) as mock:
        assert answers(with_saved(gpt, stop_strings=["e t"]), mock.url, ["Hi!"]) == [" the the"]


def test_an_answer_starts_as_a_sentencepiece_tokenizer_decodes_it(gpt):
    core = tokenizers.SentencePieceBPETokenizer()
    core.train_from_iterator(PROMPTS, vocab_size=300, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)
    tokenizer.save_pretrained("pieces")
    expected = tokenizer.decode(tokenizer.encode("Hi the the")[-2:])
    with mock_server.running(length=2) as mock:
        assert answers(gpt, mock.url, ["Hi"], "model.tokenizer=pieces") == [expected] == ["the the"]


@pytest.mark.parametrize(
    ("features", "flags", "missing"),
    [
        ("SSE3 LLAMAFILE", "avx avx2 fma sse4_2", ["AVX", "AVX2", "FMA"]),
        ("AVX AVX2 FMA", "avx avx2 fma", []),
        ("AVX AVX2", "avx avx2 avx512f avx512_vnni", ["AVX512", "AVX512_VNNI"]),
        ("AVX512 AVX512_VNNI", "avx512f avx512_vnni avx_vnni", []),
    ],
)
def test_a_build_lacks_the_vector_instructions_that_its_system_info_omits(features, flags, missing):
    listed = "".join(f"{name} = 1 | " for name in features.split())
    log = f"system_info: n_threads = 1 (n_threads_batch = 1) / 2 | CPU : {listed}AVX512_BF16 = 0\n"
    assert llama_cpp.missing_features(llama_cpp.features_in(log), flags.split()) == missing


@pytest.mark.slow
def test_the_comparison_with_peers_refuses_conda_forges_llama_cpp():
    require_llama_server()
    program = shutil.which("llama-server")
    if ".venv-llama" not in program or "avx2" not in machine.instruction_sets():
        pytest.skip("needs conda-forge's llama-server, on a CPU with AVX2")
    with pytest.raises(SystemExit, match=r"built without AVX, AVX2.*GGML_NATIVE"):
        peers.check_llama_server()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    require_llama_server()
    return save_llama(tmp_path_factory.mktemp("models") / "llama", template=TEMPLATE)


@pytest.mark.slow
def test_llama_server_gives_generates_text_whatever_its_own_defaults(llama):
    prompts = [PROMPTS[0], " ".join(PROMPTS[:4]) + " \n", CHAT]
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    plain = [generate(llama, prompt) for prompt in prompts]
    assert len(tokenizer.encode(prompts[1])) > 64  # llama.cpp's own reach for a penalty
    first, second = (tokenizer.encode(text)[0] for text in plain[:2])
    settings = [
        {},
        {"repetition_penalty": 1.6},
        {"stop_strings": [text[7:9] for text in plain]},
        {"bad_words_ids": [[first]], "suppress_tokens": [second]},
    ]
    defaults = ("--repeat-penalty", 2, "--presence-penalty", 2, "--dry-multiplier", 3)
    line = ("llama-server", "--model", llama.with_name("F32.gguf"), "--threads", 1, *defaults)
    with program(*line, "--mirostat", 2, "-ctk", "f32", "-ctv", "f32", "-fa", "off") as url:
        for saved in settings:
            folder = with_saved(llama, **saved)
            expected = [generate(folder, prompt) for prompt in prompts]
            assert (expected != plain) == bool(saved)
            assert answers(folder, url, prompts, "workload.batch_size=3") == expected
        with pytest.raises(UnsupportedError, match="eos_token_id"):
            answers(with_saved(llama, eos_token_id=[1, first]), url, prompts)


@pytest.mark.slow
def test_an_agreement_with_llama_server_has_the_saved_settings_and_the_tools(llama):
    Path("chats.jsonl").write_text(json.dumps(CHAT))
    folder = with_saved(llama, repetition_penalty=1.6)
    given = ("optimization=llama_cpp", f"model.file={llama.with_name('F32.gguf')}")
    given += ("hardware.threads=1", "data.path=chats.jsonl", "workload.new_tokens=12")
    result = agree(folder, folder, *given)
    assert result.outputs[0]["candidate"] == generate(folder, CHAT, 12).strip()
    assert (result.metrics["exact_match_rate"], result.metrics["top1_agreement"]) == (1, 1)


@pytest.mark.slow
def test_llama_servers_slots_and_context_are_sized_from_the_job(llama):
    given = ("optimization=llama_cpp", f"model.file={llama.with_name('F32.gguf')}")
    given += ("hardware.threads=1", "workload.new_tokens=8")
    load = ("workload=load_test", *given, "workload.concurrency=8", "workload.requests=8")
    server = result_of(*load, "data.limit=1").observed["server"]
    assert (server["slots"], server["context"], server["n_ctx_train"]) == (8, 256, 512)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    long = tokenizer.decode(tokenizer.encode(" ".join(PROMPTS))[:300])
    Path("texts.txt").write_text(f"Hi\n{long}")
    result = result_of(*load, "data.path=texts.txt")
    assert (result.observed["server"]["context"], result.metrics["output_tokens"]) == (512, 64)
    short = ("workload.new_tokens=300", "optimization.context=256", "timing.warmup=0")
    result = result_of(*load, "data.limit=1", *short)
    assert "context of 256 tokens has cut the answer short" in result.error
    Path("job.yaml").write_text(f"cases: ['model.name={llama} {' '.join(given)}']")
    with runner.load("job.yaml", trust=True) as loaded:
        assert loaded([long]) == [generate(llama, long, 8)]
