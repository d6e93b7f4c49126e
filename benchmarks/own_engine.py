"""One of our settings, served as peer_engines.py serves the others. Takes a cache and overrides."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.peer_engines import serve
from runner.backends.base import Decoding, open_backend
from runner.channel import Alone
from runner.config.compose import compose_jobs
from runner.workloads import inference


class Own:
    def __init__(self, overrides, scratch):
        (job,) = compose_jobs([*overrides, "hardware=cpu"])
        channel = Alone()
        channel.scratch = Path(scratch)
        harness = open_backend(job, channel)
        inference.of(harness.job).load_task(harness)
        harness.load()
        self.model = harness.loaded

    def generate(self, rows, count):
        greedy = Decoding(count, True, 1, False, None, None, None)
        return self.model.generate(self.model.place_prompts(rows), greedy, list, False).tokens

    def force(self, row, target):
        (logits,) = self.model.teacher_force(self.model.place_prompts([row]), [target])
        return logits.argmax(-1).tolist()


if __name__ == "__main__":
    os.environ["RUNNER_CACHE"] = sys.argv[1]
    with tempfile.TemporaryDirectory() as folder:
        serve(lambda: Own(sys.argv[2:], folder))
