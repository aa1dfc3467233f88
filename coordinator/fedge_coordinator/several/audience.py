"""Which board gets which model of a release that has several. They share one number, and go out and back together."""

from collections.abc import Sequence
from math import inf

from msgspec import Struct, field

from fedge_core import verdict
from fedge_core.job.several import named_for
from fedge_core.release import Report

TASTE = 1 << 61  # the serials of trials by which a board chooses start here, beyond any decision's


class Audience(Struct, frozen=True, kw_only=True):
    releases: dict[str, bytes]  # of each model
    otherwise: str
    patterns: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for architectures, as in the job
    devices: dict[str, str] = field(default_factory=dict)  # for clusters: the model that each has chosen
    domains: dict[str, str] = field(default_factory=dict)  # and that most of its devices have

    def model_for(self, device: str, domain: str) -> str:
        usual = self.devices.get(device) or self.domains.get(domain)
        return usual or named_for(self.patterns, device, domain) or self.otherwise

    def knows(self, device: str) -> bool:
        """Or else its model is a guess, on which it can improve if it has labels."""
        return bool(self.patterns) or device in self.devices

    def model_of(self, release: bytes | None) -> str:
        """Empty if it is none of these."""
        return next((model for model, digest in self.releases.items() if digest == release), "")


class Tasting:
    """A board that took no part in the run tries each cluster's model, as a canary would, to find its own."""

    def __init__(self, models: Sequence[str], guess: str, serial: int) -> None:
        """`serial` is that of the decision to serve them."""
        self._untried = [guess, *(model for model in models if model != guess)]
        self._errors = {guess: inf}
        self._first = TASTE + serial * len(models) % TASTE

    @property
    def trial(self) -> tuple[str, int] | None:
        """The model to try, and the serial to try it under. None once it has chosen."""
        return (self._untried[0], self._first + len(self._untried) - 1) if self._untried else None

    @property
    def best(self) -> str:
        return min(self._errors, key=self._errors.__getitem__)

    def heard(self, report: Report | None) -> bool:
        """Returns whether it was of the trial in hand."""
        if not (trial := self.trial) or not report or report.serial != trial[1]:
            return False
        if labelled := [each for each in report.evidence if each.kind != "shadow"]:
            self._errors[trial[0]] = verdict.pooled(labelled).gap.new
        self._untried = self._untried[1:] if labelled or report.verdict == "failed" else []
        return True
