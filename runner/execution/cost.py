"""What a job's work costs, from the machine's price and the measured rates."""

import itertools
from statistics import fmean

from runner import stats
from runner.job import Job
from runner.result import Measurement, Samples

_HOUR_S = 3600
_PER_ITEMS, _PER_TOKENS = "cost_per_thousand_items", "cost_per_million_output_tokens"


def add_to(measurement: Measurement, job: Job) -> None:
    """Adds the costs of the job, or of each of its sides, where it has a price."""
    price = job.hardware.price_per_hour
    if price is None:
        return
    metrics = measurement.metrics
    per_thousand, per_million = price / _HOUR_S * 1e3, price / _HOUR_S * 1e6
    if not job.get("workload.has_objectives"):
        for side in ("", "baseline.", "candidate."):
            metrics |= over(side + _PER_ITEMS, per_thousand, metrics, f"{side}items_per_s")
            metrics |= over(side + _PER_TOKENS, per_million, metrics, f"{side}output_tokens_per_s")
    elif metrics.get("goodput_per_s"):
        metrics |= over(_PER_ITEMS, per_thousand, metrics, "goodput_per_s")
        if tokens := _tokens_of_a_good_answer(measurement.samples):
            metrics |= over(_PER_TOKENS, per_million / tokens, metrics, "goodput_per_s")
    elif "goodput_per_s" in metrics:
        measurement.warn("No request met the objectives, so there is no cost.")


def over(name: str, amount: float, metrics: dict[str, float], rate: str) -> dict[str, float]:
    """Returns the metric `name`, which is `amount` over the rate, with the interval mirrored."""
    if not metrics.get(rate):
        return {}
    low, high = stats.interval_of(metrics, rate) or (0, 0)
    if not low:
        return {name: amount / metrics[rate]}
    return stats.with_interval(name, amount / metrics[rate], (amount / high, amount / low))


def _tokens_of_a_good_answer(samples: Samples) -> float:
    """The mean length of the answers that met the objectives."""
    met = list(itertools.chain(*samples["met"]))
    lengths = list(itertools.chain(*samples.get("output_tokens", ())))
    if len(lengths) == len(met):  # a failed request has no length, and then the two do not pair
        lengths = list(itertools.compress(lengths, met))
    return fmean(lengths) if lengths else 0
