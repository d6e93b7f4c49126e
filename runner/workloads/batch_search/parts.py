"""What a worker tells the search of a model's memory. It imports no torch."""

from dataclasses import dataclass

from runner.result import Measurement


@dataclass
class Estimate:
    """Its measurement has a metric `estimate.<part>_bytes` for each part of the memory."""

    measurement: Measurement
    is_cuda: bool
    generates: bool
    input_tokens: int
    free_bytes: int | None  # of the GPU

    def fixed_and_per_item(self) -> tuple[float, float]:
        metrics = self.measurement.metrics
        parts = {name: value for name, value in metrics.items() if name.startswith("estimate.")}
        per_item = sum(value for name, value in parts.items() if "_per_item_" in name)
        return sum(parts.values()) - per_item, per_item
