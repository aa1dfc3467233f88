"""The job's table `personal`: what each board makes of a release for itself."""

from typing import Annotated

from msgspec import Meta

from fedge_core.errors import BadSetting
from fedge_core.job.section import Positive, Section, Text

PERSONAL, ADAPTED = "personal", "adapted"  # start the names of a run's scores of boards' own models


class Personal(Section, frozen=True, kw_only=True):
    finetune: bool = False  # on its labelled samples
    adapt: bool = False  # on its unlabelled ones, if it has too few of the others or does not fine-tune
    layers: tuple[Text, ...] = ()  # that are fine-tuned; all, if it is empty
    steps: Annotated[int, Meta(ge=1, le=100_000)] = 60  # of fine-tuning
    lr: Positive | None = None  # likewise; by default from training.lr

    def __post_init__(self) -> None:
        if self.layers and not self.finetune:
            raise BadSetting("personal.layers goes with personal.finetune = true")
