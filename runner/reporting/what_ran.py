"""How a job ended and what really ran, in a few words."""

from runner.facts import Facts
from runner.metric import ABSENT
from runner.reporting.naming import plural
from runner.result import Result


def status_of(result: Result) -> str:
    if limit := result.facts.limited_by:
        # A search's result is a batch size, which timing noise does not affect.
        return f"{result.status}, limited by {limit}"
    words: list[str] = [result.status]
    metrics = result.metrics
    if not all(value for name, value in metrics.items() if name.endswith("steady")):
        words.append("overloaded" if "schedule_lag_max_ms" in metrics else "unsteady")
    if result.status == "ok" and metrics.get("failed_items"):
        words.append(f"{metrics['failed_items']:,} failed")
    if not metrics.get("gate_passed", 1):
        words.append("gate missed")
    return ", ".join(words)


def task_of(facts: Facts) -> str:
    if facts.unused_head:
        return f"{facts.task} ({facts.unused_head} without its head)"
    return facts.task or ABSENT


def served(facts: Facts) -> str:
    if not facts.served_model:
        return ABSENT
    precision = next(iter(_told(facts.quantization, facts.dtype)), "an unknown precision")
    if facts.gguf_file_type not in (None, precision):
        precision = f"{facts.gguf_file_type} (mostly {precision})"
    return f"{facts.served_model.rpartition('/')[2]} in {precision}"


def ran_as(facts: Facts) -> str:
    if facts.served_model:
        return ", ".join([*_told(facts.engine, facts.device), served(facts)])
    parts = _told(facts.engine, facts.provider or facts.device, facts.dtype)
    if facts.quantized_layers:
        parts.append(f"{facts.quantized_layers} {facts.quantization or 'quantized'} layers")
    if facts.adapter:
        parts.append("adapter merged")
    if facts.attention:
        parts.append(f"{facts.attention} attention")
    if facts.autocast:
        parts.append(f"autocast to {facts.autocast}")
    if facts.compiled_graphs:
        parts.append(f"{facts.compiled_graphs} compiled {plural('graph', facts.compiled_graphs)}")
    return ", ".join(parts)


def _told(*values: str | None) -> list[str]:
    return [value for value in values if value and value not in ("unknown", "none")]
