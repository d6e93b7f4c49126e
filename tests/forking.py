"""Uses a model as a pre-forking server with threads does, and prints each caller's answers.

python forking.py BEST_YAML_OR_EXPORT INPUTS.json
"""

import gc
import json
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

source, inputs = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
if source.endswith(".yaml"):
    import runner

    predict = runner.load(source)
else:
    import mlflow.pyfunc

    predict = mlflow.pyfunc.load_model(source, model_config={"threads": 2}).predict


def one(given):
    return json.loads(json.dumps(predict([given])[0], default=lambda array: array.tolist()))


def keep_calling():
    while not forked.is_set():
        answers["busy"] = list(map(one, inputs))
        is_calling.set()


answers, forked, is_calling = {}, threading.Event(), threading.Event()
(busy := threading.Thread(target=keep_calling)).start()
is_calling.wait()
if not (child := os.fork()):
    Path("child.json").write_text(json.dumps(list(map(one, inputs))))
    del predict
    gc.collect()
    sys.exit()  # with every destructor, which multiprocessing's children skip
with multiprocessing.get_context("fork").Pool(2) as pool:
    forked.set()
    answers["pool"] = pool.map(one, inputs, chunksize=1)
busy.join()
assert os.waitpid(child, 0)[1] == 0
answers["child"] = json.loads(Path("child.json").read_text())
with ThreadPoolExecutor(4) as threads:
    answers["threads"] = list(threads.map(one, inputs))
print(json.dumps(answers))
