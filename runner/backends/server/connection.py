"""A worker's connection to a server: what each request says, and what is known of the server."""

import asyncio
import contextlib
import gc
import secrets
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from runner.backends.interface import Decoding
from runner.backends.served import UNKNOWN, Connection, Prompt, Reply
from runner.backends.server import HOST, Server, gguf_file, identity
from runner.backends.server.client import Client, NoServerError, Response
from runner.backends.server.identity import LLAMA_CPP, VLLM
from runner.backends.server.process import ServerProcess, free_port
from runner.backends.server.tally import Tally
from runner.channel import Alone
from runner.errors import JobError, UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.system import gpus, machine
from runner.system.redact import redact

T = TypeVar("T")
# A strict server refuses a request that has a field which it does not know.
_REFUSED = (400, 422)
_PROBE = Decoding(1, True, 1, False, None, None, None)


class _RefusedFirstError(Exception):
    """The server refused a request before it had answered any."""


class ServerConnection(Connection):
    def __init__(self, backend: Server, job: Job, channel: Alone) -> None:
        gc.collect()  # ends any earlier connection and its server, while no event loop runs
        self._backend, self._job, self._key = backend, job, backend.api_key()
        self._gguf, self._tally = gguf_file.of(job), Tally()
        self._facts = self._gguf.measurement() if self._gguf else Measurement()
        if version := job.model.gguf_version:
            channel.send(
                environment={"baseline_" * (channel.name == "baseline") + "model_gguf": version}
            )
        self._left_out: set[str] = set()  # the extensions that this server refuses
        self._has_answered = False
        self._process: ServerProcess | None = None
        # It takes a fifth less CPU than asyncio's own loop, so the client bears more load.
        self._loop, stack = uvloop.new_event_loop(), contextlib.ExitStack()
        stack.callback(self._loop.close)
        self.close = weakref.finalize(self, stack.close)
        try:
            self._client = self._open(stack, keeps_alive=False)
            self.url = backend.base_url if backend.url else self._start(stack, channel)
            named, has_key = backend.served_name, bool(self._key)
            self._identity = self.run(
                lambda: identity.ask(self._client, self.url, has_key, named, job.model.name)
            )
            self._check_file()
            # llama-server drops a connection after a stream, though it has offered to keep it.
            if not self.is_llama_cpp:
                self._client = self._open(stack, keeps_alive=True)
        except BaseException:
            self.close()
            raise

    @property
    def is_llama_cpp(self) -> bool:
        return self._identity.engine == LLAMA_CPP

    def _open(self, stack: contextlib.ExitStack, keeps_alive: bool) -> Client:
        async def make() -> Client:
            return Client(self._key, self._backend.request_timeout_s, keeps_alive)

        client, loop = self.run(make), self._loop
        stack.callback(lambda: loop.run_until_complete(client.close()))
        return client

    def _start(self, stack: contextlib.ExitStack, channel: Alone) -> str:
        backend, job, port = self._backend, self._job, free_port()
        line = backend.command_line(job, port, self._gguf and self._gguf.path)
        usual = {"": "", "candidate": "", "baseline": "baseline-"}
        side = usual.get(channel.name, f"side{channel.side}-")
        log = channel.folder / f"{side}server.log"
        channel.stage("starting the server")
        process = ServerProcess(line, backend.variables(job), log)
        stack.callback(process.stop)
        channel.at_exit(process.stop)
        url = f"http://{HOST}:{port}/v1"

        def is_ready() -> bool:
            with contextlib.suppress(NoServerError):
                return self.run(lambda: self._client.fetch(f"{url}/models")).status < 500
            return False

        process.wait_until(is_ready, backend.ready_timeout_s, channel.progress)
        self._facts.metrics["load_s"] = time.perf_counter() - process.started_at
        self._process = process
        self._facts.observed |= backend.observe(job, process.log_start())
        self._facts.warn(*backend.doubts(self._facts.observed))
        if process.is_public(port):
            self._facts.warn("The server listens on every interface. Add --host 127.0.0.1.")
        return url

    def _check_file(self) -> None:
        """llama-server tells the size of the tensors that it has loaded."""
        size, gguf = self._identity.facts.get("size"), self._gguf
        if gguf and (size != gguf.weights_bytes if size else not self._process):
            doubt = "has loaded other weights than" if size else "does not tell whether it runs"
            raise UnsupportedError(f"The server {doubt} {gguf.path.name}. Unset model.file.")

    def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        try:
            return self._loop.run_until_complete(work())
        except _RefusedFirstError:
            self._cancel()
            self.negotiate()
            return self.run(work)
        except JobError:
            self._cancel()
            if self._process:
                self._process.check(wait_s=0.5)
            raise

    def _cancel(self) -> None:
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def negotiate(self) -> None:
        """Finds the extensions that the server refuses, with requests for one token."""

        def refusal(prompt: Prompt, left_out: set[str]) -> str | None:
            self._left_out = left_out
            reply = self.run(lambda: self._client.stream(*self._request(prompt, _PROBE), None))
            self._check_access(reply.status, reply.error or "")
            return reply.error if reply.status in (*_REFUSED, 404, 405) else None

        names = set(self._extensions(_PROBE))
        for prompt in ("Hello", [{"role": "user", "content": "Hello"}]):
            if not (error := refusal(prompt, names)):
                break
        else:
            raise JobError(
                f"{self.url} refuses a plain request for '{self._identity.name}' ({error}). "
                "Check optimization.url and optimization.served_name."
            )
        refuses_any = refusal(prompt, set())
        self._left_out = {n for n in names if refuses_any and refusal(prompt, names - {n})}
        self._has_answered = True

    def _extensions(self, decoding: Decoding) -> dict[str, Any]:
        """The fields beyond OpenAI's oldest. Each server ignores or refuses the others' own."""
        fields: dict[str, Any] = {"stream_options": {"include_usage": True}}
        if decoding.fixed_length:
            fields |= {"ignore_eos": True, "min_tokens": decoding.new_tokens}
        if not self._backend.prefix_cache:
            fields |= {"cache_prompt": False, "cache_salt": secrets.token_hex(16)}
        # These two apply what a checkpoint has saved, unless told otherwise.
        if self.is_llama_cpp:
            fields |= {"repeat_penalty": 1, "min_p": 0, "top_k": 0, "reasoning_format": "none"}
        elif self._identity.engine == VLLM:
            fields |= {"repetition_penalty": 1, "min_p": 0, "top_k": -1}
        return fields

    def _request(self, prompt: Prompt, decoding: Decoding) -> tuple[str, dict[str, Any]]:
        is_chat = not isinstance(prompt, str) and isinstance(prompt[0], dict)
        body = {k: v for k, v in self._extensions(decoding).items() if k not in self._left_out}
        body |= {"messages" if is_chat else "prompt": prompt, "stream": True}
        body |= {"max_tokens": decoding.new_tokens, "temperature": 0}
        if self._identity.name:
            body["model"] = self._identity.name
        if decoding.do_sample:
            body |= {"temperature": decoding.temperature or 1, "top_p": decoding.top_p or 1}
            body |= {"seed": self._job.seed} | ({"top_k": decoding.top_k} if decoding.top_k else {})
        return f"{self.url}{'/chat' * is_chat}/completions", body

    async def send(
        self, prompt: Prompt, decoding: Decoding, on_first_token: Callable[[], None] | None = None
    ) -> Reply:
        url, body = self._request(prompt, decoding)
        reply = await self._client.stream(url, body, on_first_token)
        if reply.error:
            self._check_failure(reply, url)
            return reply
        self._has_answered = True
        if not (has_usage := bool(reply.output_tokens)):
            if self.tokenizer is None:
                raise UnsupportedError(
                    "The server does not count its tokens. Name its tokenizer with model.name."
                )
            reply.output_tokens = len(self.tokenizer.encode(reply.text, add_special_tokens=False))
        self._tally.add(reply, decoding, has_usage)
        return reply

    def _check_failure(self, reply: Reply, url: str) -> None:
        """Raises where this request's failure is that of all."""
        if self._process:
            self._process.check()
        if not self._has_answered and reply.status in _REFUSED:
            raise _RefusedFirstError
        if not self._tally.replies:
            self._check_access(reply.status, reply.error or "")
            if reply.status in (404, 405):
                route = "" if "/chat/" in url else ", and for a chat server set task.chat=true"
                raise JobError(
                    f"{url} does not serve '{self._identity.name}' ({reply.error}). Check "
                    f"optimization.url and optimization.served_name{route}."
                )

    def _check_access(self, status: int | None, detail: str) -> None:
        if error := identity.refusal(status, detail, self.url, bool(self._key)):
            raise error

    async def complete(self, body: dict[str, Any]) -> Response:
        """An untimed request to the completions route, with no streaming."""
        named = {"model": self._identity.name} if self._identity.name else {}
        return await self._client.fetch(f"{self.url}/completions", named | body)

    def begin_timing(self) -> None:
        self._tally = Tally()

    def report(self, has_new_prompts: bool = False) -> Measurement:
        engine, allows_cache = self._identity.engine, self._backend.prefix_cache
        is_defeated = engine in (LLAMA_CPP, VLLM) and not allows_cache and not self._left_out
        report = self._tally.report(allows_cache, not (is_defeated or has_new_prompts))
        observed: dict[str, Any] = {"engine": engine or "server"}
        observed["served_model"] = self._identity.name or UNKNOWN
        observed |= dict.fromkeys(("device", "dtype", "quantization", "threads"), UNKNOWN)
        observed |= self._facts.observed | report.observed | {"server": self._identity.facts}
        if self._left_out:
            observed["refused_fields"] = ", ".join(sorted(self._left_out))
        report.observed = redact(observed)
        report.metrics |= self._facts.metrics | self._peaks()
        report.warn(*self._facts.warnings)
        if report.metrics.get("server_gpu_bytes"):
            report.observed["device"] = "cuda"
        self._check_hardware(report)
        return report

    def _peaks(self) -> dict[str, float]:
        """Of a server that runs already, the memory is not known, and so there is no total."""
        client = machine.peak_rss_bytes() or 0
        peaks: dict[str, float] = {"client_peak_rss_bytes": client}
        if self._process:
            self._process.check()
            server = self._process.peak_rss_bytes()
            peaks |= {"server_peak_rss_bytes": server, "peak_rss_bytes": client + server}
            if on_gpu := gpus.bytes_used_by(self._process.pids()):
                peaks["server_gpu_bytes"] = on_gpu
        return peaks

    def _check_hardware(self, report: Measurement) -> None:
        hardware, device = self._job.hardware, report.observed["device"]
        if hardware.device == "cuda" and device == "cpu":
            raise UnsupportedError("This server runs on the CPU. Use a GPU build, or hardware=cpu.")
        if hardware.device == "cuda" and device == UNKNOWN:
            report.warn("It is not known whether the server runs on a GPU.")
        if hardware.threads and not self._process:
            report.warn("hardware.threads does not reach a server that runs already.")
