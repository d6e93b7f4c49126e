"""The product as users get it: from a wheel, on a real model, and under other library versions."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from conftest import QUICK, ROOT, command, results

pytestmark = pytest.mark.slow


def environment_with(*packages):
    """A second environment, which falls back on this one's packages to save installing torch."""
    venv.create("other")
    site = next(Path("other").glob("lib/*/site-packages"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, *packages], check=True)
    (site / "rest.pth").write_text(sysconfig.get_path("purelib"))
    return str(Path("other/bin/python").absolute())


def test_a_wheel_runs_in_another_folder_and_finds_the_users_experiments():
    python = environment_with(ROOT)
    where = subprocess.check_output([python, "-c", "import runner; print(runner.__file__)"])
    assert b"site-packages" in where
    Path("experiments").mkdir()
    Path("experiments/mine.yaml").write_text("defaults: [flan_nf4, _self_]\ndata: {limit: 3}\n")
    done = command("+experiment=mine", "timing.processes=1", "hardware=cpu", *QUICK, python=python)
    (result,) = results()
    assert (done.returncode, result["error"]) == (0, None)
    assert result["metrics"]["baseline.weights_bytes"] == 307_844_608
    assert result["metrics"]["candidate.weights_bytes"] == 183_064_064 + 2_228_224
    assert result["observed"]["quantized_layers"] == 128
    assert len(result["environment"]["model_commit"]) == 40
    assert result["outputs"][2]["baseline"] == "negative"


def test_one_sweep_compares_two_versions_of_transformers():
    old = environment_with("transformers==4.57.6", "huggingface_hub==0.36.2", "tokenizers==0.22.2")
    command("-m", f"hardware.python={sys.executable},{old}", "data.limit=2", *QUICK)
    new, old = results()
    assert (new["error"], old["error"]) == (None, None)
    assert old["environment"]["libraries"]["transformers"] == "4.57.6"
    assert new["environment"]["libraries"]["transformers"].startswith("5.")
    assert new["outputs"] == old["outputs"]
