"""Greedy search and sampling around a compiled step, with little else in the loop."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from runner.backends.compiled import aot
from runner.backends.compiled.step import State, Step
from runner.backends.pytorch import attention, linear
from runner.backends.transformers_model import cache_argument

_ARGUMENTS = {
    *("inputs", "input_ids", "attention_mask"),
    *("generation_config", "logits_processor", "stopping_criteria"),
}
# Only transformers' own loops implement these.
_UNSUPPORTED_SETTINGS = (
    *("return_dict_in_generate", "penalty_alpha", "dola_layers", "prompt_lookup_num_tokens"),
    *("assistant_early_exit", "guidance_scale", "cache_implementation", "prefill_chunk_size"),
    "stop_strings",
)
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def takes_static_cache(model: Any) -> bool:
    """Others read the cache's length as the text's, as GPT-Neo's window does, or outgrow it."""
    return bool(model._can_compile_fullgraph) and model.config.model_type != "dory"


def cpu_step(model: Any, state: State) -> Step:
    linear.replace(model, linear.Streamed)
    return Step(model, len(state.kv) // 2)


def _is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"


def _read_later(flag: torch.Tensor) -> Callable[[], bool]:
    """Returns a function that reads `flag` without waiting for the work that is queued after it."""
    on_host = flag.to("cpu", non_blocking=True)  # into pinned memory
    copied = torch.cuda.current_stream(flag.device).record_event()

    def read() -> bool:
        copied.synchronize()
        return bool(on_host)

    return read


class Decoder:
    def __init__(
        self, model: Any, options: dict[str, Any], origin: aot.Origin | None = None
    ) -> None:
        self.model, self._options, self._origin = model, options, origin or aot.Origin()
        self.libraries: dict[bool, aot.Library] = {}
        self._graphed: Any = None
        self._states: dict[Any, State] = {}
        config = model.config.get_text_config(decoder=True)
        # Dynamic RoPE and LongRoPE branch on the length, which a trace cannot capture.
        rope = str(getattr(config, "rope_parameters", ""))
        self.kernels: set[str] = set()  # the attention kernels in the step
        self.supports_model = (
            not ("dynamic" in rope or "longrope" in rope)
            and hasattr(transformers.Cache, "get_query_offset")  # before that, models needed more
            and takes_static_cache(model)
            and set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS
            and len({weight.device for weight in model.parameters()}) == 1
        )

    def supports(self, arguments: dict[str, Any]) -> bool:
        """Whether `generate(**arguments)` can run in this loop."""
        configs = (self.model.generation_config, arguments.get("generation_config"))
        settings = {k: v for c in configs if c for k, v in vars(c).items() if v is not None}
        settings |= arguments
        return (
            self.supports_model
            and not torch.is_autocast_enabled(self.model.device.type)
            and arguments.keys() <= _ARGUMENTS | vars(self.model.generation_config).keys()
            and (settings.get("num_beams") or 1) == 1
            and not any(map(settings.get, _UNSUPPORTED_SETTINGS))
        )

    def loop(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """`generate` calls this, once it has prepared the inputs and run any encoder.

        A GPU is given its next step before the loop asks whether the text has ended, so it never
        waits for Python. No rule, sampler or hook sees the logits of a step that was one too many.
        """
        ids, state, step = input_ids, None, None
        logits, cache = self._prefill(ids, kwargs)
        is_built = self._graphed is not None if ids.is_cuda else (len(ids) == 1) in self.libraries
        if not is_built and generation_config.max_length > ids.shape[1] + 1:
            # Compile before choosing a token, so that an untraceable model can still fall back.
            self.step_for(self.state_after(cache, kwargs, generation_config.max_length))
        pad = generation_config._pad_token_tensor
        pads = len(ids) > 1 and any(hasattr(rule, "eos_token_id") for rule in stopping_criteria)
        done = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        runs_ahead = _is_asynchronous(ids.device)
        while True:
            scores = logits_processor(ids, logits)
            if generation_config.do_sample:
                tokens = torch.multinomial(scores.softmax(-1), 1)
            else:
                tokens = scores.argmax(-1, keepdim=True)
            if pads:
                tokens = torch.where(done[:, None], pad.to(ids.device), tokens)
            ids = torch.cat([ids, tokens], 1)
            done |= stopping_criteria(ids, None)
            has_ended = _read_later(done.all()) if runs_ahead else None
            if ids.shape[1] >= generation_config.max_length or (not runs_ahead and done.all()):
                return ids
            if state is None or step is None:
                state, cache = self.state_after(cache, kwargs, generation_config.max_length), None
                step = self.step_for(state)
            state.token.copy_(tokens)
            state.slot.fill_(ids.shape[1] - 1)
            logits = step(*state.tensors())
            if has_ended and has_ended():
                return ids

    def _prefill(self, ids: torch.Tensor, kwargs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """Runs eagerly, since prompt lengths vary and large matmuls gain little from compiling."""
        names = ("attention_mask", "position_ids", "encoder_outputs", "logits_to_keep")
        inputs = {name: kwargs[name] for name in names if kwargs.get(name) is not None}
        cache = transformers.DynamicCache()
        if self.model.config.is_encoder_decoder:
            cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
        inputs["decoder_input_ids" if "encoder_outputs" in inputs else "input_ids"] = ids
        output = self.model(**inputs, **{cache_argument(self.model): cache}, use_cache=True)
        return output[0][:, -1].to(torch.float32, copy=True), cache

    def state_after(self, cache: Any, kwargs: dict[str, Any], length: int) -> State:
        state = State.after_prefill(
            cache, kwargs.get("attention_mask"), kwargs.get("encoder_outputs"), length
        )
        if not state.token.is_cuda:
            return state
        # A CUDA graph replays its kernels on the addresses that it was recorded with.
        shapes = tuple(tensor.shape for tensor in state.tensors())
        static = self._states.setdefault(shapes, state)
        for old, new in zip(static.tensors(), state.tensors(), strict=True):
            torch._dynamo.mark_static_address(old.copy_(new))
        return static

    def step_for(self, state: State) -> Callable[..., torch.Tensor]:
        if state.token.is_cuda:
            return self._graph(state)
        is_single = len(state.token) == 1
        if is_single not in self.libraries:
            step = cpu_step(self.model, state)
            self.libraries[is_single] = aot.Library(step, state, self._options, self._origin)
        return self.libraries[is_single]

    def _graph(self, state: State) -> Callable[..., torch.Tensor]:
        if self._graphed is None:
            self._graphed = self._compile_whole(state)

        def replay(*tensors: torch.Tensor) -> torch.Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            return self._graphed(*tensors).clone()  # the next replay overwrites its output

        return replay

    def _compile_whole(self, state: State) -> Callable[..., torch.Tensor]:
        """Makes the first call too, since only that traces the step."""
        # Inductor's products of one row reach the memory's bandwidth only with this tuning.
        options = self._options | {"triton.cudagraphs": True, "coordinate_descent_tuning": True}
        step = Step(self.model, len(state.kv) // 2)
        graphed = torch.compile(step, fullgraph=True, dynamic=False, options=options)
        try:
            with attention.watch(self.kernels):  # a replay shows no operator
                step(*state.tensors())
            torch.compiler.cudagraph_mark_step_begin()
            graphed(*state.tensors())
        except (torch.OutOfMemoryError, torch._dynamo.exc.ShortenTraceback):
            raise  # a fault of the memory or of the compiler, and not of the model
        except Exception as error:
            self._states.clear()
            raise aot.UntraceableError from error
        return graphed
