"""All of a user's text reaches the model, against transformers on that same text."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    QUICK,
    channel_for,
    make_bart,
    make_bert,
    make_gpt,
    make_llama,
    make_tokenizer,
    make_wordpiece,
    one_job,
    predict,
    run_here,
    save,
)

from runner.backends.harness import open_backend
from runner.errors import UnsupportedError
from runner.inputs import chats
from runner.inputs.reader import Reader
from runner.job import Data

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %}\n{% endfor %}assistant ({{ mood }}{% if think %}, thinking{% endif %}):"
)
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
CLOCK = {"name": "clock", "parameters": {"properties": {"zone": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"city": "Köln"}}
SENT_CALL = {"name": "weather", "arguments": '{"city": "Köln"}'}
WHY = [{"role": "user", "content": "Why?"}]


def with_result(call, **result):
    return [*WHY, {"role": "assistant", **call}, {"role": "tool", "content": "Rain"} | result]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tools"
    return save(folder, make_llama(), make_tokenizer(chat_template=TEMPLATE))


def write(rows, name="rows.jsonl"):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def run(model, rows, *keys):
    given = (f"model.name={model}", f"data.path={write(rows)}", "hardware=cpu", *QUICK)
    return run_here(one_job(*given, *keys))


def task_of(model, *keys):
    job = one_job(f"model.name={model}", "hardware=cpu", *keys)
    harness = open_backend(job, channel_for(job))
    return harness.job.workload.load_task(harness)


def templated(messages, **options):
    options |= {"add_generation_prompt": True, "return_dict": False}
    return make_tokenizer(chat_template=TEMPLATE).apply_chat_template(messages, **options)


def continued(folder, ids, auto=transformers.AutoModelForCausalLM, **options):
    model = auto.from_pretrained(folder)
    row = model.generate(torch.tensor([ids]), max_new_tokens=4, **options)[0]
    new = row if model.config.is_encoder_decoder else row[len(ids) :]
    return transformers.AutoTokenizer.from_pretrained(folder).decode(new, skip_special_tokens=True)


def test_a_rows_tools_and_variables_reach_the_template_and_win_over_the_tasks(model):
    rows = [
        {"messages": WHY, "tools": TOOLS},
        {"messages": WHY, "chat_template_kwargs": {"think": False}},
    ]
    result = run(model, rows, "task.template_kwargs.think=true", "task.template_kwargs.mood=calm")
    expected = [templated(WHY, tools=TOOLS, think=True, mood="calm"), templated(WHY, mood="calm")]
    assert result.metrics["input_tokens"] == sum(map(len, expected))
    texts = [continued(model, ids, min_new_tokens=4) for ids in expected]
    assert [row["output"] for row in result.outputs] == texts


@pytest.mark.parametrize(
    "row",
    [
        {"messages": with_result({"tool_calls": [{"function": CALL}]}), "tools": TOOLS},
        {
            "custom_id": "a",
            "body": {
                "model": "any",
                "messages": with_result({"content": None, "tool_calls": [{"function": SENT_CALL}]}),
                "tools": TOOLS,
                "tool_choice": "auto",
            },
        },
        {
            "messages": with_result({"function_call": SENT_CALL}, role="function"),
            "functions": [WEATHER],
        },
        {
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "Rain"},
                {"from": "gpt", "value": "It rains."},
            ],
            "tools": json.dumps([WEATHER]),
        },
    ],
    ids=["transformers", "batch", "functions", "sharegpt"],
)
def test_a_tool_call_has_the_templates_shape_and_the_servers(model, row):
    task, texts = task_of(model), Reader(Data(path=write([row])), "")
    (record,) = texts
    messages = with_result({"content": "", "tool_calls": [{"function": CALL}]})
    assert task.tokenize([record.input]) == [templated(messages, tools=TOOLS)]
    call = {"id": "call00001", "type": "function", "function": SENT_CALL}
    messages = with_result({"content": "", "tool_calls": [call]}, tool_call_id="call00001")
    assert task.chat_request(record.input) == {"messages": messages, "tools": TOOLS}
    assert texts.warnings == task.checkpoint.warnings == []


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_each_row_gets_its_own_tools_and_system_text(name):
    rows = [{"messages": WHY, "tools": None, "system": None}] if "parquet" in name else []
    rows += [{"messages": WHY}] * 300
    rows += [{"messages": WHY, "tools": [tool], "system": "Hush"} for tool in (WEATHER, CLOCK)]
    *plain, first, second = (record.input for record in Reader(Data(path=write(rows, name)), ""))
    assert all(chat == WHY for chat in plain)
    assert first == {"messages": [{"role": "system", "content": "Hush"}, *WHY], "tools": TOOLS}
    assert second["tools"] == [{"type": "function", "function": CLOCK}]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (
            {"body": {"messages": WHY, "tool_choice": "none", "max_tokens": 9}},
            "'max_tokens', 'tool",
        ),
        ({"body": {"prompt": "def f(", "suffix": ")"}}, "'suffix'"),
        ({"instruction": "Add.", "output": "3", "system": "Hush", "history": []}, "'system' did"),
    ],
)
def test_a_key_that_cannot_apply_is_named(model, row, named):
    result = run(model, [row])
    assert result.status == "ok" and named in " ".join(result.warnings)


def test_what_the_template_has_no_use_for_is_named():
    tokenizer = make_tokenizer(chat_template="{{ messages[-1].content }}")
    row = {"messages": with_result({"tool_calls": [CALL]}), "tools": TOOLS}
    result = run(save("deaf", make_llama(), tokenizer), [row, row], "task.template_kwargs.think=1")
    warnings = " ".join(result.warnings)
    assert [warnings.count(f"for '{name}'") for name in ("tools", "tool_calls", "think")] == [1] * 3


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"messages": WHY, "response_format": {}}, "'response_format' cannot be applied"),
        ({"messages": WHY, "chat_template_kwargs": {"truncation": True}}, "'truncation'"),
        ({"messages": WHY, "chat_template_kwargs": [1]}, "no mapping"),
        ({"messages": WHY, "tools": "weather"}, "tools is not JSON"),
        ({"messages": WHY, "tools": [len]}, "no list of objects"),
        ({"tools": TOOLS}, "no list of messages"),
        (with_result({"tool_calls": [{"arguments": {}}]}), "message 2 has no name"),
        ([*WHY, {"role": "assistant", "content": "So."}], "ends with the assistant's turn"),
    ],
)
def test_a_faulty_chat_is_refused_with_its_cause(value, cause):
    with pytest.raises(ValueError, match=cause):
        chats.prompt(value)


def test_a_prompts_white_space_reaches_the_generator(gpt):
    prompts = ["\n\ndef add(a, b):\n    ", "The sky is "]
    result = run(gpt, [{"prompt": prompt} for prompt in prompts])
    texts = [continued(gpt, make_tokenizer().encode(p), min_new_tokens=4) for p in prompts]
    assert [row["output"] for row in result.outputs] == texts


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_prompt_that_does_not_fit_is_refused_with_both_lengths(is_chat):
    folder = save("short", make_gpt(n_positions=64), make_tokenizer(chat_template=TEMPLATE))
    task = task_of(folder)

    def asked(text):
        prompt = [{"role": "system", "content": text}, *WHY] if is_chat else text
        return prompt, templated(prompt) if is_chat else make_tokenizer().encode(text)

    prompt, ids = asked("Never give refunds. " * 9)
    with pytest.raises(UnsupportedError, match=rf"{len(ids)} tokens.* 64\."):
        predict(one_job(f"model.name={folder}", "hardware=cpu", *QUICK), [prompt])
    prompt, ids = asked("Never.")
    assert task.tokenize([prompt], 64 - len(ids)) == [ids]
    with pytest.raises(UnsupportedError, match=f"{len(ids)} tokens and {65 - len(ids)} new"):
        task.tokenize([prompt], 65 - len(ids))


def test_an_encoder_decoder_reads_a_long_prompt_whole_or_refuses_it(t5):
    text = " ".join(PROMPTS * 2)
    ids = make_tokenizer().encode(text)
    assert len(ids) > 2048 and task_of(t5).tokenize([text], 4) == [ids]
    with pytest.raises(UnsupportedError, match=rf"{len(ids):,} tokens.* 1,024\."):
        task_of(save("bart", make_bart())).tokenize([text], 4)


def test_a_classifier_reads_past_white_space_and_up_to_its_own_limit():
    tokenizer = make_wordpiece()
    tokenizer.model_max_length = 700
    folder = save("long", make_bert(max_position_embeddings=700), tokenizer)
    texts = [" " * 50_000 + PROMPTS[0], " ".join(PROMPTS * 3)]
    expected = transformers.pipeline("text-classification", folder, device="cpu", truncation=True)
    answers = predict(one_job("workload=encoder", f"model.name={folder}", "hardware=cpu"), texts)
    assert answers == [pytest.approx(answer, abs=1e-5) for answer in expected(texts)]


@pytest.mark.parametrize(("keys", "stride"), [([], 15), (["task.stride=4"], 4)])
def test_a_long_text_has_the_entities_of_the_pipeline_with_a_stride(keys, stride):
    tokenizer, labels = make_wordpiece(), dict(enumerate(["O", "B-PER", "I-PER", "LOC"]))
    tokenizer.model_max_length = 32
    folder = save("tagger", make_bert(0, "TokenClassification", id2label=labels), tokenizer)
    texts = [" ".join(PROMPTS), "", PROMPTS[0][:20], " " * 40_000 + " ".join(PROMPTS[:5])]
    options = {"aggregation_strategy": "simple", "stride": stride, "device": "cpu"}
    expected = transformers.pipeline("ner", folder, **options)(texts)
    job = one_job("workload=encoder", f"model.name={folder}", "hardware=cpu", *keys)
    for ours, theirs in zip(predict(job, texts), expected, strict=True):
        assert ours == [pytest.approx(entity, abs=1e-4) for entity in theirs]
    assert expected[0][-1]["end"] > len(texts[0]) - 20
