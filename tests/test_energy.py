"""Energy comes from the device's counter, over a window that is long enough, or not at all."""

import dataclasses
import math
import types
from pathlib import Path

import pytest
from conftest import DEVICE, one_job
from metered import WATTS, Metered
from test_deciding import timed

from runner.bench import Bench
from runner.channel import Alone
from runner.job import Optimization, Timing
from runner.reporting import tables
from runner.result import Measurement
from runner.session import run_job
from runner.system import energy_counters, gpus
from runner.workloads.energy import Energy

pynvml = pytest.importorskip("pynvml")  # the CUDA tests run without it

RANGE_UJ = 262_143_328_850
SERVER = Optimization("runner.backends.server.Server", "server")


@pytest.fixture(scope="module")
def job():
    return one_job("workload=encoder", "hardware=cpu")


def measured(job, call_s, spend, device="cpu", tokens=None):
    """Each call takes its batch's seconds, for two items, and tells `spend` of them."""
    time, channel = types.SimpleNamespace(now=0.0), Alone()

    def call(seconds):
        time.now += seconds
        spend(seconds)

    work = {"items": 2} | ({"output_tokens": tokens} if tokens else {})
    bench = Bench(Timing(runs=1), call, lambda *_: work, team=channel, clock=lambda: time.now)
    samples = bench.run(call_s)
    found = Measurement(
        samples={k: [own] for k, own in samples.items()}, observed={"device": device}
    )
    probe = Energy("", "energy")
    probe.after_timing(job, channel, found)
    probe.record(found)
    return found, time.now


@pytest.fixture
def rapl(monkeypatch):
    """Lays out zones as Linux does, and returns what adds to their counters."""
    monkeypatch.setattr(energy_counters, "POWERCAP", Path("powercap"))

    def make(zones, start_uj=0):
        counts = dict.fromkeys(zones, start_uj)

        def spend(seconds):
            for zone, (name, watts) in zones.items():
                counts[zone] = (counts[zone] + round(watts * seconds * 1e6)) % RANGE_UJ
                (folder := Path("powercap", zone)).mkdir(parents=True, exist_ok=True)
                files = {"name": name, "energy_uj": counts[zone], "max_energy_range_uj": RANGE_UJ}
                for file, value in files.items():
                    (folder / file).write_text(f"{value}\n")

        return spend

    return make


@pytest.fixture
def card(monkeypatch):
    """It draws 300 W, and updates its counter ten times a second."""
    state = {"seconds": 100.037}
    monkeypatch.setattr(gpus, "used_by", lambda _: [gpus.Gpu("GPU-1", "Fake H100")])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-1": state}.__getitem__)
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetTotalEnergyConsumption",
        lambda handle: 30_000 * math.floor(handle["seconds"] * 10),
    )
    return lambda seconds: state.update(seconds=state["seconds"] + seconds)


@pytest.mark.parametrize("start_uj", [0, RANGE_UJ - 50_000_000], ids=["plain", "wraps"])
def test_rapl_counts_each_package_and_its_memory_once(job, rapl, start_uj):
    zones = {"intel-rapl:0": ("package-0", 60), "intel-rapl:0:0": ("core", 40)}
    zones |= {"intel-rapl:0:1": ("dram", 10), "intel-rapl:1": ("package-1", 30)}
    zones |= {"intel-rapl:2": ("psys", 200), "intel-rapl-mmio:0": ("package-0", 60)}
    found, _ = measured(job, [0.1, 0.3], rapl(zones, start_uj), tokens=10)
    expected = {"power_w": 100, "energy_per_item_j": 10, "energy_per_output_token_j": 2}
    assert found.metrics == pytest.approx(expected)
    assert "package-0 + dram + package-1 drew by RAPL" in found.observed["energy_covers"]


def test_tables_say_what_the_figures_cover(job, card):
    found, result = measured(job, [0.5], card, "cuda:0")[0], timed(0.5)
    result.include(found)
    result.observed["energy_covers"] = found.observed["energy_covers"]
    for table in (tables.detail(result), tables.sweep([result, result])):
        assert "device J/item" in table.as_text()
        assert any("Fake H100 drew by NVML" in note for note in table.notes)


def test_a_run_far_shorter_than_an_update_of_the_counter_gets_the_right_figure(job, card):
    found, _ = measured(job, [0.0007], card, "cuda:0")
    expected = {"power_w": 300, "energy_per_item_j": 300 * 0.0007 / 2}
    assert found.metrics == pytest.approx(expected, rel=0.034)
    assert "Fake H100 drew by NVML" in found.observed["energy_covers"]


def test_a_long_run_is_repeated_in_part_and_says_so(job, card):
    call_s = [0.02 + index / 10_000 for index in range(1000)]
    found, seconds = measured(job, call_s, card, "cuda:0")
    assert seconds - sum(call_s) < 7
    assert found.metrics["energy_per_item_j"] == pytest.approx(300 * sum(call_s) / 2000, rel=0.034)
    assert "one in 12 of the timed calls" in found.observed["energy_covers"]


def test_with_no_counter_there_is_no_figure_and_no_further_call(job, rapl, card, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    found = [measured(job, [0.5], card)]
    cpu = rapl({"intel-rapl:0": ("package-0", 60)})
    found.append(measured(dataclasses.replace(job, optimization=SERVER), [0.5], cpu))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    found.append(measured(job, [0.5], cpu, "cuda:0"))  # the CPU's counter does not stand in
    Path("powercap/intel-rapl:0/energy_uj").unlink()
    found.append(measured(job, [0.5], card))
    assert [(own.metrics, seconds) for own, seconds in found] == [({}, 0.5)] * 4


@pytest.mark.parametrize(("watts", "call_s"), [(0, 0.5), (60, 9000)], ids=["still", "wraps twice"])
def test_a_counter_that_cannot_be_trusted_gives_no_figure(job, rapl, watts, call_s):
    found, _ = measured(job, [call_s], rapl({"intel-rapl:0": ("package-0", watts)}))
    assert (found.metrics, found.observed) == ({}, {"device": "cpu"})


def test_workers_share_one_counter_beside_a_side_that_has_none(job):
    workload = Metered("metered.Metered", "metered")
    result = run_job(
        dataclasses.replace(job, workload=workload, timing=Timing(runs=1)), Path("job")
    )
    assert result.error is None
    assert result.metrics == {"metered.power_w": WATTS, "metered.energy_per_item_j": WATTS / 8}


@pytest.mark.cuda
def test_a_real_card_draws_a_power_within_its_limit(bert):
    given = (f"model.name={bert}", f"hardware={DEVICE}", "data.limit=64", "timing.runs=20")
    job = one_job("workload=encoder", *given)
    if DEVICE != "cuda" or not energy_counters.of_gpus(cards := gpus.used_by(job.hardware)):
        pytest.skip("needs a card with an energy counter")
    metrics = run_job(job, Path("job")).metrics
    limit_mw = pynvml.nvmlDeviceGetEnforcedPowerLimit(
        pynvml.nvmlDeviceGetHandleByUUID(cards[0].uuid)
    )
    assert 1 < metrics["power_w"] < 1.1 * limit_mw / 1000
    by_power = metrics["power_w"] / metrics["items_per_s"]
    assert metrics["energy_per_item_j"] == pytest.approx(by_power, rel=0.5)
