"""The inputs of an export's check and of its input example. None is the user's own."""

import base64
import io
import itertools
import wave
from typing import Any

from runner.inputs import synthetic
from runner.inputs.texts import CALIBRATION_PAIRS, Texts
from runner.job import Data, Job

_ODD = "Zoë's CAFÉ, 東京 ☃"
_COUNT, _MAX_PROMPTS, _LONG_CHARS = 24, 9, 12_000


def for_check(job: Job, takes: list[str], builtin: str | None) -> list[Any]:
    """They fill several batches, and one of them passes an encoder's length limit."""
    if "image" in takes or "audio" in takes:
        files = synthetic.files("image")[:6] if "image" in takes else synthetic.files("audio")[:2]
        return list(map(str, files))
    if job.workload.mode == "generate":
        count = min(_MAX_PROMPTS, job.get("workload.batch_size") + 2)
        prompts = _read("prompts.txt", count)
        return [*prompts, _ODD, *[[{"role": "user", "content": prompts[0]}]] * ("chat" in takes)]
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


def for_users(inputs: list[Any], takes: list[str]) -> list[Any]:
    """A file is given as a data URL, which works on any machine."""
    data = io.BytesIO()
    if "image" in takes:
        synthetic.image(0).resize((32, 32)).save(data, "JPEG")
    elif "audio" in takes:
        with wave.open(inputs[0]) as source, wave.open(data, "wb") as part:
            part.setparams(source.getparams())
            part.writeframes(source.readframes(source.getframerate() // 10))
    else:
        return inputs[:2]
    kind = "image/jpeg" if "image" in takes else "audio/wav"
    return [f"data:{kind};base64,{base64.b64encode(data.getvalue()).decode()}"]


def _read(name: str, count: int, pairs: bool = False) -> list[Any]:
    return [record.input for record in itertools.islice(Texts(Data(), name, pairs), count)]
