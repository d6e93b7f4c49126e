"""transformers' own tables of what each of its classes is.

They are read from the source of `modeling_auto`, since importing that module imports torch, which
takes seconds and which an export may lack.
"""

import ast
import functools
import importlib.util
from pathlib import Path

_BASE_TABLES = ("MODEL_MAPPING_NAMES", "MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES")
_GENERATORS = (
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
)
BASE_MODELS = ("", "TextEncoding")  # the heads that end in hidden states
MASKED_LM = "MODEL_FOR_MASKED_LM_MAPPING_NAMES"
IMAGE_TEXT_MATCHING = "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES"


def holds(table: str, name: str | None) -> bool:
    """Whether a table lists this model type or class."""
    return name in _tables()[table]


def generates(class_name: str) -> bool:
    """A class that no table lists, such as a model's own, is judged by its name."""
    if any(holds(table, class_name) for table in _GENERATORS):
        return True
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    return not _is_listed(class_name) and class_name.endswith(endings)


def has_head(class_name: str) -> bool:
    """Whether the class is more than a base model."""
    if generates(class_name):
        return True
    # Where a type has no base model, that table lists a class with a head.
    is_base = any(holds(table, class_name) for table in _BASE_TABLES)
    if is_base and class_name.endswith(("Model", "Encoder")):
        return False
    return not class_name.endswith("Model") or "For" in class_name[1:] or "Head" in class_name


def _is_listed(class_name: str) -> bool:
    return any(class_name in names for names in _tables().values())


@functools.cache
def _tables() -> dict[str, set[str]]:
    """The model types and the classes in each table, by its name."""
    package = importlib.util.find_spec("transformers")
    assert package and package.origin
    source = Path(package.origin).parent / "models/auto/modeling_auto.py"
    tables = {}
    for statement in ast.parse(source.read_bytes()).body:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            constants = (n for n in ast.walk(statement.value) if isinstance(n, ast.Constant))
            tables[statement.targets[0].id] = {str(constant.value) for constant in constants}
    return tables
