"""The names that a plug-in's task imports."""

from runner.tasks.encoding import EncoderTask
from runner.tasks.file_tasks import FileRow, FileTask, ImageTask
from runner.tasks.forward import ForwardTask
from runner.tasks.generative import GenerativeTask
from runner.tasks.task import Comparison, Match, Side, Task

__all__ = [
    "Comparison",
    "EncoderTask",
    "FileRow",
    "FileTask",
    "ForwardTask",
    "GenerativeTask",
    "ImageTask",
    "Match",
    "Side",
    "Task",
]
