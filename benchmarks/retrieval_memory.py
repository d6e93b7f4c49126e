"""Does retrieval's memory grow with the corpus times the queries?

python -m benchmarks.retrieval_memory [PASSAGES] [QUERIES...]

It runs an agreement on made-up texts, with a tiny model whose vectors have 384 values. The workers
embed and score, and the parent compares, so it watches the whole tree of processes.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import heading

WORDS = [f"w{number}" for number in range(5000)]
SAVE_MODEL = """\
import sys, torch, transformers
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sys.argv[2:]]
torch.manual_seed(0)
config = transformers.BertConfig(
    vocab_size=len(words), hidden_size=384, num_hidden_layers=0, max_position_embeddings=16
)
transformers.BertModel(config).save_pretrained(sys.argv[1])
transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(sys.argv[1])
"""


def write_beir(folder: Path, passages: int, queries: int) -> None:
    """A query has half of the words of its one relevant passage."""
    generator = random.Random(0)
    texts = [generator.sample(WORDS, 8) for _ in range(passages)]
    (folder / "qrels").mkdir(parents=True)
    for name, rows in (("corpus", texts), ("queries", [words[:4] for words in texts[:queries]])):
        lines = (json.dumps({"_id": i, "text": " ".join(words)}) for i, words in enumerate(rows))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    qrels = "".join(f"{number}\t{number}\t1\n" for number in range(queries))
    (folder / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{qrels}")


def peaks_of(command: list[str]) -> tuple[int, int]:
    """The largest resident memory of the parent, and of any one worker."""
    parent = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peaks: dict[int, int] = {}
    while parent.poll() is None:
        try:
            for process in (parent, *parent.children(recursive=True)):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if kib := status.partition("VmHWM:")[2].split()[:1]:
                    peaks[process.pid] = max(peaks.get(process.pid, 0), int(kib[0]) * 1024)
        except (psutil.Error, OSError):  # it has just ended
            pass
        time.sleep(0.1)
    return peaks.pop(parent.pid), max(peaks.values())


def main(passages: int = 100_000, *query_counts: int) -> None:
    heading()
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/model"
        subprocess.run([sys.executable, "-c", SAVE_MODEL, model, *WORDS], check=True)
        for queries in query_counts or (500, 5000):
            write_beir(data := Path(folder, f"data-{queries}"), passages, queries)
            given = "workload=agreement task=retrieval hardware=cpu workload.token_budget=8192"
            given += " timing.processes=1 timing.runs=1 timing.warmup=0"
            places = [f"model.name={model}", f"data.path={data}", f"output_dir={data}/outputs"]
            parent, worker = peaks_of([sys.executable, "-m", "runner", *given.split(), *places])
            result = json.loads(next(data.rglob("result.json")).read_bytes())
            assert result["status"] == "ok", result["error"]
            print(
                f"{passages:,} passages, {queries:,} queries: parent {parent / 2**20:,.0f} MiB, "
                f"worker {worker / 2**20:,.0f} MiB; all scores in FP32 would take "
                f"{4 * passages * queries / 2**20:,.0f} MiB; "
                f"nDCG@10 {result['metrics']['candidate.ndcg_at_10']:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
