"""Measures reference/ again with the shipped experiments. make reference"""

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


def publish(name, source):
    """Without what names the machine or its folders."""
    found = stored.read([source])
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    for result in found.results:
        result.config["output_dir"] = "outputs"
        for key in ("host", "python_executable"):
            result.environment.pop(key, None)
        result.outputs = result.outputs[:4]
        result.save(FOLDER / name / found.folders[result.id].name / stored.NAME)


if __name__ == "__main__":
    for name in sys.argv[1:] or EXPERIMENTS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "runner", f"+experiment={name}"]
            subprocess.run([*command, f"output_dir={folder}"], check=True)
            publish(name, Path(folder))
