"""Devices score each of a run's models on their own data, so as to be given the one that fits them best.

A board holds one model at a time, so this takes a step for each. In a step, each model is with some of the devices, and
every device ends with the model that it had. Nothing of a choice is stored until it is made.
"""

from collections.abc import Collection, Mapping, Sequence
from zlib import crc32

from fedge_coordinator.records import Member
from fedge_coordinator.several.audition import Audition


class Choice:
    def __init__(self, models: Sequence[str], choosers: Mapping[str, Member | None], awaited: Collection[str]) -> None:
        self.losses: dict[str, dict[str, float]] = {name: {} for name in choosers}  # of those who have kept up
        self.unable: dict[str, str] = {}  # and why
        self.awaited = awaited
        self._models, self._steps = models, 0
        self._homes = {
            name: models.index(member.model) if member and member.model in models else crc32(name.encode())
            for name, member in choosers.items()
        }

    def next_step(self, ended: Mapping[str, Audition]) -> dict[str, list[str]]:
        """Takes note of the step that has ended, and says who is to score which model. Empty after the last."""
        for model, audition in ended.items():
            self.unable |= audition.unable
            for name in audition.state.phase.cohort:
                if (answer := audition.answers.get(name)) and "loss" in answer.metrics:
                    self.losses[name][model] = answer.metrics["loss"]
                else:
                    self.unable |= {name: "it has too few labels to choose a model"} if answer else {}
                    del self.losses[name]
        self._steps += 1
        step: dict[str, list[str]] = {}
        for name in sorted(self.losses) if self._steps <= len(self._models) else ():
            step.setdefault(self._models[(self._homes[name] + self._steps) % len(self._models)], []).append(name)
        return step
