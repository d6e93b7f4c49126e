"""What a quantization scheme is: its keys, its packages, its conversions and its candidates.

`precision.recipe=<name>` picks the class that conf/scheme/<name>.yaml names. A scheme extends the
subclass for each kind of model that it converts. The parent imports its module, so it imports
torch and the like inside functions.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from runner.backends import layer_types
from runner.backends.candidates import Setting, Target
from runner.schema import Text, build, hints
from runner.system import machine

if TYPE_CHECKING:
    from runner.backends.decoder.linear import Linear
    from runner.backends.decoder.original import Original
    from runner.backends.decoder.parts import Decoder
    from runner.backends.harness import Harness

# The engines, which are the parts of back ends that run a scheme's weights, as messages name them.
EAGER, COMPILE = "optimization=eager", "optimization=compile"
ONNX_ENCODER = "a forward pass with optimization=onnx"
ONNX_DECODER = "generation with optimization=onnx"
OPENVINO_ENCODER = "a forward pass with optimization=openvino"
OPENVINO_DECODER = "generation with optimization=openvino"
NATIVE_DECODER = "generation with optimization=native"
DECODERS = (NATIVE_DECODER, ONNX_DECODER, OPENVINO_DECODER)

Formats = dict[str, tuple[str, ...]]  # the engines that a scheme serves, and what it makes for each
INT8, INT8_OR_INT4 = ("int8",), ("int8", "int4")


@dataclass(frozen=True)
class Scheme:
    """A subclass's fields are the keys of its YAML file, which users set as `precision.<key>`."""

    _target_: str
    name: str
    # Where this instance runs, and what it makes there. Both are set when it is chosen.
    engine: str = ""
    format: str = ""

    formats: ClassVar[Formats] = {}
    packages: ClassVar[tuple[str, ...]] = ()  # that an export needs besides the back end's
    calibrates: ClassVar[bool] = False  # whether its conversion needs sample inputs
    runs_on_cuda: ClassVar[bool] = True

    @property
    def all_keys(self) -> list[str]:
        return [key for key in hints(type(self)) if key not in hints(Scheme)]

    @property
    def keys(self) -> list[str]:
        """Those of its keys that apply to this engine and format."""
        return self.all_keys

    def cannot_convert(self, harness: Harness) -> str | None:
        """Returns why it does not suit this model, with the fix, or None if it does."""
        return None

    def saved_format(self, saved: dict[str, Any]) -> str | None:
        """The format of a checkpoint with this `quantization_config`, if the scheme loads it."""
        return None

    def candidates(self, target: Target) -> list[Setting]:
        """What a tune should try with this engine."""
        return [self.setting(name) for name in self.formats[self.engine]]

    def setting(
        self, precision: str, priority: float = 0, skip_reason: str | None = None, **keys: Any
    ) -> Setting:
        return Setting(precision, self.name, skip_reason, priority, keys)

    @property
    def bytes_per_weight(self) -> float:
        """With its share of the scales. Memory estimates use it."""
        return bytes_of_format(self.format)

    @property
    def disk_copies(self) -> int:
        """How many copies of the weights its conversion holds on the disk at once."""
        return 1

    @property
    def may_overflow(self) -> bool:
        """Whether its products of int8 by int8 can overflow on x86 without VNNI."""
        return False

    @property
    def reduce_range(self) -> bool:
        """Whether weights that are made on this CPU must keep to 7 bits."""
        return self.may_overflow and machine.int8_overflows()

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides what it makes, as JSON for a cache's key. `restored` reads it."""
        classes = [cls for cls in type(self).__mro__ if issubclass(cls, Scheme)]
        source = b"".join(Path(inspect.getfile(cls)).read_bytes() for cls in classes)
        code = hashlib.sha256(source).hexdigest()
        return {"values": dataclasses.asdict(self), "code": code, "7 bits": self.reduce_range}


def restored(identity: dict[str, Any] | None) -> Any:
    """The scheme again, in the process that converts a model. None stands for floats."""
    return build(Scheme, identity["values"]) if identity else None


def bytes_of_format(name: str) -> float:
    """Where no scheme tells, 4 bits are taken to have an FP32 scale for each 32 weights."""
    return {"int4": 0.625, "int10": 1.25}.get(name, 1.0)


def _bits(name: str) -> int:
    return int(name.removeprefix("int"))


@dataclass(frozen=True)
class TorchScheme(Scheme, ABC):
    """Replaces the layers of a PyTorch model, for the engines EAGER and COMPILE."""

    takes_device_map: ClassVar[bool] = False  # whether it converts a model on several devices

    def import_libraries(self) -> None:
        """Runs before the clock of `load_s` starts."""

    def load_options(self, harness: Harness, dtype: Any) -> dict[str, Any]:
        """More arguments for `from_pretrained`, such as a `quantization_config`."""
        return {}

    @abstractmethod
    def convert(self, model: Any, harness: Harness) -> None:
        """Changes the loaded model in place, so that its layers hold narrow weights."""

    def quantized_layers(self, model: Any) -> list[Any]:
        """The converted modules: by default, those with a parameter of one byte a value."""
        return [
            module
            for module in model.modules()
            if any(weight.element_size() == 1 for weight in module.parameters(recurse=False))
        ]

    def scales(self, model: Any) -> list[Any]:
        """The tensors that the converted layers read besides their parameters."""
        return [buffer for layer in self.quantized_layers(model) for buffer in layer.buffers()]

    def observe(self, model: Any) -> dict[str, Any]:
        """Reads back what the model holds."""
        return {"quantized_layers": len(self.quantized_layers(model)), "quantization": self.format}

    def warnings(self, model: Any) -> list[str]:
        """What the user should know of how the model ran."""
        return []


@dataclass(frozen=True)
class OnnxScheme(Scheme, ABC):
    """Rewrites a traced graph, for the engine ONNX_ENCODER."""

    converts_convolutions: ClassVar[bool] = False

    @abstractmethod
    def convert_onnx(self, path: Path, samples: list[dict[str, Any]]) -> Any:
        """Returns the `onnx.ModelProto` that it makes of the FP32 graph at `path`."""


@dataclass(frozen=True)
class OpenVinoScheme(Scheme, ABC):
    """Rewrites a traced graph, for the engine OPENVINO_ENCODER."""

    @abstractmethod
    def convert_openvino(self, graph: Any, samples: list[dict[str, Any]], is_cnn: bool) -> Any:
        """Returns the `openvino.Model` that it makes of the FP32 one."""


@dataclass(frozen=True)
class DecoderScheme(Scheme):
    """Rounds a causal model's matrices, from which the DECODERS build their graphs."""

    block_size: Literal[32, 64, 128, 256] | None = None
    float_head: bool | None = None
    rounding: Literal["gptq", "nearest"] = "nearest"  # a scheme's YAML may choose GPTQ
    calibration: Text | None = None
    layers: dict[Any, Any] | None = None

    int8_activations: ClassVar[bool] = False  # or else the arithmetic is in floats

    @property
    def keys(self) -> list[str]:
        if self.engine in DECODERS:
            return [key for key in self.all_keys if key != "calibration" or self.needs_calibration]
        return [key for key in self.all_keys if key not in hints(DecoderScheme)]

    @property
    def needs_calibration(self) -> bool:
        return self.calibrates or self.rounding == "gptq"

    @property
    def disk_copies(self) -> int:
        """GPTQ's results wait on the disk until the engine's file is whole."""
        return 2 if self.engine in DECODERS and self.rounding == "gptq" else 1

    @property
    def identity(self) -> dict[str, Any]:
        """A conversion gets the calibration's tokens, wherever they come from."""
        identity = super().identity
        identity["values"]["calibration"] = None
        return identity

    def cannot_convert(self, harness: Harness) -> str | None:
        if not (self.layers and self.engine in DECODERS):
            return None
        count = harness.config.get_text_config().num_hidden_layers
        wider = [f"int{bits}" for bits in self.widths if bits > _bits(self.format)]
        return layer_types.fault(self.layers, count, self.format, [*wider, layer_types.FLOAT])

    @property
    def widths(self) -> list[int]:
        """The bits that a matrix's integers can have in this engine."""
        return [4, 8, 10] if "int10" in self.formats[self.engine] else [4, 8]

    @property
    def weights_per_block(self) -> int:
        return self.block_size or 32

    def prepare(self, decoder: Decoder, original: Original, calibration: list[list[int]]) -> None:
        """Changes the float weights, but not the logits, nor the cached keys and values.

        A matrix is changed by its `divide_inputs` and `divide_outputs`, which hold no copy of it.
        """

    def round(self, linear: Linear, bits: int) -> Any:
        """Returns one matrix as integers: by default `Blocks`, as `rounding` says."""
        return linear.to_blocks(bits, self.weights_per_block)

    def bits_of(self, name: str) -> int | None:
        """Of the matrix with this name. None stands for floats."""
        wider = layer_types.type_of(name, self.layers or {})
        if wider == layer_types.FLOAT or (name == layer_types.HEAD and self.float_head):
            return None
        bits = _bits(wider or self.format)
        if name == layer_types.HEAD:  # whose errors reach the logits whole
            return max(bits, 8)
        return bits

    def observe_decoder(self, config: Any) -> dict[str, Any]:
        widths = map(self.bits_of, layer_types.names(config.get_text_config().num_hidden_layers))
        counts = Counter(f"int{bits}" if bits else layer_types.FLOAT for bits in widths)
        mixed = {"layers_by_type": dict(counts.most_common())} if len(counts) > 1 else {}
        return {"rounding": self.rounding, **mixed}

    def quantize(self, linear: Linear, is_head: bool) -> Any:
        """Returns what `round` does, or None for a matrix that stays in floats."""
        if linear.rounded:
            return linear.rounded()
        bits = self.bits_of(linear.name)
        return self.round(linear.loaded(), bits) if bits else None
