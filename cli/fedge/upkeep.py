"""The part of the Python API that keeps a fleet in service."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedge_coordinator import enrolment
from fedge_coordinator.brokers import mosquitto
from fedge_coordinator.expiry import LIFE, seconds_in
from fedge_coordinator.store import Store
from fedge_core.address import Address

if TYPE_CHECKING:
    from fedge_coordinator.backup import Backup
    from fedge_coordinator.brokers.access import Needs


class Upkeep:
    dir: Path

    def configure_mosquitto(
        self,
        hosts: str | Sequence[str] = (),
        *,
        port: int | None = None,
        bind: str | None = None,
        at: Path | str | None = None,
        cert: Path | str | None = None,
        key: Path | str | None = None,
        ca: Path | str | None = None,
    ) -> Path:
        """Write DIR/mosquitto, and return the path by which Mosquitto finds its configuration."""
        from fedge_coordinator.brokers.mosquitto_files import CONFIG
        from fedge_coordinator.brokers.mosquitto_setup import set_up

        with enrolment.real_fleet(self.dir, create=True) as store:
            broker = set_up(store, [hosts] if isinstance(hosts, str) else hosts, port, bind, at, cert, key, ca)
        return Path(broker.at or (self.dir / mosquitto.FOLDER).resolve(), CONFIG)

    def broker_needs(self, broker: str | None = None, devices: int | None = None) -> "Needs":
        """The topics, rights and rates to ask for. Of `broker` only the prefix matters."""
        from fedge_coordinator.brokers.access import needs

        with enrolment.real_fleet(self.dir, create=True) as store:
            prefix = Address.parse(broker or store.get("broker") or enrolment.DEFAULT_LISTEN).prefix
            return needs(store, prefix, devices)

    def replace(self, name: str, broker: str | None = None, *, expires: str = LIFE) -> str:
        """A token for another board to take a device's place. The old board is shut out."""
        with enrolment.real_fleet(self.dir) as store:
            return enrolment.replace_board(store, name, broker, seconds_in(expires)).text()

    def backup(self, output: Path | str, *, force: bool = False) -> "Backup":
        """Write the fleet to one file, which holds its keys."""
        from fedge_coordinator.backup import back_up

        with Store(self.dir) as store:
            return back_up(store, Path(output), force)

    def restore(self, backup: Path | str, *, force: bool = False) -> "Backup":
        """Put the fleet of a backup in this folder. With `force`, one that is there is set aside."""
        from fedge_coordinator.restore import restore

        return restore(Path(backup), self.dir, force)

    @staticmethod
    def check_backup(backup: Path | str) -> "Backup":
        """Raises unless it could be restored."""
        from fedge_coordinator.restore import check

        return check(Path(backup))
