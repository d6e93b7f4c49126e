"""How a job ended and what really ran, in a few words for a table's cell."""

from typing import Any

from runner.metric import ABSENT
from runner.reporting.naming import plural
from runner.result import Result

_UNTOLD = ("unknown", "none")


def status_of(result: Result) -> str:
    if "limited_by" in result.observed:
        # A search's result is a batch size, which timing noise does not affect.
        return f"{result.status}, limited by {result.observed['limited_by']}"
    status: str = result.status
    if not all(value for name, value in result.metrics.items() if name.endswith("steady")):
        status += ", overloaded" if "schedule_lag_max_ms" in result.metrics else ", unsteady"
    if failed := result.status == "ok" and result.metrics.get("failed_items"):
        status += f", {failed:,} failed"
    return status if result.metrics.get("gate_passed", 1) else f"{status}, gate missed"


def task_of(observed: dict[str, Any]) -> str:
    task, unused = observed.get("task", ABSENT), observed.get("unused_head")
    return f"{task} ({unused} without its head)" if unused else str(task)


def served(observed: dict[str, Any]) -> str:
    if "served_model" not in observed:
        return ABSENT
    known = [observed[key] for key in ("quantization", "dtype") if observed[key] not in _UNTOLD]
    name = str(observed["served_model"]).rpartition("/")[2]
    precision = known[0] if known else "an unknown precision"
    if (mix := observed.get("gguf_file_type", precision)) != precision:
        precision = f"{mix} (mostly {precision})"
    return f"{name} in {precision}"


def ran_as(observed: dict[str, Any]) -> str:
    if "served_model" in observed:
        told = [observed[key] for key in ("engine", "device") if observed[key] not in _UNTOLD]
        return ", ".join([*told, served(observed)])
    device = observed.get("provider") or observed.get("device")
    parts = [observed.get("engine"), device, observed.get("dtype")]
    if layers := observed.get("quantized_layers"):
        parts.append(f"{layers} {observed.get('quantization', 'quantized')} layers")
    if "adapter" in observed:
        parts.append("adapter merged")
    if "attention" in observed:
        parts.append(f"{observed['attention']} attention")
    if "autocast" in observed:
        parts.append(f"autocast to {observed['autocast']}")
    if graphs := observed.get("compiled_graphs"):
        parts.append(f"{graphs} compiled {plural('graph', graphs)}")
    return ", ".join(filter(None, parts))
