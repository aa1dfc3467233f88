"""Boards with different architectures: the job says which devices get which model."""

import logging

from fedge_coordinator.records import Device
from fedge_coordinator.several.run import Devices, Online, SeveralRun
from fedge_core.job.several import named_for

log = logging.getLogger(__name__)


class MixedRun(SeveralRun):
    def _model_for(self, device: Device) -> str:
        return self.state.job.model_for(device.name, device.domain)

    def _obstacle(self, devices: Devices, online: Online) -> str:
        state = self.state
        ready = {self._model_for(devices[name]) for name in online if state.job.trains(name, devices[name].domain)}
        if lacking := [name for name in self._strands if name not in ready]:
            return f"waiting for a training device of the model {lacking[0]}"
        for name, entry in state.job.models.items():
            for pattern in entry.devices:
                if not any(named_for({name: (pattern,)}, one.name, one.domain) for one in devices.values()):
                    log.warning(note := f'models.{name}.devices: no device or domain is called "{pattern}"')
                    self._strands[name].state.notes += (note,)
        return ""
