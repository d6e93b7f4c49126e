"""A worker's connection to a server: it sends the requests, and reports what they have shown."""

import asyncio
import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

import uvloop

from runner.backends.decoding import Decoding
from runner.backends.served import UNKNOWN, Connection, EndFinder, Prompt, Reply
from runner.backends.server import Server, dialect, gguf_file, identity, llama_probes, stop_strings
from runner.backends.server.client import Client, Request, Response
from runner.backends.server.dialect import Dialect
from runner.backends.server.fields import LLAMA_CPP, VLLM, Engine
from runner.backends.server.quoting import quoted
from runner.backends.server.started import StartedServer
from runner.backends.server.tally import Tally, context_error, count_tokens
from runner.channel import Alone
from runner.errors import JobError, UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.system import machine
from runner.system.redact import redact

T = TypeVar("T")
# A strict server refuses a request that has a field which it does not know.
_REFUSED = (400, 422)
_GREEDY = Decoding(1, True, 1, False, None, None, None)
_TEXT, _CHAT = "/completions", "/chat/completions"
_PROBES: dict[str, Prompt] = {
    _TEXT: "Hello",
    _CHAT: {"messages": [{"role": "user", "content": "Hello"}]},
}


class _RefusedFirstError(Exception):
    """A route has refused a request before it had answered any."""

    def __init__(self, prompt: Prompt, decoding: Decoding) -> None:
        self.prompt, self.decoding = prompt, decoding


class ServerConnection(Connection):
    def __init__(self, backend: Server, job: Job, channel: Alone) -> None:
        gc.collect()  # ends any earlier connection and its server, while no event loop runs
        self._backend, self._job, self._channel = backend, job, channel
        self._key, self._gguf, self._tally = backend.api_key(), gguf_file.of(job), Tally()
        if version := job.model.gguf_version:
            key = "baseline_model_gguf" if channel.name == "baseline" else "model_gguf"
            channel.send(environment={key: version})
        self._tokenizer: Any = None
        self._engine = Engine(None, job.seed, backend.prefix_cache)
        self._dialects: dict[str, Dialect] = {}  # of the routes that have answered
        self._left_out: set[str] = set()  # the wanted fields that a route has refused
        self._server: StartedServer | None = None
        # It takes a fifth less CPU than asyncio's own loop, so the client bears more load.
        self._loop, self._stack = uvloop.new_event_loop(), contextlib.ExitStack()
        self._stack.callback(self._loop.close)
        self.close = weakref.finalize(self, self._stack.close)
        try:
            self._client = self._open(keeps_alive=False)
            self._reach(backend)
            # llama-server drops a connection after a stream, though it has offered to keep it.
            if not self.is_llama_cpp:
                self._client = self._open(keeps_alive=True)
        except BaseException:
            self.close()
            raise

    @property
    def is_llama_cpp(self) -> bool:
        return self._identity.engine == LLAMA_CPP

    @property
    def refuses_greedy(self) -> bool:
        return "temperature" in self._left_out

    def _open(self, keeps_alive: bool) -> Client:
        async def make() -> Client:
            return Client(self._key, self._backend.request_timeout_s, keeps_alive)

        client, loop = self.run(make), self._loop
        self._stack.callback(lambda: loop.run_until_complete(client.close()))
        return client

    def _reach(self, backend: Server) -> None:
        """Starts the server if the job is to, waits until it is ready, and asks what it is."""
        job, client = self._job, self._client
        if backend.url:
            self.url = backend.base_url
            self.run(lambda: identity.await_loading(client, self.url, backend.ready_timeout_s))
        else:
            server = StartedServer(backend, job, self._channel, self._gguf and self._gguf.path)
            self._stack.callback(server.process.stop)
            self._server, self.url = server, server.url
            server.wait_until(lambda: self.run(lambda: identity.is_ready(client, self.url)))
        named, has_key = backend.served_name, bool(self._key)
        self._identity = self.run(
            lambda: identity.ask(client, self.url, has_key, named, job.model.name)
        )
        self._engine.name, self._engine.context = self._identity.engine, self._identity.context
        # llama-server tells the size of the tensors that it has loaded.
        size, gguf = self._identity.facts.get("size"), self._gguf
        if gguf and (size != gguf.weights_bytes if size else not self._server):
            fault = "has loaded other weights than" if size else "does not tell whether it runs"
            raise UnsupportedError(f"The server {fault} {gguf.path.name}. Unset model.file.")

    def use_checkpoint(self, checkpoint: Any) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._engine.end_ids = tuple(checkpoint.special_tokens.end_ids)

    def check_decoding(self, decoding: Decoding) -> None:
        self._engine.check(decoding)
        if decoding.fixed_length or self._tokenizer is None:
            return
        tokenizer, end_ids = self._tokenizer, list(self._engine.end_ids)
        stop_strings.check(decoding.settings.get("stop_strings", []), tokenizer, end_ids)

        async def check_end_tokens() -> None:
            for token in set(end_ids) - {tokenizer.eos_token_id}:
                name = self._identity.name
                await llama_probes.check_end_token(self._client, self.url, name, token)

        if self.is_llama_cpp:
            self.run(check_end_tokens)

    def make_room(self, prompts: Iterable[Prompt], new_tokens: int) -> None:
        if self._backend.sizes_context:
            root = identity.root_of(self.url)
            longest = self.run(lambda: llama_probes.longest_prompt(self._client, root, prompts))
            self.reserve(longest, new_tokens)

    def reserve(self, prompt_tokens: int, new_tokens: int) -> None:
        """Starts the server again with more context, where the job sizes that and it is short."""
        context = self._identity.context
        if not (self._server and self._backend.sizes_context and context):
            return
        needed = prompt_tokens + prompt_tokens // 8 + new_tokens + 1  # counts may differ a little
        needed = min(needed, self._identity.facts.get("n_ctx_train", needed))
        if needed > context:
            self._server.process.stop()
            self._reach(self._backend.with_context(needed))

    def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        try:
            return self._loop.run_until_complete(work())
        except _RefusedFirstError as refused:
            self._cancel()
            self.negotiate([refused.prompt], refused.decoding)
            return self.run(work)
        except JobError:
            self._cancel()
            if self._server:
                self._server.process.check(wait_s=0.5)
            raise

    def _cancel(self) -> None:
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def negotiate(
        self, prompts: Iterable[Prompt] = _PROBES.values(), decoding: Decoding = _GREEDY
    ) -> None:
        """Finds the fields that are refused with the first prompt whose route answers at all."""
        probe = dataclasses.replace(decoding, new_tokens=1, fixed_length=True)
        for prompt in prompts:
            route = _route(prompt)

            def refusal(fields: dict[str, Any], route: str = route) -> str | None:
                request = self._request(_PROBES[route], fields, 1)
                reply = self.run(lambda: self._client.stream(request))
                self._check_access(reply)
                return reply.error if reply.status in (*_REFUSED, 404, 405) else None

            found = dialect.negotiate(refusal, self._engine.fields(probe, _extras(prompt)))
            if isinstance(found, Dialect):
                self._dialects[route] = found
                return
        raise self._unserved(route, str(found))

    def _request(self, prompt: Prompt, fields: dict[str, Any], new_tokens: int) -> Request:
        body = {"messages": prompt["messages"]} if isinstance(prompt, dict) else {"prompt": prompt}
        body |= fields | {"stream": True}
        if self._identity.name:
            body["model"] = self._identity.name
        return Request(self.url + _route(prompt), body, new_tokens)

    async def send(
        self,
        prompt: Prompt,
        decoding: Decoding,
        on_first_token: Callable[[], None] | None = None,
        find_end: EndFinder | None = None,
    ) -> Reply:
        route = _route(prompt)
        spoken = self._dialects.get(route, Dialect())
        fields = self._engine.fields(decoding, _extras(prompt))
        if find_end:
            del fields.needed["stop"]
        self._left_out |= spoken.refused & fields.wanted.keys()
        request = self._request(
            prompt, spoken.body(fields, decoding.new_tokens), decoding.new_tokens
        )
        reply = await self._client.stream(request, on_first_token, find_end)
        reply.error = reply.error or context_error(reply, decoding, self._identity.context)
        if reply.error:
            self._check_failure(reply, prompt, decoding)
            return reply
        self._dialects[route] = spoken
        has_usage = bool(reply.output_tokens)
        count_tokens(reply, self._tokenizer)
        self._tally.add(reply, decoding, has_usage)
        return reply

    def _check_failure(self, reply: Reply, prompt: Prompt, decoding: Decoding) -> None:
        """Raises where this request's failure is that of all."""
        if self._server:
            self._server.process.check()
        if (route := _route(prompt)) in self._dialects:
            return
        if reply.status in _REFUSED:
            raise _RefusedFirstError(prompt, decoding)
        self._check_access(reply)
        if reply.status in (404, 405):
            raise self._unserved(route, reply.error or "")

    def _check_access(self, reply: Reply) -> None:
        if error := identity.refusal(reply.status, reply.error or "", self.url, bool(self._key)):
            raise error

    def _unserved(self, route: str, reason: str) -> JobError:
        for_chat = ", and for a chat server set task.chat=true" if route == _TEXT else ""
        return JobError(
            f"{self.url}{route} does not serve '{quoted(self._identity.name)}' ({reason}). Check "
            f"optimization.url and optimization.served_name{for_chat}."
        )

    async def complete(self, body: dict[str, Any]) -> Response:
        """An untimed request to the completions route, with no streaming."""
        named = {"model": self._identity.name} if self._identity.name else {}
        return await self._client.fetch(self.url + _TEXT, named | body)

    def begin_timing(self) -> None:
        self._tally = Tally()

    def report(self, has_new_prompts: bool = False) -> Measurement:
        engine, allows_cache = self._identity.engine, self._backend.prefix_cache
        is_defeated = engine in (LLAMA_CPP, VLLM) and not allows_cache and not self._left_out
        report = self._tally.report(allows_cache, not (is_defeated or has_new_prompts))
        observed: dict[str, Any] = {"engine": engine or "server"}
        observed["served_model"] = quoted(self._identity.name or UNKNOWN)
        observed |= dict.fromkeys(("device", "dtype", "quantization", "threads"), UNKNOWN)
        parts = [self._gguf.measurement()] if self._gguf else []
        parts += [self._server.report()] if self._server else []
        for part in parts:
            observed |= part.observed
            report.metrics |= part.metrics
            report.warn(*part.warnings)
        client = report.metrics["client_peak_rss_bytes"] = machine.peak_rss_bytes() or 0
        if server := report.metrics.get("server_peak_rss_bytes"):
            report.metrics["peak_rss_bytes"] = client + server
        observed |= report.observed | {"server": self._identity.facts}
        if self._left_out:
            observed["refused_fields"] = ", ".join(sorted(self._left_out))
        if self.refuses_greedy:
            report.warn("The server refuses temperature=0, so these are times of sampled texts.")
        report.observed = redact(observed)
        self._check_hardware(report)
        return report

    def _check_hardware(self, report: Measurement) -> None:
        hardware, device = self._job.hardware, report.facts.device
        if hardware.device == "cuda" and device == "cpu":
            raise UnsupportedError("This server runs on the CPU. Use a GPU build, or hardware=cpu.")
        if hardware.device == "cuda" and device == UNKNOWN:
            report.warn("It is not known whether the server runs on a GPU.")
        if hardware.threads and not self._server:
            report.warn("hardware.threads does not reach a server that runs already.")


def _extras(prompt: Prompt) -> dict[str, Any]:
    """A chat's tools and template variables."""
    if not isinstance(prompt, dict):
        return {}
    return {key: value for key, value in prompt.items() if key != "messages"}


def _route(prompt: Prompt) -> str:
    return _CHAT if isinstance(prompt, dict) else _TEXT
