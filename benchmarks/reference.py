"""Measures reference/ again with the shipped experiments, and confirms them. make reference"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from runner.reporting import stored

EXPERIMENTS = (
    *("generation_compile", "encoder_workers", "forward_shapes"),
    *("pipeline_cost", "sdpa_kernels", "tokenizer_threads"),
)
FOLDER = Path(__file__).parent.parent / "reference"


def rounded(value):
    return float(f"{value:.5g}") if isinstance(value, float) else value


def publish(name, source):
    """Without what names the machine or its folders, and with each key of a result on one line."""
    found = stored.read([source])
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    for result in found.results:
        result.config["output_dir"] = "outputs"
        for key in ("host", "python_executable"):
            result.environment.pop(key, None)
        result.outputs = result.outputs[:4]
        for key, processes in result.samples.items():
            result.samples[key] = [list(map(rounded, own)) for own in processes]
        _, *place = found.folders[result.id].relative_to(source).parts
        (path := FOLDER.joinpath(name, *place, stored.NAME)).parent.mkdir(
            parents=True, exist_ok=True
        )
        values = json.loads(result.to_json()).items()
        lines = (f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in values)
        path.write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    runner = [sys.executable, "-m", "runner"]
    for name in sys.argv[1:] or EXPERIMENTS:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*runner, f"+experiment={name}", f"output_dir={folder}"], check=True)
            subprocess.run([*runner, "confirm", folder], check=True)
            publish(name, Path(folder))
