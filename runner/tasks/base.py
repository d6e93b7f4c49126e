"""The names that a plug-in's task imports."""

from runner.tasks.encoding import EncoderTask, ImageTask
from runner.tasks.generative import GenerativeTask
from runner.tasks.task import Comparison, Match, Side, Task

__all__ = [
    "Comparison",
    "EncoderTask",
    "GenerativeTask",
    "ImageTask",
    "Match",
    "Side",
    "Task",
]
