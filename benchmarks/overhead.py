"""What do a further job and the waiting parent cost?

python -m benchmarks.overhead [COMMIT]

With a commit, it times that one's further job beside this checkout's instead.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from statistics import median

import psutil

from benchmarks.common import heading
from runner.execution import speedup
from runner.metric import figure

ROUNDS, JOBS = 3, 5
SAME_WORK = (
    "workload.input_tokens=32",
    "workload.new_tokens=8",
    "timing.warmup=1",
    "timing.runs=2",
)
ENCODER_WORK = ("workload=encoder", "data.limit=8", "timing.warmup=1", "timing.runs=2")
BARE = """
import torch, transformers
name = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
ids = torch.randint(100, 30_000, (1, 32))
for _ in range(3):
    out = model.generate(ids, min_new_tokens=8, max_new_tokens=8, do_sample=False)
print(tokenizer.decode(out[0]))
"""


def start(folder, *overrides, checkout=None):
    command = [sys.executable, "-m", "runner", "-m", "hardware=cpu", f"output_dir={folder}"]
    return psutil.Popen(
        [*command, *overrides],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        cwd=checkout,
    )


def job_seconds(folder, work=SAME_WORK, checkout=None):
    """From one job's start to the next one's, so with its files, report and MLflow run."""
    parent = start(folder, *work, f"seed=range(0,{JOBS + 1})", checkout=checkout)
    starts = [time.perf_counter() for line in parent.stderr if line.startswith("[")]
    assert parent.wait() == 0
    return [after - before for before, after in itertools.pairwise(starts)]


def bare_seconds():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", BARE], check=True, capture_output=True)
    return time.perf_counter() - began


def waiting_parent(folder):
    """The parent's memory and share of a core, during a sweep's second job."""
    parent = start(folder, "workload.input_tokens=32", "workload.new_tokens=4", "timing.runs=1,150")
    next(line for line in parent.stderr if line.startswith("[2/2]"))
    time.sleep(1)
    share, memory = parent.cpu_percent(interval=10), parent.memory_info().rss
    assert parent.children(), "the job ended before the measurement did"
    parent.terminate()
    parent.communicate()
    return memory, share


def beside_bare_script(outputs):
    ours, bare = [], []
    for _ in range(ROUNDS):
        ours += job_seconds(outputs)[1:]
        bare += [bare_seconds() for _ in range(JOBS - 1)]
    memory, share = waiting_parent(outputs)
    print(f"a further job: {median(ours):.2f} s; the bare script: {median(bare):.2f} s")
    print(f"the waiting parent: {memory / 1e6:.0f} MB, {share:.1f}% of a core")


def beside_commit(outputs, commit):
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", commit])
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        for name, work in (("generation", SAME_WORK), ("encoder", ENCODER_WORK)):
            rounds = {None: [], other: []}
            for number in range(2 * ROUNDS):
                for checkout in list(rounds)[:: -1 if number % 2 else 1]:
                    rounds[checkout].append(job_seconds(outputs, work, checkout))
            for which, jobs in (("the first", slice(1)), ("a further", slice(1, None))):
                sides = [[times[jobs] for times in side] for side in rounds.values()]
                now, then = (median(itertools.chain(*side)) for side in sides)
                costs = ([[[job] for job in times] for times in side] for side in sides)
                ratio = figure(speedup.of_rounds(*costs), "speedup")
                print(f"{which} {name} job: {now:.2f} s; {commit}: {then:.2f} s; ratio {ratio}")


if __name__ == "__main__":
    heading()
    with tempfile.TemporaryDirectory() as folder:
        if commits := sys.argv[1:]:
            beside_commit(folder, *commits)
        else:
            beside_bare_script(folder)
