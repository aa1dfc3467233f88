"""Sets up an agent, a gateway or a coordinator as a service. Each call returns the lines that say what came of it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from fedge.engines import worker_module
from fedge.systemd import HIDDEN, Unit
from fedge_agent import demands, origins
from fedge_agent.joining import join
from fedge_agent.service import settled_identity
from fedge_agent.serving.destination import STDOUT, Destination
from fedge_agent.settings import changed
from fedge_agent.state import Identity, StateFolder
from fedge_coordinator.dashboard.access import PLACE_VARIABLE, parse_place
from fedge_coordinator.store import Store
from fedge_core.address import PASSWORD_VARIABLE, TLS_FILES, Address, parse_listen, require_one_broker
from fedge_core.disk import write_atomically
from fedge_core.errors import BrokerError, FedgeError
from fedge_core.tokens import Token


def install_agent(
    unit: Unit,
    user: str | None,
    wait: float,
    token: str | None,
    data: str | None,
    broker: str | None,
    options: Mapping[str, Any],
) -> Iterator[str]:
    joining, stored = _known(unit, unit.folder, token)
    if not (data := data or (stored.data if stored else None)):
        raise FedgeError("give --data with the file, folder, sensor or camera that has this device's samples")
    data, settings = origins.resolved(data), demands.chosen(unit.folder, options)
    worker_module(settings)
    account = unit.account(user)
    if (port := origins.port(data)) and port.is_char_device() and account.denied(port, write=True):
        account = replace(account, groups=(*account.groups, *filter(None, [port.stat().st_gid])))
        if account.denied(port, write=True):
            raise FedgeError(f"only root may use {port}; have a udev rule give it to the group dialout")
    # A model may import the files beside it. A whole home is never shown for that.
    code = [Path(file) for file in (settings.model, settings.method) if file]
    code += [file.parent for file in code if not {file.parent, file.parent.parent} & {*HIDDEN, Path("/")}]
    lines = unit.sight(account, [*origins.files(data), *code])
    with unit.stopped(account):
        if not stored:  # so that no failure leaves a device without its owner's limits
            demands.adopt(StateFolder(unit.folder), settings)
        said, joined = _settle(unit, StateFolder(unit.folder), joining, data, broker, wait)
        if settings.predictions not in (None, STDOUT):
            place = Destination.parse(str(settings.predictions))
            place = replace(place, address=_with_own_files(unit, place.address, "predictions"))
            settings = changed(settings, {"predictions": place.url()})
        demands.adopt(StateFolder(unit.folder), settings)
    yield said
    unit.install(account, lines, {})
    yield from _outcome(unit, joined and wait > 0)


def install_gateway(
    unit: Unit,
    user: str | None,
    wait: float,
    token: str | None,
    upstream: str | None,
    broker: str | None,
    listen: str | None,
) -> Iterator[str]:
    from fedge_gateway.serve import UPSTREAM

    _check_place(broker, listen)
    joining, _ = _known(unit, unit.folder / UPSTREAM, token)
    account = unit.account(user)
    lines = unit.sight(account, [])
    with unit.stopped(account), Store(unit.folder, create=True) as store:
        said, _ = _settle(unit, StateFolder(unit.folder / UPSTREAM), joining, str(unit.folder), upstream, wait)
        if broker or listen:
            store.set("site broker", _with_own_files(unit, Address.parse(broker), "site").url() if broker else "")
            store.set("site listen", listen or "")
    yield said
    unit.install(account, lines, {})
    yield from _outcome(unit, wait > 0)


def install_coordinator(
    unit: Unit, user: str | None, broker: str | None, listen: str | None, dashboard: str | None
) -> Iterator[str]:
    import_module("fedge_coordinator.serve")  # which fails without the coordinator's extra
    _check_place(broker, listen)
    if dashboard:
        parse_place(dashboard)
    account = unit.account(user)
    lines, variables = unit.sight(account, []), {}
    with unit.stopped(account):
        if broker:
            address = _with_own_files(unit, Address.parse(broker), "broker")
            variables = {PASSWORD_VARIABLE: address.password} if address.password else {}
            variables["FEDGE_OPTIONS"] = f"--broker={replace(address, password=None).url()}"
        elif listen:
            variables["FEDGE_OPTIONS"] = f"--listen={listen.strip()}"
    if dashboard is not None:
        variables[PLACE_VARIABLE] = dashboard.strip()
    unit.install(account, lines, variables)
    yield from _outcome(unit, True)
    yield f"give other commands --dir {unit.inside}, and run them as {account.name}"


def _check_place(broker: str | None, listen: str | None) -> None:
    require_one_broker(broker, listen)
    if broker:
        Address.parse(broker)
    if listen:
        parse_listen(listen)


def _known(unit: Unit, folder: Path, token: str | None) -> tuple[Token | None, Identity | None]:
    stored = StateFolder(folder).identity() if folder.is_dir() else None
    if not token and not stored:
        raise FedgeError(f"no {unit.role} has joined from {unit.folder}; give --join with a token from `fedge enroll`")
    return Token.parse(token) if token else None, stored


def _settle(
    unit: Unit, state: StateFolder, token: Token | None, data: str, broker: str | None, wait: float
) -> tuple[str, bool]:
    """What there is to say, and whether it has joined."""
    identity = settled_identity(state, token, data, broker)
    name, joined = identity.token.device, identity.joined
    if not joined and wait:
        try:
            joined = join(state, identity, wait)
        except BrokerError as error:
            raise FedgeError(f"{error}; to install now and join later, add --wait 0") from None
    if (stored := state.identity()) and stored.token != identity.token:
        raise FedgeError(f"{name} keeps its old token, because its coordinator has not accepted the new one")
    settled_identity(state, None, None, _with_own_files(unit, Address.parse(identity.broker), "broker").url())
    return f"{name} has joined its fleet" if joined else f"{name} will join once its coordinator answers", joined


def _with_own_files(unit: Unit, address: Address, label: str) -> Address:
    """Certificates and keys are copied into the service's folder, since it could not read a private key elsewhere."""
    for kind in TLS_FILES:
        if (file := getattr(address, kind)) and not Path(file).is_relative_to(unit.inside):
            write_atomically(unit.folder / (name := f"{label}-{kind}.pem"), Path(file).read_bytes())
            copy: dict[str, Any] = {kind: str(unit.inside / name)}
            address = replace(address, **copy)
    return address


def _outcome(unit: Unit, check: bool) -> Iterator[str]:
    if not unit.live:
        yield f"{unit.name} is installed, and starts when that system boots"
        return
    if check:
        unit.wait_until_well()
    yield f"{unit.name} is {'running' if check else 'started'}, and starts at boot; its log: journalctl -fu {unit.name}"
