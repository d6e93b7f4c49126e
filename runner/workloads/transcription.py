"""workload=generation on recordings: how many seconds of audio a model transcribes a second."""

import dataclasses
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.backends import resident
from runner.backends.decoding import Decoding, resolve
from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.inputs import batches, spool, synthetic
from runner.inputs.records import Record
from runner.job import Job
from runner.result import Measurement
from runner.workloads import teacher_forcing
from runner.workloads.generation import Generation
from runner.workloads.sketch import Sketch
from runner.workloads.transcriber import Recording, Transcriber, Transcript, Window

_SUPPRESSING = ("suppress_tokens", "begin_suppress_tokens")
# Entries of the generation config that Whisper's own `generate` reads, and no back end applies.
_WHISPER_ONLY = (
    *("return_timestamps", "condition_on_prev_tokens", "no_speech_threshold"),
    *("logprob_threshold", "compression_ratio_threshold"),
)


@dataclass(frozen=True)
class Transcription(Generation):
    """`new_tokens` and `fixed_length` hold for the built-in sounds. A user's are done whole."""

    columns = ("audio_s_per_s", "items_per_s", "output_tokens_per_s", "latency_p50_ms", "load_s")

    def measure(
        self, harness: Harness, max_items: int | None = None, fill: bool = False
    ) -> Measurement:
        records, transcriber = self._open(harness)
        chosen = list(batches.spread(records, len(records), max_items or len(records)))
        if fill:
            chosen = list(itertools.islice(itertools.cycle(chosen), max_items))
        measurement = self._time_all(transcriber, chosen)
        if max_items is None:
            _review(harness, records, [row["output"] for row in measurement.outputs])
        return measurement

    def answer(self, harness: Harness, side: str) -> Measurement:
        pairs = self._answer(*self._open(harness), side)
        return dataclasses.replace(harness.finish({}), outputs=pairs)

    def trial(self, harness: Harness, side: str | None) -> Measurement:
        """Times all the recordings, since their costs differ."""
        records, transcriber = self._open(harness)
        measurement = self._time_all(transcriber, records)
        pairs = self._answer(records, transcriber, side) if side else []
        return dataclasses.replace(measurement, outputs=pairs)

    def predict(
        self, harness: Harness, texts: list[Any], new_tokens: int | None = None
    ) -> dict[int, Any]:
        assert new_tokens is None, "`inference.predict` refuses a limit for recordings"
        transcriber = Transcriber(harness, self.decoding(harness, is_whole=True), is_whole=True)
        groups = transcriber.batches(list(map(Path, texts)), self.batch_size, "transcribing")
        transcripts = (own for group in groups for own in transcriber.transcribe(group))
        return dict(enumerate(_texts(harness, list(transcripts))))

    def decoding(self, harness: Harness, is_whole: bool = False) -> Decoding:
        """Less the suppressed tokens, which the back ends take from `checkpoint.whisper_tokens`."""
        saved = harness.checkpoint.generation_config
        limit = None
        if is_whole:  # Whisper's `max_length` does not count the steering tokens
            limit = saved.get("max_new_tokens") or saved.get("max_length")
            limit = limit or harness.config.max_target_positions
        decoding = resolve(self, {k: v for k, v in saved.items() if k not in _SUPPRESSING}, limit)
        lacking = {key: saved[key] for key in _WHISPER_ONLY if saved.get(key)}
        decoding = dataclasses.replace(decoding, settings=decoding.settings | lacking)
        harness.backend.check_decoding(decoding)
        return decoding

    def load_task(self, harness: Harness) -> Any:
        task = super().load_task(harness)
        if self.do_sample or self.top_k or self.top_p or self.temperature:
            raise UnsupportedError(
                "Speech is not sampled. Unset workload.do_sample, top_k, top_p and temperature."
            )
        return task

    def for_timing(
        self, jobs: dict[str, Job], items: int | None, tokens: int | None
    ) -> tuple[dict[str, Job], int]:
        fixed, count = super().for_timing(jobs, items, tokens)
        return jobs if any(job.data.path for job in jobs.values()) else fixed, count

    def _open(self, harness: Harness) -> tuple[list[Record], Transcriber]:
        task, config = self.load_task(harness), harness.config
        if self.input_tokens not in (None, window := config.max_source_positions):
            raise UnsupportedError(f"A window of speech has {window:,} tokens. Unset input_tokens.")
        if self.input_tokens:
            files = itertools.islice(itertools.cycle(synthetic.files("audio")), self.batch_size)
            records = [Record(file.name, file=("audio", str(file))) for file in files]
        else:
            records = list(spool.read(harness.channel.scratch))
            task.check_kind(records[0].kind)
        is_whole = bool(harness.job.data.path)
        room = config.max_target_positions - len(task.start(1, is_long=False))
        if not is_whole and self.measured_tokens > room:
            raise UnsupportedError(f"A window holds {room} new tokens. Lower workload.new_tokens.")
        harness.measurement.observed["whole_transcripts"] = is_whole
        decoding = self.decoding(harness, is_whole)
        harness.measurement.observed["decoding"] = decoding.describe()
        with harness.channel.turn():
            if not harness.resident:
                resident.hold(harness, self.resident)
            harness.load()
        return records, Transcriber(harness, decoding, is_whole)

    def _time_all(self, transcriber: Transcriber, records: list[Record]) -> Measurement:
        harness, groups = (
            transcriber.harness,
            self.groups(transcriber.harness, records, "recordings"),
        )
        loaded: dict[int, list[Recording]] = {}
        texts: dict[int, list[str]] = {}
        spent = {"decode_s": 0.0, "preprocess_s": 0.0}

        def prepare(index: int) -> None:
            if index not in loaded:
                loaded.clear()
                loaded[index] = [transcriber.read(path) for path in _paths(groups[index])]

        def call(index: int) -> list[Transcript]:
            prepare(index)  # has work to do only where a back end primes itself
            return transcriber.transcribe(loaded[index])

        def count(index: int, transcripts: list[Transcript]) -> dict[str, float]:
            if index not in texts:
                texts[index] = _texts(harness, transcripts)
                for name in spent:
                    spent[name] += sum(getattr(recording, name) for recording in loaded[index])
            return {
                "items": len(transcripts),
                "audio_s": sum(recording.seconds for recording in loaded[index]),
                "output_tokens": sum(transcript.steps for transcript in transcripts),
            }

        bench = harness.bench(call, count)
        bench.prepare = prepare
        shapes = {len(group): index for index, group in reversed(list(enumerate(groups)))}
        measurement = harness.measure(bench, range(len(groups)), sorted(shapes.values()))
        measurement.metrics |= spent
        measurement.observed["batch_size"] = len(groups[0])
        pairs = zip(records, itertools.chain(*texts.values()), strict=False)
        measurement.outputs = [_row(record) | {"output": text} for record, text in pairs]
        return measurement

    def _answer(
        self, records: list[Record], transcriber: Transcriber, side: str
    ) -> list[dict[str, Any]]:
        """As `teacher_forcing.answer`. The candidate gets the baseline's windows and language."""
        harness, texts, pairs = transcriber.harness, [], list[dict[str, Any]]()
        own: dict[str, Any] = {"ids": teacher_forcing.vocabulary_id(harness)}
        own["detects"] = transcriber.task.detects_language
        groups = transcriber.batches(_paths(records), self.batch_size, "comparing outputs")
        for number, recordings in enumerate(groups):
            transcripts = transcriber.transcribe(recordings)
            texts += (batch_texts := _texts(harness, transcripts))
            path = harness.channel.scratch / f"transcripts-{number}"
            if side == "baseline":
                windows = [transcript.windows for transcript in transcripts]
                with path.open("wb") as file:
                    notes = own | {"texts": batch_texts, "windows": windows}
                    file.write(json.dumps(notes).encode() + b"\n")
                    for _, table in transcriber.force(recordings, windows, own["detects"]):
                        Sketch.of(table).save(file)
                continue
            with path.open("rb") as file:
                notes = json.loads(file.readline())
                figures: list[dict[str, float]] = [{} for _ in recordings]
                if notes["ids"] == own["ids"]:
                    windows = [[Window(*window) for window in row] for row in notes["windows"]]
                    for index, table in transcriber.force(recordings, windows, notes["detects"]):
                        figures[index] = _added(figures[index], Sketch.load(file).divergence(table))
            for old, new, more in zip(notes["texts"], batch_texts, figures, strict=True):
                pairs.append(_row(records[len(pairs)]) | {"baseline": old, "candidate": new} | more)
        _review(harness, records, texts)
        return pairs


def _paths(records: list[Record]) -> list[Path]:
    return [Path(str(record.input)) for record in records]


def _row(record: Record) -> dict[str, Any]:
    return record.cells() | ({"label": record.label} if record.label else {})


def _texts(harness: Harness, transcripts: list[Transcript]) -> list[str]:
    task: Any = harness.task
    return list(task.detokenize([transcript.tokens for transcript in transcripts]))


def _review(harness: Harness, records: list[Record], texts: list[str]) -> None:
    task: Any = harness.task
    if harness.job.data.path:
        review = task.review([], texts, [record.answers for record in records])
        harness.measurement.include(review)
        harness.warn(*review.warnings)


def _added(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
    """The figures of `Sketch.divergence`, over the steps of both."""
    if not old:
        return new
    sums = {name: old[name] + new[name] for name in ("tokens", "top1_matches", "expected_misses")}
    kl = np.average([old["kl_mean"], new["kl_mean"]], weights=[old["tokens"], new["tokens"]])
    return sums | {"kl_mean": float(kl), "difference": max(old["difference"], new["difference"])}
