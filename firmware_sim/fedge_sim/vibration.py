"""Synthetic vibration of rotating machines, as a three-axis accelerometer on each would record it.

The faults follow the textbook signatures. Each machine has its own speed, resonance, sensor mounting, gain and noise,
which is what makes a machine that never trained a real test. None of it is measured data.
"""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from fedge_core.tensors import Array

RATE = 1000  # samples a second
CHANNELS = ("acc_x", "acc_y", "acc_z")
LABEL = "condition"
CONDITIONS = ("healthy", "imbalance", "misalignment", "looseness", "bearing_fault")

BALL_PASSES = 3.57  # a fault on the outer race is struck this often in each turn
AMPLITUDES = {  # in g at 1, 2, 3... times the shaft's speed: across the shaft, and along it
    "healthy": ((0.10, 0.02), (0.02,)),
    "imbalance": ((0.32, 0.03), (0.03,)),
    "misalignment": ((0.11, 0.15, 0.04), (0.10, 0.10)),
    "looseness": ((0.13, 0.08, 0.08, 0.07, 0.06, 0.05), (0.02,)),
    "bearing_fault": ((0.10, 0.02), (0.02,)),
}


@dataclass(frozen=True)
class Machine:
    speed: float  # turns a second
    resonance: float  # Hz, at which the housing rings when struck
    mounting: Array  # rotation from the machine's axes to the sensor's
    gain: float
    noise: float  # g

    @classmethod
    def random(cls, random: np.random.Generator) -> "Machine":
        # The Cayley transform of a small skew matrix: a tilt of some ten degrees.
        skew = np.cross(np.eye(3), random.normal(0, 0.06, 3))
        mounting = np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew)
        between = random.uniform
        return cls(between(24, 32), between(260, 340), mounting, between(0.8, 1.25), between(0.03, 0.08))

    def record(self, condition: str, seconds: float, random: np.random.Generator, strength: float = 1.0) -> Array:
        """Shape [samples, 3], in g. Like a piezoelectric sensor, it does not feel gravity.

        At a `strength` below 1, a fault has gone only that share of the way from healthy.
        """
        time = np.arange(round(seconds * RATE)) / RATE
        angle = 2 * np.pi * self.speed * random.uniform(0.97, 1.03) * time
        severity = random.uniform(0.8, 1.2)
        motion = np.zeros((len(time), 3))  # along the shaft, across it, and up
        for axis, direction in enumerate((1, 0, 0)):
            pairs = zip_longest(AMPLITUDES[condition][direction], AMPLITUDES["healthy"][direction], fillvalue=0.0)
            for multiple, (faulty, healthy) in enumerate(pairs, 1):
                amplitude = strength * faulty + (1 - strength) * healthy
                motion[:, axis] += severity * amplitude * np.sin(multiple * angle + random.uniform(0, 2 * np.pi))
        if condition == "bearing_fault":
            since = (angle * BALL_PASSES) % (2 * np.pi) / (2 * np.pi * self.speed * BALL_PASSES)
            ringing = 0.4 * strength * severity * np.exp(-since / 0.003) * np.sin(2 * np.pi * self.resonance * since)
            motion += np.outer(ringing, (0.2, 0.6, 1))
        sensed: Array = self.gain * motion @ self.mounting.T + random.normal(0, self.noise, motion.shape)
        return sensed


def write_recording(path: Path, random: np.random.Generator, spells: int = 4, seconds: float = 2.0) -> None:
    """A CSV file of one new machine, which passes through each condition `spells` times."""
    machine = Machine.random(random)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        print(*CHANNELS, LABEL, sep=",", file=file)
        for condition in CONDITIONS * spells:
            np.savetxt(file, machine.record(condition, seconds, random), f"%.3f,%.3f,%.3f,{condition}")
