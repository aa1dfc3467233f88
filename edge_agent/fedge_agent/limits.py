"""Holds the board against its owner's limits, and says how it is."""

from collections.abc import Callable
from datetime import datetime
from math import inf

from fedge_agent.hardware import Battery, Hardware
from fedge_agent.settings import Settings
from fedge_agent.traffic import Traffic
from fedge_core.errors import counted
from fedge_core.messages import Condition
from fedge_core.room import FULL, Shortage

COOLING = 5  # degrees below the limit at which work goes on
RECHARGE = 5  # percentage points above the limit at which it does
AT_WORK, IDLE, BATTERY = 1.0, 10.0, 30.0  # seconds between readings: of the temperature, and of the battery
FIRST_YEAR = 2025  # a clock that shows an earlier one has not been set

HOT = "it is cooling down"


class Limits:
    def __init__(
        self,
        settings: Settings,
        hardware: Hardware,
        traffic: Traffic | None = None,
        counts: Callable[[], dict[str, int]] = dict,
        local_time: Callable[[], datetime] = datetime.now,
        shortage: Shortage | None = None,
    ) -> None:
        self.memory = settings.memory(hardware.memory())
        self.threads = min(settings.threads, hardware.cores())
        self.settings, self._hardware, self._traffic = settings, hardware, traffic
        self._count, self._local_time = counts, local_time
        self._sensed = self._gauged = -inf
        self._counts: dict[str, int] = {}
        self._temperature: float | None = None
        self._battery: Battery | None = None
        self._hot = self._flat = False
        self._shortage = shortage

    def condition(self, now: float, working: bool) -> Condition:
        if now - self._sensed >= (AT_WORK if working or self._hot else IDLE):
            self._sensed, self._counts = now, dict(self._count())
            self._read_temperature()
        if now - self._gauged >= BATTERY:
            self._gauged = now
            self._read_battery()
        left = self._traffic.left() if self._traffic else None
        return Condition(
            memory=self.memory,
            cores=self.threads,
            accelerator="" if self.settings.device == "cpu" else self.settings.device,
            temperature=None if self._temperature is None else round(self._temperature),
            battery=self._battery.percent if self._battery else None,
            resting=FULL if self._shortage and self._shortage.lasts(now) else self._reason(left),
            bytes_left=left,
            counts=self._counts,
            engine=self.settings.engine,
        )

    def disk_is_full(self, now: float) -> None:
        if self._shortage:
            self._shortage.begin(now)

    def summary(self) -> str:
        settings = self.settings
        parts = [counted(self.threads, "thread"), f"{self.memory >> 20} MiB"]
        if settings.hours:
            parts.append(f"hours {settings.hours}")
        if settings.daily_bytes:
            parts.append(f"{settings.daily_bytes / 1e6:g} MB a day")
        if settings.max_temperature:
            unknown = self._hardware.temperature() is None
            parts.append(f"under {settings.max_temperature} C" + " (no sensor found)" * unknown)
        if settings.min_battery:
            parts.append(f"battery from {settings.min_battery}%" + " (none found)" * (not self._hardware.battery()))
        return ", ".join(parts)

    def _read_temperature(self) -> None:
        self._temperature, limit = self._hardware.temperature(), self.settings.max_temperature
        if self._temperature is None or limit is None:
            self._hot = False
        else:
            self._hot = self._temperature > limit - COOLING if self._hot else self._temperature >= limit

    def _read_battery(self) -> None:
        self._battery, limit = self._hardware.battery(), self.settings.min_battery
        if self._battery and self._battery.draining and limit:
            self._flat = self._battery.percent < min(100, limit + RECHARGE * self._flat)
        else:
            self._flat = False

    def _reason(self, left: int | None) -> str:
        """Heat comes last, as the only reason for which work is kept."""
        settings = self.settings
        if left == 0:
            return "its bytes for today are spent"
        if settings.hours:
            if (local := self._local_time()).year < FIRST_YEAR:
                return "it keeps to hours, and its clock is not set"
            if not settings.within_hours(local):
                return f"it is outside its hours, {settings.hours}"
        if self._flat:
            return "its battery is low"
        return HOT if self._hot else ""
