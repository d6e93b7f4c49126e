"""How long does a large sweep take to compose and check? python -m benchmarks.composing"""

import subprocess
import sys
import time

from benchmarks.common import heading

OPTIONS = "model=gpt2,distilgpt2,flan_t5_small,smollm2_135m precision=fp32,fp16,bf16,int8,nf4"
SWEEPS = {
    "2,000 values": "workload.batch_size=range(1,2001)",
    "10,000 values": "workload.batch_size=range(1,10001)",
    "40 sets of options times 50 values": f"{OPTIONS} optimization=eager,compile seed=range(0,50)",
}
SCRIPT = """\
import sys
from runner.config.compose import compose_jobs
print(len(compose_jobs(sys.argv[1:])))
"""

if __name__ == "__main__":
    heading()
    seconds = []
    for name, sweep in SWEEPS.items():
        command, start = [sys.executable, "-c", SCRIPT, *sweep.split()], time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as process:
            process.stderr.readline()
            first_line_s = time.perf_counter() - start
            count = int(process.communicate()[0])
        seconds.append(time.perf_counter() - start)
        print(f"{name}: {count:,} jobs in {seconds[-1]:.1f} s; first line at {first_line_s:.1f} s")
    print(f"10,000 jobs take {seconds[1] / seconds[0]:.1f} times as long as 2,000")
    command = [sys.executable, "-m", "runner", "-m", SWEEPS["2,000 values"], "--cfg", "job"]
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    print(f"--cfg job on 2,000 values: {time.perf_counter() - start:.1f} s")
