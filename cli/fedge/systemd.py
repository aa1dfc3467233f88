"""One of fedge's services as systemd has it: its unit, its account, its secrets, and what it may see."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from time import monotonic, sleep

from fedge_agent.access import Account
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError
from fedge_core.pulse import check_pulse

# What ProtectHome and PrivateTmp put out of a service's sight.
HIDDEN = tuple(map(Path, ("/home", "/root", "/run/user", "/tmp", "/var/tmp")))
DEVICE_GROUPS = "dialout", "video", "render"
PASSED_ON = re.compile(r"FEDGE_(\w+_PASSWORD|DASHBOARD_TOKEN|LOG_FORMAT)")
STARTING = 90.0  # seconds for a service to become well


class Unit:
    """Under any `root` but /, files are written there, and nothing is started."""

    def __init__(self, role: str, root: Path) -> None:
        self.role, self.name, self._root = role, f"fedge-{role}", root.resolve()
        self.live = self._root == Path("/")
        if os.geteuid():
            raise FedgeError(f"this needs root; run it as: sudo {Path(sys.executable).with_name('fedge')} ...")
        if not self._root.is_dir():
            raise FedgeError(f"there is no folder {root}")
        if self.live and not Path("/run/systemd/system").is_dir():
            raise FedgeError(f"systemd does not run this machine; have its own init start `fedge {role}`")
        self.inside = Path("/var/lib", self.name)  # its folder, as the service sees it
        self.folder = self._root / "var/lib" / self.name
        self._file = self._root / f"etc/systemd/system/{self.name}.service"
        self._drop_in = self._root / f"etc/systemd/system/{self.name}.service.d/install.conf"
        self._environment = self._root / f"etc/fedge/{role}.env"

    def account(self, user: str | None) -> Account:
        """The one that is named, or that an earlier install used, or else a new one of its own."""
        earlier = self._drop_in.exists() and re.search("^User=(.*)", self._drop_in.read_text(), re.MULTILINE)
        user = user or (earlier[1] if earlier else self.name)
        if user == self.name:
            (self._root / "etc").mkdir(exist_ok=True)
            entry = f'u {user} - "fedge {self.role}" /var/cache/{self.name}'
            groups = [f"m {user} {group}" for group in DEVICE_GROUPS if self.role == "agent"]
            _run("systemd-sysusers", f"--root={self._root}", "--inline", entry, *groups)
        if not (found := self._table("passwd").get(user)):
            raise FedgeError(f'there is no user "{user}" in {self._root / "etc/passwd"}')
        if not int(found[2]):
            raise FedgeError("the service must not run as root; leave --user out, or name another")
        devices = DEVICE_GROUPS if self.role == "agent" else ()
        rows = self._table("group").values()
        numbers = tuple(int(row[2]) for row in rows if user in row[3].split(",") or row[0] in devices)
        return Account(user, int(found[2]), int(found[3]), numbers)

    def sight(self, account: Account, needs: Iterable[Path]) -> list[str]:
        """Lines of a unit that let it read these, and fedge itself. Raises if their permissions would not."""
        lines = []
        for path in sorted({each for need in needs for each in (need, need.resolve())} | _software()):
            hidden = any(map(path.is_relative_to, HIDDEN))
            if denied := account.denied(path, mounted=hidden or path != path.resolve()):
                raise FedgeError(
                    f"the service's user, {account.name}, could not read {denied}; let others read it and enter its "
                    "folders (chmod o+rX), or run the service as its owner with --user"
                )
            # With the dash it starts even if this is gone, and says so itself.
            lines.append(f"BindReadOnlyPaths={_quoted(path, '-')}" if hidden else f"RequiresMountsFor={_quoted(path)}")
        return lines

    @contextmanager
    def stopped(self, account: Account) -> Iterator[None]:
        """To change its folder as root. If that fails, a service that was running goes on as it was."""
        running = self.live and not subprocess.run(["systemctl", "is-active", "--quiet", self.name]).returncode
        if self.live and self._file.exists():
            _run("systemctl", "stop", self.name)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        try:
            try:
                yield
            finally:
                _run("chown", "-R", f"+{account.uid}:+{account.gid}", f"{self.folder}/.")
        except BaseException:
            if running:
                _run("systemctl", "start", self.name)
            raise

    def install(self, account: Account, lines: Sequence[str], variables: Mapping[str, str]) -> None:
        """`variables`, and those of this process that are `PASSED_ON`, are added to those that it has."""
        self._set({name: value for name, value in os.environ.items() if PASSED_ON.fullmatch(name)} | dict(variables))
        start = f"ExecStart={_quoted(Path(sys.executable))} -m fedge {self.role} --dir {self.inside} $FEDGE_OPTIONS"
        mounts = [line for line in lines if line.startswith("RequiresMountsFor")]
        service = ["ExecStart=", start, f"User={account.name}", *(line for line in lines if line not in mounts)]
        if self.role == "agent":
            service.append(f"SupplementaryGroups={' '.join(map(str, account.groups))}")
        note = "# Written by `fedge install`, which replaces it. For changes of your own, use `systemctl edit`."
        _write(self._drop_in, "\n".join([note, "[Unit]", *mounts, "", "[Service]", *service, ""]))
        _write(self._file, (files("fedge") / "units" / self._file.name).read_text())
        _run("systemctl", f"--root={self._root}", "enable", self._file.name)
        if self.live:
            _run("systemctl", "daemon-reload")
            _run("systemctl", "restart", self.name)

    def wait_until_well(self) -> None:
        deadline = monotonic() + STARTING
        while True:
            try:
                return check_pulse(self.folder, STARTING)
            except FedgeError as error:
                ended = subprocess.run(["systemctl", "is-active", "--quiet", self.name]).returncode
                if ended or monotonic() > deadline:
                    subprocess.run(["journalctl", "--no-pager", "-o", "cat", "-n", "8", "-u", self.name], stdout=2)
                    raise FedgeError(f"{self.name} is installed, and goes on trying, but {error}") from None
            sleep(0.5)

    def uninstall(self) -> None:
        if not self._file.exists():
            raise FedgeError(f"{self.name} is not installed")
        if self.live:
            _run("systemctl", "stop", self.name)
        _run("systemctl", f"--root={self._root}", "disable", self._file.name)
        for path in self._file, self._drop_in, self._environment:
            path.unlink(missing_ok=True)
        if self.live:
            _run("systemctl", "daemon-reload")

    def _set(self, variables: Mapping[str, str]) -> None:
        lines = self._environment.read_text().splitlines() if self._environment.exists() else []
        lines = [line for line in lines if line.partition("=")[0] not in variables]
        for name, value in variables.items():
            if not value.isprintable():
                raise FedgeError(f"{name} holds a line break or another control character")
            lines.append(name + '="' + re.sub(r'[\\"$`]', r"\\\g<0>", value) + '"')
        _write(self._environment, "".join(f"{line}\n" for line in lines), 0o600)

    def _table(self, name: str) -> dict[str, list[str]]:
        rows = (line.split(":") for line in (self._root / "etc" / name).read_text().splitlines())
        return {row[0]: row for row in rows if len(row) >= 4}


def _software() -> set[Path]:
    """This Python, its environment, and the source folders of an editable install."""
    places = {Path(place) for place in (sys.prefix, sys.base_prefix, *sys.path[1:]) if Path(place).is_dir()}
    places |= {place.resolve() for place in places}
    return {place for place in places if not places & {*place.parents} and not place.is_relative_to("/usr")}


def _quoted(path: Path, prefix: str = "") -> str:
    if not str(path).isprintable() or re.search(r'["\\$]', str(path)):
        raise FedgeError(f'a unit cannot name {str(path)!r}; move it to a path without ", \\, $ or control characters')
    return f'"{prefix}{str(path).replace("%", "%%")}"'


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())
    path.chmod(mode)


def _run(*command: str) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
        raise FedgeError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
