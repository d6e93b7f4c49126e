"""task=image-classification: an image in, and a label out."""

from collections.abc import Sequence
from typing import Any

from runner.models.files import Files
from runner.tasks.classification import Classification
from runner.tasks.file_tasks import ImageTask
from runner.tasks.task import Match


class ImageClassification(Classification, ImageTask):
    head = "ImageClassification"

    @classmethod
    def match(cls, files: Files) -> Match:
        """Also takes DeiT's ...ForImageClassificationWithTeacher."""
        is_classifier = any(f"For{cls.head}" in name for name in files.heads)
        return Match.SAVED_FOR if is_classifier and not files.is_timm else Match.NO

    def parse_labels(self, cells: Sequence[str | None]) -> Any:
        """ImageNet's labels list synonyms, as in "tabby, tabby cat". A folder has one of them."""
        owners: dict[str, set[int]] = {}
        for index, label in enumerate(self.labels):
            for name in (label, *label.split(",")):
                owners.setdefault(_folded(name), set()).add(index)
        exact = {label.casefold() for label in self.labels}

        def whole_label(cell: str | None) -> str | None:
            if not cell or cell.casefold() in exact:
                return cell
            found = owners.get(_folded(cell), set())
            return self.labels[min(found)] if len(found) == 1 else cell

        return super().parse_labels(list(map(whole_label, cells)))


def _folded(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
