"""The inputs of an export's check, replay and input example. None is the user's own."""

import base64
import io
import itertools
import json
import wave
from typing import Any

from runner.api import predict_worker
from runner.backends.harness import Harness
from runner.channel import Channel
from runner.errors import JobError, UnsupportedError
from runner.export import answers, replay
from runner.inputs import requests, synthetic
from runner.inputs.texts import CALIBRATION_PAIRS, Texts
from runner.job import Data, Job
from runner.result import Measurement

_ODD = "Zoë's CAFÉ, 東京 ☃"
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}
# A saved limit may be thousands of tokens, which the library would take minutes for on a CPU.
_MAX_CHECKED_TOKENS = 256
_REPLAYED, _REPLAYED_SOUNDS = 8, 4
_COUNT, _MIN_PROMPTS, _MAX_PROMPTS, _LONG_CHARS = 24, 5, 9, 12_000


def choose(job: Job, channel: Channel, inputs: list[Any], takes: list[str]) -> Measurement:
    """Runs in the worker, on `for_check`'s. With no `new_tokens`, each side finds its own limit."""
    harness, new_tokens = predict_worker.harness(), None
    if requests.has_length(job, takes):
        inputs, new_tokens = _prompts_that_fit(harness, inputs)
    small = _for_replay(inputs, takes)
    recorded = json.dumps(replay.record(harness, small), default=answers.plain)
    chosen = {"inputs": inputs, "new_tokens": new_tokens, "for_users": small[:2]}
    return Measurement(observed=chosen | {"replay": recorded})


def for_check(job: Job, takes: list[str], builtin: str | None) -> list[Any]:
    """They fill several batches, and one of them passes an encoder's length limit."""
    if "image" in takes or "audio" in takes:
        files = synthetic.files("image")[:6] if "image" in takes else synthetic.files("audio")[:2]
        return list(map(str, files))
    if job.workload.mode == "generate":
        count = min(_MAX_PROMPTS, max(_MIN_PROMPTS, job.get("workload.batch_size") + 2))
        prompts = [*_read("prompts.txt", count), _ODD]
        if "chat" in takes:
            chat = [{"role": "user", "content": prompts[0]}]
            prompts += [chat, {"messages": chat, "tools": [_TOOL]}]
        return prompts
    texts = _read("comments.csv", 500)
    long, inputs = " ".join(texts)[:_LONG_CHARS], list[Any]()
    if "text" in takes:
        inputs += [*(_read(builtin, _COUNT) if builtin else texts[:_COUNT]), _ODD, long]
    if "pair" in takes:
        pairs = _read(
            builtin if builtin and "text" not in takes else CALIBRATION_PAIRS, _COUNT, True
        )
        pairs = [*map(list, pairs), [pairs[0][0], long]]
        inputs = [*pairs, *inputs] if job.has_pairs else [*inputs, *pairs]
    return inputs


def _prompts_that_fit(harness: Harness, prompts: list[Any]) -> tuple[list[Any], int | None]:
    """Also returns the call's `new_tokens`, if the model's own limit is too high or too low."""
    keys: Any = harness.job.workload
    limit = keys.new_tokens or harness.checkpoint.saved_limit(0) or keys.default_new_tokens
    first = _MAX_CHECKED_TOKENS if limit > _MAX_CHECKED_TOKENS else None
    for new_tokens in (first, replay.NEW_TOKENS):
        kept = [prompt for prompt in prompts if _fits(harness, prompt, new_tokens)]
        if 2 * len(kept) >= len(prompts):
            break
    if not kept:
        raise JobError("The model has too few positions for the built-in prompts of the check.")
    return kept, new_tokens


def _fits(harness: Harness, prompt: Any, new_tokens: int | None) -> bool:
    """It does not where the positions end first, or the chat template refuses it."""
    task: Any = harness.task
    keys: Any = harness.job.workload
    try:
        length = len(task.tokenize([prompt])[0])
        limit = new_tokens or keys.new_tokens or harness.checkpoint.saved_limit(length)
        # The replay's rendered text may get a start token.
        task.tokenize([prompt], max(limit or keys.default_new_tokens, replay.NEW_TOKENS + 1))
    except UnsupportedError:
        return False
    return True


def _for_replay(inputs: list[Any], takes: list[str]) -> list[Any]:
    """Small ones, which an export answers each time that it loads. A file is a data URL."""
    if "image" in takes:
        return [_image_url(number) for number in range(_REPLAYED)]
    if "audio" in takes:
        return [_sound_url(str(path)) for path in synthetic.files("audio")[:_REPLAYED_SOUNDS]]
    return inputs[:_REPLAYED]


def _image_url(number: int) -> str:
    synthetic.image(number).resize((32, 32)).save(data := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"


def _sound_url(path: str) -> str:
    """Half a second, of which Whisper is far surer than of a long sound with no words."""
    with wave.open(path) as source, wave.open(data := io.BytesIO(), "wb") as part:
        part.setparams(source.getparams())
        part.writeframes(source.readframes(source.getframerate() // 2))
    return f"data:audio/wav;base64,{base64.b64encode(data.getvalue()).decode()}"


def _read(name: str, count: int, pairs: bool = False) -> list[Any]:
    return [record.input for record in itertools.islice(Texts(Data(), name, pairs), count)]
