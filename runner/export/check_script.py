"""Loads an export as its users will, with only its requirements in reach. It imports no runner.

python check_script.py FOLDER REQUEST.json ANSWERS.json
"""

import itertools
import json
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needed_by(lines: list[str]) -> set[str]:
    """The distributions that installing these requirements would bring."""
    seen, waiting = set(), [Requirement(line) for line in lines]
    while waiting:
        requirement = waiting.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) in seen:
                continue
            seen.add(key)
            for installed in metadata.distributions(name=requirement.name):
                own = map(Requirement, installed.requires or ())
                waiting += [r for r in own if not r.marker or r.marker.evaluate({"extra": extra})]
    return {name + end for name, _ in seen for end in ("", "-gpu")}


def hide_the_rest(needed: set[str], hidden: list[str]) -> None:
    for module, owners in metadata.packages_distributions().items():
        if needed.isdisjoint(map(canonicalize_name, owners)):
            hidden.append(module)
    for module in set(hidden) - sys.stdlib_module_names:
        sys.modules.setdefault(module, None)  # type: ignore[arg-type]


def role_of(given: Any) -> str | None:
    """A text for retrieval comes with its role."""
    return given.get("role") if isinstance(given, dict) else None


def main(folder: Path, request_path: Path, answers_path: Path) -> None:
    request = json.loads(request_path.read_bytes())
    hide_the_rest(needed_by((folder / "requirements.txt").read_text().split()), request["hidden"])
    import mlflow.pyfunc

    model = mlflow.pyfunc.load_model(str(folder), model_config=request["model_config"])
    answers = []
    for role, group in itertools.groupby(request["inputs"], role_of):
        inputs = [given["text"] if role else given for given in group]
        params = {"role": role} if role else request.get("params")
        model.predict(model.input_example, params=params)
        answers += model.predict(inputs, params=params)
    answers_path.write_text(json.dumps(answers, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
