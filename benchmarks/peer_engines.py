"""Generation engines, each called directly, as its own converter sets it up.

peers.py starts one in the environment of `make engines`. It imports nothing of runner's.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np

THREADS = len(os.sched_getaffinity(0))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def convert(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def gguf(source, folder, kind):
    path = folder / "model.gguf"
    converter = os.environ["LLAMA_CPP_CONVERTER"]
    convert(sys.executable, converter, source, "--outtype", kind, "--outfile", path)
    return path


class Stock:
    def __init__(self, source, folder, precision):
        import torch
        import transformers

        self.torch = torch
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def generate(self, rows, count):
        ids = self.torch.tensor(rows)
        sizes = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        found = self.model.generate(ids, attention_mask=self.torch.ones_like(ids), **sizes)
        return found[:, ids.shape[1] :].tolist()

    def answer(self, row, count):
        found = self.model.generate(self.torch.tensor([row]), max_new_tokens=count, do_sample=False)
        return found[0, len(row) :].tolist()

    def force(self, row, target):
        with self.torch.no_grad():
            logits = self.model(self.torch.tensor([row + target[:-1]])).logits
        return logits[0, len(row) - 1 :].argmax(-1).tolist()


class OnnxGenAi:
    def __init__(self, source, folder, precision):
        import onnxruntime_genai as genai

        builder = (sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu")
        convert(*builder, "-i", source, "-o", folder, "-p", precision, "-c", folder / "cache")
        config = genai.Config(str(folder))
        threads = {"session_options": {"intra_op_num_threads": THREADS}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        self.genai, self.model = genai, genai.Model(config)

    def start(self, rows, count):
        settings, length = self.genai.GeneratorParams(self.model), len(rows[0]) + count
        sizes = {"min_length": length, "max_length": length, "batch_size": len(rows)}
        settings.set_search_options(do_sample=False, **sizes)
        generator = self.genai.Generator(self.model, settings)
        generator.append_tokens(np.array(rows, np.int32))
        return generator

    def generate(self, rows, count):
        generator = self.start(rows, count)
        while not generator.is_done():
            generator.generate_next_token()
        return [generator.get_sequence(i)[len(row) :].tolist() for i, row in enumerate(rows)]

    def force(self, row, target):
        generator, chosen = self.start([row], len(target) + 1), []
        for token in target:
            chosen.append(int(generator.get_output("logits")[0, -1].argmax()))
            generator.append_tokens(np.array([[token]], np.int32))
        return chosen


class CTranslate2:
    def __init__(self, source, folder, precision):
        import ctranslate2

        ctranslate2.converters.TransformersConverter(source).convert(str(folder), force=True)
        self.words = json.loads((folder / "vocabulary.json").read_bytes())
        self.engine = ctranslate2.Generator(
            str(folder), compute_type=precision, intra_threads=THREADS
        )

    def generate(self, rows, count):
        prompts = [[self.words[token] for token in row] for row in rows]
        sizes = {"min_length": count, "max_length": count}
        found = self.engine.generate_batch(prompts, include_prompt_in_result=False, **sizes)
        return [one.sequences_ids[0] for one in found]

    def force(self, row, target):
        logits = np.array(self.engine.forward_batch([row + target[:-1]]))
        return logits[0, len(row) - 1 :].argmax(-1).tolist()


class OpenVinoGenAi:
    """Its other converter is optimum-intel, which needs an older transformers."""

    def __init__(self, source, folder, precision):
        import openvino
        import openvino_genai

        self.ov, self.genai = openvino, openvino_genai
        path = str(gguf(source, folder, precision))
        # Its paged attention would reuse the cache of a prompt that it has seen.
        self.pipeline = openvino_genai.LLMPipeline(
            path, "CPU", INFERENCE_NUM_THREADS=THREADS, ATTENTION_BACKEND="SDPA"
        )

    def generate(self, rows, count):
        settings = self.genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        ids = np.array(rows, np.int64)
        inputs = self.genai.TokenizedInputs(*map(self.ov.Tensor, (ids, np.ones_like(ids))))
        return self.pipeline.generate(inputs, settings).tokens

    def force(self, row, target):
        """It gives no logits, so it generates, and starts again after each token that differs."""
        chosen = []
        while (done := len(chosen)) < len(target):
            (free,) = self.generate([row + target[:done]], len(target) - done)
            for token, wanted in zip(free, target[done:], strict=True):
                chosen.append(token)
                if token != wanted:
                    break
        return chosen


class LlamaCpp:
    def __init__(self, source, folder, precision):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        settings = f"--port {port} -t {THREADS} --parallel 8 -c 8192 --cache-ram 0 -fa on".split()
        command = ["llama-server", "-m", gguf(source, folder, precision), *settings]
        self.server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        while self.server.poll() is None:
            try:
                return self.complete([0], 1) and None
            except urllib.error.URLError:
                time.sleep(0.2)
        raise RuntimeError("llama-server has ended.")

    def complete(self, prompt, count, **more):
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True}
        body |= {"samplers": ["top_k"], "top_k": 1} | more
        with urllib.request.urlopen(f"{self.url}/completion", json.dumps(body).encode()) as answer:
            return json.load(answer)

    def generate(self, rows, count):
        found = self.complete(rows, count, ignore_eos=True, cache_prompt=False)
        return [one["tokens"] for one in (found if len(rows) > 1 else [found])]

    def force(self, row, target):
        steps = (self.complete(row + target[:n], 1, id_slot=0) for n in range(len(target)))
        return [step["tokens"][0] for step in steps]

    def close(self):
        self.server.terminate()


def serve(make):
    """Answers each line of JSON, [method, arguments...], with [its result, its milliseconds]."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a library prints is no answer
    engine = make()
    try:
        for method, *arguments in map(json.loads, sys.stdin):
            start = time.perf_counter()
            result = getattr(engine, method)(*arguments)
            print(json.dumps([result, (time.perf_counter() - start) * 1000]), file=answers)
    finally:
        getattr(engine, "close", list)()


ENGINES = {
    "stock": Stock,
    "onnxruntime-genai": OnnxGenAi,
    "CTranslate2": CTranslate2,
    "openvino-genai": OpenVinoGenAi,
    "llama.cpp": LlamaCpp,
}

if __name__ == "__main__":
    source, folder, name, precision = sys.argv[1:]
    serve(lambda: ENGINES[name](source, Path(folder), precision))
