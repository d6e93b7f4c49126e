"""Reads a transformers causal model into the parts that a graph is built from."""

from dataclasses import dataclass, field
from typing import Any

import torch

from runner.backends import config_keys, layer_settings, layer_types
from runner.backends.config_keys import ROTARY, WINDOWS, Known
from runner.backends.decoder import check_model_type
from runner.backends.decoder.linear import Linear, stacked, transposed

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
}
_KNOWN = Known(
    keys=(
        *ROTARY,
        *WINDOWS,
        *("attention_bias", "mlp_bias", "no_rope_layers", "no_rope_layer_interval"),
        *("scale_attn_weights", "hidden_activation"),  # Gemma reads hidden_act alone
    ),
    values={"hidden_act": _ACTIVATIONS, "activation_function": _ACTIVATIONS},
    # The frequencies are the model's own. The last two hold only up to a length.
    rope_types=("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope"),
)


@dataclass
class Norm:
    weight: torch.Tensor
    bias: torch.Tensor | None  # a layer norm has one, and an RMS norm none
    epsilon: float


@dataclass
class Layer:
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear  # a gated MLP's gate comes first
    down: Linear
    head_norms: list[Norm] = field(default_factory=list)  # of the queries and the keys
    rotates: bool = False
    window: int | None = None


@dataclass
class Decoder:
    embeddings: torch.Tensor
    layers: list[Layer]
    norm: Norm
    head: Linear
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    activation: str
    embedding_scale: float = 1
    positions: torch.Tensor | None = None  # learned ones
    frequencies: torch.Tensor | None = None  # of rotary ones, which may turn only part of a head
    rotary_scale: float = 1

    def __post_init__(self) -> None:
        for linear, name in zip(self.matrices, layer_types.names(len(self.layers)), strict=True):
            linear.name = name

    @property
    def matrices(self) -> list[Linear]:
        """In the order in which they run."""
        inner = [getattr(layer, part) for layer in self.layers for part in layer_types.PARTS]
        return [*inner, self.head]

    @property
    def is_gated(self) -> bool:
        return len(self.layers[0].up.weight) == 2 * self.layers[0].down.weight.shape[1]


def check(config: Any, backend: str) -> None:
    """Refuses what the config alone rules out."""
    check_model_type({"model_type": config.model_type}, backend)
    config_keys.check(config, _KNOWN, backend)


def read(model: Any) -> Decoder:
    decoder = _read_gpt2(model) if model.config.model_type == "gpt2" else _read_llama(model)
    paths = {module: path for path, module in model.named_modules()}
    for linear in decoder.matrices:
        linear.sources = [paths[module] for module in linear.modules]
    return decoder


def _read_llama(model: Any) -> Decoder:
    config, body = model.config, model.model
    is_gemma = config.model_type == "gemma"

    def norm(module: Any) -> Norm:
        return Norm(module.weight.data + is_gemma, None, config.rms_norm_eps)

    layers = []
    for block, window in zip(body.layers, layer_settings.windows(config), strict=True):
        attention, mlp = block.self_attn, block.mlp
        layers.append(
            Layer(
                norm(block.input_layernorm),
                stacked(*_present(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")),
                stacked(attention.o_proj),
                norm(block.post_attention_layernorm),
                stacked(*_present(mlp, "gate_up_proj", "gate_proj", "up_proj")),
                stacked(mlp.down_proj),
                list(map(norm, _present(attention, "q_norm", "k_norm"))),
                bool(getattr(attention, "use_rope", True)),
                window,
            )
        )
    return Decoder(
        body.embed_tokens.weight.data,
        layers,
        norm(body.norm),
        stacked(model.lm_head),
        config.num_attention_heads,
        config.num_key_value_heads,
        attention.head_dim,
        attention.scaling,
        _ACTIVATIONS[_activation_name(config)],
        embedding_scale=config.hidden_size**0.5 if is_gemma else 1,
        frequencies=body.rotary_emb.inv_freq.clone(),  # a longer input can overwrite them
        rotary_scale=body.rotary_emb.attention_scaling,
    )


def _read_gpt2(model: Any) -> Decoder:
    config, body = model.config, model.transformer

    def norm(module: Any) -> Norm:
        return Norm(module.weight.data, module.bias.data, module.eps)

    layers = [
        Layer(
            *(norm(block.ln_1), transposed(block.attn.c_attn), transposed(block.attn.c_proj)),
            *(norm(block.ln_2), transposed(block.mlp.c_fc), transposed(block.mlp.c_proj)),
        )
        for block in body.h
    ]
    size = config.n_embd // config.n_head
    return Decoder(
        body.wte.weight.data,
        layers,
        norm(body.ln_f),
        stacked(model.lm_head),
        config.n_head,
        config.n_head,
        size,
        size**-0.5 if config.scale_attn_weights else 1.0,
        _ACTIVATIONS[_activation_name(config)],
        positions=body.wpe.weight.data,
    )


def _present(parent: Any, *names: str) -> list[Any]:
    return [getattr(parent, name) for name in names if hasattr(parent, name)]


def _activation_name(config: Any) -> str:
    return str(getattr(config, "hidden_act", None) or config.activation_function)
