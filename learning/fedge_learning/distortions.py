"""Random changes to raw samples, such as another sensor, mounting or wearer would make. Each sample gets its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import radians
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

LEVER = 2.0  # a rotation turns no more of a sensor's mean than this many times its spread
LOPSIDED = 10  # a triple is not turned if one axis has this many times the spread of another


def triples(channels: Sequence[str]) -> list[tuple[int, int, int]]:
    """The positions of channels whose names differ only in an x, a y and a z, such as acc_x, acc_y and acc_z."""
    places = {name.casefold(): place for place, name in enumerate(channels)}
    found: list[tuple[int, int, int]] = []
    for name in places:
        for at in reversed(range(len(name))):
            x, y, z = (places.get(name[:at] + axis + name[at + 1 :], -1) for axis in "xyz")
            if name[at] == "x" and min(y, z) >= 0 and not {x, y, z} & {place for axes in found for place in axes}:
                found.append((x, y, z))
    return found


def turned(x: Tensor, axes: Sequence[tuple[int, int, int]], degrees: float, mean: Tensor, std: Tensor) -> Tensor:
    """Turns all of a window's triples together, by a normal angle with this deviation about each axis.

    Gravity has to turn too, so the pivot is zero. But a converter's raw counts, say 512 ± 100, have their zero
    elsewhere, so a mean that is far beyond the fleet's spread mostly stays where it is. An axis that is dead, or in
    other units, would be swamped by the other two, so such a triple stays as it is.
    """
    if not (axes and degrees):
        return x
    order = [place for triple in axes for place in triple]
    others = [place for place in range(x.shape[1]) if place not in order]
    mean, std = (value[order].view(-1, 3, 1) for value in (mean, std))
    reach = LEVER * ((std * std).sum(1, keepdim=True) / ((mean * mean).sum(1, keepdim=True) + 1e-30)).sqrt()
    pivot = mean * (1 - reach).clamp(min=0)
    vectors = _channels(x, order).view(len(x), -1, 3, x.shape[2])
    even = std.amax(1, keepdim=True) < LOPSIDED * std.amin(1, keepdim=True)
    moved = torch.where(even, _rotations(x, degrees)[:, None] @ (vectors - pivot) + pivot, vectors).flatten(1, 2)
    joined = torch.cat([moved, _channels(x, others)], 1) if others else moved
    return _channels(joined, [(order + others).index(place) for place in range(x.shape[1])])


def hastened(x: Tensor, speed: float) -> Tensor:
    """Plays a window up to exp(speed) times faster or slower. Beyond its ends it is mirrored."""
    if not speed or (last := x.shape[2] - 1) < 1:
        return x
    places = _stretched(x, 2, _between(x, speed, 1))
    return _read(x, 2, last - (last - places.abs()).abs())


def amplified(x: Tensor, gain: float, channel_gain: float, tilt: float, noise: float) -> Tensor:
    """Changes how a window swings, and leaves its mean, which may be gravity or a temperature."""
    mean = x.mean(2, keepdim=True)
    swing = x - mean
    if tilt:  # a filter of two taps, which raises the low frequencies or the high ones
        tap = _between(x, tilt, 1, 1)
        swing = (swing + tap * torch.cat([swing[:, :, :1], swing[:, :, :-1]], 2)) / (1 + tap * tap).sqrt()
    if noise:
        level = (swing * swing).mean(2, keepdim=True).sqrt() * _between(x, noise, 1, 1)
        swing = swing + level * _between(x, 3**0.5, *x.shape[1:])
    return mean + swing * (_between(x, gain, 1, 1) + _between(x, channel_gain, x.shape[1], 1)).exp()


@dataclass(frozen=True)
class View:
    """A new framing of each image. It is never turned or sheared.

    Places along an axis go from 0 to 1, and the axes are 0, down, and 1, across.
    """

    scale: Tensor  # [batch, 2]: how much of the old image the new one spans; below 0 it is flipped
    shift: Tensor  # [batch, 2]: from the old image's middle to the new one's

    def places(self, axis: int, size: int) -> Tensor:
        """For each of the new image's pixels along an axis, the old one's that it shows: [batch, size], fractional."""
        middle, pixels = (size - 1) / 2, torch.arange(size, device=self.scale.device)
        return (pixels - middle) * self.scale[:, axis, None] + (self.shift[:, axis, None] * size + middle)

    def moved(self, points: Tensor, axis: int) -> Tensor:
        """Where the old image's points, [batch, n], are in the new one."""
        return (points - 0.5 - self.shift[:, axis, None]) / self.scale[:, axis, None] + 0.5


@runtime_checkable
class Spatial(Protocol):
    """A task whose labels say where things are, and so have to move with their image."""

    def reframed(self, labels: Tensor, view: View) -> Tensor: ...


def view_of(x: Tensor, zoom: float, shift: float, flip: bool) -> View:
    """Zooms an image, stretches each of its axes by as much again, and shifts it."""
    scale = (_between(x, zoom, 1) + _between(x, zoom, 2)).exp()
    if flip:
        scale = torch.cat([scale[:, :1], torch.where(_between(x, 1, 1) < 0, -scale[:, 1:], scale[:, 1:])], 1)
    return View(scale, _between(x, shift, 2))


def reframed(x: Tensor, view: View) -> Tensor:
    for axis in 2, 3:
        x = _read(x, axis, view.places(axis - 2, x.shape[axis])) if x.shape[axis] > 1 else x
    return x


def relit(x: Tensor, light: float, colour: float, std: Tensor) -> Tensor:
    """Changes an image's contrast and brightness, and its saturation and white balance."""
    if colour and x.shape[1] == 3:
        grey = x.mean(1, keepdim=True)
        x = grey + (x - grey) * _between(x, 2 * colour, 1, 1, 1).exp() + std * _between(x, colour, 3, 1, 1)
    if not light:
        return x
    mean = x.mean((2, 3), keepdim=True)
    return (x - mean) * _between(x, light, 1, 1, 1).exp() + (mean + std * _between(x, light, 1, 1, 1))


def _between(x: Tensor, reach: float, *shape: int) -> Tensor:
    """For each sample, uniform draws from -reach to reach."""
    return (torch.rand(len(x), *shape, device=x.device) - 0.5) * (2 * reach)


def _rotations(x: Tensor, degrees: float) -> Tensor:
    """By Cayley's formula, from a vector along the axis whose length is the tangent of half the angle."""
    vector = torch.randn(len(x), 3, device=x.device) * (radians(degrees) / 2)
    identity = torch.eye(3, device=x.device)
    skew = (vector @ torch.linalg.cross(identity[None], identity[:, None]).view(3, 9)).view(-1, 3, 3)
    rotations: Tensor = identity + 2 / (1 + (vector * vector).sum(1))[:, None, None] * (skew + skew @ skew)
    return rotations


def _channels(x: Tensor, places: list[int]) -> Tensor:
    return x if places == list(range(x.shape[1])) else x[:, places]


def _stretched(x: Tensor, axis: int, logarithm: Tensor) -> Tensor:
    """The places along an axis, [batch, length], spread about its middle."""
    middle = (x.shape[axis] - 1) / 2
    return (torch.arange(x.shape[axis], device=x.device) - middle) * logarithm.exp() + middle


def _read(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """The values at fractional places along an axis, by linear interpolation. Beyond an end, that end's."""
    last, shape = x.shape[axis] - 1, [size if at in (0, axis) else 1 for at, size in enumerate(x.shape)]
    places = places.clamp(0, last).view(shape)
    below = places.floor().clamp(max=last - 1)
    low, high = (x.gather(axis, index.long().expand_as(x)) for index in (below, below + 1))
    return low + (places - below) * (high - low)
