"""Sorts results into groups that did the same work on one machine, and ranks their settings."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import TypeVar

from runner import stats
from runner.metric import ABSENT, Metric
from runner.reporting import confirmation, load, naming
from runner.reporting.confirmation import Key, Standing
from runner.reporting.difference import Difference, Verdict, log_costs, setting_of, workload_keys
from runner.reporting.view import View
from runner.result import Result, flatten

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# Two jobs with the same kernel have differed by a factor of 1.36, minutes apart.
CLOSE_FACTOR = 1.5
MAX_RIVALS = 5


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def subject(result: Result) -> tuple[str, str, str]:
    """The model, the workload and the machine."""
    model = result.config["model"]
    changes = "" if model.get("preset") or not model.get("config") else f" {model['config']}"
    label = naming.model_label(model) if model["name"] else result.facts.served_model
    return (
        f"{label or ABSENT}{changes}",
        result.config["workload"]["name"],
        naming.machine_of(result),
    )


def _work(result: Result) -> dict[str, str]:
    """The settings that two jobs must share to be ranked against each other."""
    workload = workload_keys(result.config["workload"], result.facts)
    keys = workload.keys() - {"_target_", "name", *View(result).tuning_keys}
    work = {key: workload[key] for key in sorted(keys)}
    changes = result.config["model"].get("generation_config") or {}
    work |= {f"generation_config.{key}": changes[key] for key in sorted(changes)}
    task = flatten(result.config.get("task", {}))
    work |= {f"task.{key}": task[key] for key in sorted(task.keys() - {"name"})}
    work |= {"task": result.facts.task, "texts": naming.texts_of(result)}
    if "speedup" in result.metrics:
        baseline = result.config.get("baseline", {})
        work["baseline"] = f"{baseline.get('optimization')} {baseline.get('precision')}"
        work["served baseline"] = result.side("baseline").facts.served_model
    return {key: str(value) for key, value in work.items() if value is not None}


def is_in_decision(result: Result) -> bool:
    """Such a job is ranked against other models, by `decisions`, and is in no group."""
    return result.config["workload"]["name"] in ("which_quantization", "which_model")


def is_timed(result: Result) -> bool:
    """Whether `confirm` can time it again. A tune and a search for a rate check themselves."""
    if result.facts.winner or result.config["workload"].get("find_rate"):
        return False
    return bool(log_costs([result]))


@dataclass
class Setting:
    """Repeats of a job are more samples of it, and no rivals."""

    label: str
    results: list[Result]
    is_baseline: bool = False  # of these results, which are agreements

    @property
    def result(self) -> Result:
        return self.results[-1]

    @property
    def key(self) -> Key:
        return Key(self.result.id, self.is_baseline)

    @property
    def metrics(self) -> dict[str, float]:
        if self.is_baseline:
            return stats.with_interval("speedup", 1.0, (1.0, 1.0))
        return View(self.result).metrics

    def value(self, score: Metric) -> float:
        if self.is_baseline:
            return 1.0
        return fmean(View(result).metrics[score.name] for result in self.results)


@dataclass
class Group:
    model: str
    workload: str  # with the keys that tell this group from the model's others
    machine: str
    results: list[Result]
    confirmations: list[Result]  # of any group, the newest first

    @property
    def work(self) -> Hashable:
        """The same for the groups of other machines that did this one's work."""
        return subject(self.results[0])[:2], tuple(_work(self.results[0]).items())

    @cached_property
    def score(self) -> Metric:
        return View(self.results[-1]).score

    @cached_property
    def settings(self) -> list[Setting]:
        """Those that met their bounds, the best first by their stored figures."""
        passed = [
            result
            for result in self.results
            if result.metrics.get("gate_passed", 1) and self.score.name in View(result).metrics
            if not load.is_load_test(result) or load.is_met(result)
        ]
        repeats = list(grouped(passed, setting_of).values())
        named = passed if len(repeats) > 1 or not passed else self.results
        labels = naming.short_labels(naming.configs(named))
        names = {result.id: label for result, label in zip(named, labels, strict=True)}
        settings = [Setting(names[jobs[-1].id], jobs) for jobs in repeats]
        if passed and self.score.name == "speedup":
            settings.insert(0, Setting("the baseline", passed, is_baseline=True))
        return sorted(
            settings, key=lambda s: s.value(self.score), reverse=self.score.better == "higher"
        )

    @property
    def is_timed(self) -> bool:
        """Whether it is ranked by a time that `confirm` can measure again."""
        is_speed = self.score.unit in ("per_s", "ms") or self.score.name == "speedup"
        return is_speed and len(self.settings) > 1 and is_timed(self.settings[0].result)

    def lead(self, rival: Setting) -> dict[str, float]:
        """The leader's speedup over a rival, by the stored jobs. It may have no interval."""
        leader, name = self.settings[0], self.score.name
        pair = (leader, rival) if self.score.better == "higher" else (rival, leader)
        high, low = (setting.value(self.score) for setting in pair)
        ratio = high / low if high and low else 1.0
        if name == "speedup":  # each was interleaved with the same baseline
            ahead, behind = (stats.interval_of(setting.metrics, name) for setting in pair)
            if not (ahead and behind):
                return {name: ratio}
            return stats.with_interval(name, ratio, (ahead[0] / behind[1], ahead[1] / behind[0]))
        difference = Difference(log_costs(rival.results), log_costs(leader.results))
        has_spread = difference.has_interval and not load.is_load_test(leader.result)
        return difference.metrics if has_spread else {"speedup": ratio}

    @cached_property
    def close_rivals(self) -> list[Setting]:
        """The runner-up, and any other setting that the stored jobs leave a chance."""

        def has_chance(rival: Setting) -> bool:
            lead = self.lead(rival)
            is_near = lead["speedup"] < CLOSE_FACTOR or "speedup_low" in lead
            return is_near and Verdict.of(lead) is not Verdict.FASTER

        return [*self.settings[1:2], *filter(has_chance, self.settings[2:])]

    @property
    def contenders(self) -> list[Setting]:
        """What `confirm` measures again."""
        return [self.settings[0], *self.close_rivals[:MAX_RIVALS]]

    @cached_property
    def by_key(self) -> dict[Key, Setting]:
        return {Key(r.id, s.is_baseline): s for s in self.settings for r in s.results}

    @cached_property
    def confirmed(self) -> list[Standing]:
        """From the newest confirmation that took in all the contenders, with today's labels."""
        for result in self.confirmations if self.is_timed else ():
            ranked = confirmation.stored_standings(result)
            settings = [self.by_key[side.key] for side in ranked if side.key in self.by_key]
            keys = {setting.key for setting in settings}
            if len(keys) == len(ranked) and keys >= {s.key for s in self.contenders}:
                pairs = zip(settings, ranked, strict=True)
                return [Standing(s.key, s.label, side.metrics) for s, side in pairs]
        return []

    @property
    def is_unsure(self) -> bool:
        """Whether `confirm` could say more than is known."""
        if not self.is_timed:
            return False
        if self.confirmed:
            return confirmation.deciding(self.confirmed).verdict is Verdict.UNCLEAR
        return any(Verdict.of(self.lead(r)) is not Verdict.FASTER for r in self.close_rivals)


def groups_of(results: Sequence[Result]) -> list[Group]:
    ran = [result for result in confirmation.jobs_of(results) if result.status == "ok"]
    ran = [result for result in ran if not is_in_decision(result)]
    confirmations, groups = confirmation.finished(results), []
    for (model, workload, machine), jobs in grouped(ran, subject).items():
        by_work = grouped(jobs, lambda result: tuple(_work(result).items()))
        common = set.intersection(*map(set, by_work))
        for work, same_work in by_work.items():
            distinct = [f"{key}={value}" for key, value in work if (key, value) not in common]
            name = " ".join([workload, *distinct])
            groups.append(Group(model, name, machine, same_work, confirmations))
    return groups
