"""Runs a gateway on two real brokers and a real clock."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Event
from time import monotonic

from fedge_agent.service import JOIN_PATIENCE, settled_identity
from fedge_agent.state import StateFolder
from fedge_coordinator import enrolment
from fedge_coordinator.enduring import endure
from fedge_coordinator.serve import on_broker
from fedge_coordinator.store import Store
from fedge_core.address import Address, require_one_broker
from fedge_core.backlog import Backlog
from fedge_core.envelope import ticket
from fedge_core.errors import FedgeError
from fedge_core.link import Connected, Link, Received
from fedge_core.tenancy import require_vacant
from fedge_core.tokens import Token, topic
from fedge_gateway.service import Gateway

log = logging.getLogger(__name__)

UPSTREAM = "upstream"  # the subfolder that holds what an agent's folder would


def run_gateway(
    folder: Path, token: str | None, upstream: str | None, broker: str | None, listen: str | None, stop: Event
) -> None:
    """Serve the site until `stop` is set. What is given is remembered in `folder`, and what is None is read there."""
    joining = Token.parse(token) if token else None
    require_one_broker(broker, listen)
    require_vacant(folder, "each needs a folder of its own")
    joined = (folder / UPSTREAM).is_dir() and StateFolder(folder / UPSTREAM).identity()
    if not joining and not joined:
        raise FedgeError(f"no gateway has joined from {folder}; give --join with a token from `fedge enroll`")

    with Store(folder, create=True) as store, ExitStack() as stack:
        stack.enter_context(store.claim("a gateway"))
        _require_site(store, joining)
        state = StateFolder(folder / UPSTREAM)
        stack.enter_context(state.occupied("a gateway"))
        identity = settled_identity(state, joining, str(folder), upstream)
        name, fleet = identity.token.device, identity.token.coordinator
        store.set("gateway", name)

        if not broker and not listen:
            broker, listen = store.get("site broker"), store.get("site listen")
        server = stack.enter_context(on_broker(store, broker, listen))
        store.set("site broker", Address.parse(broker).url() if broker else "")
        store.set("site listen", listen or "")

        gateway: Gateway | None = None

        backlog = Backlog()

        def on_event(event: Connected | Received) -> None:
            if not isinstance(event, Received) or backlog.admits(event.payload):
                server.call_soon(partial(handle, event))

        def handle(event: Connected | Received, now: float) -> None:
            assert gateway
            if isinstance(event, Received):
                backlog.release(event.payload)
                gateway.receive_upstream(event.payload, now)
            else:
                gateway.connected_upstream(now)

        link = stack.enter_context(Link(Address.parse(identity.broker), name, topic(fleet, "down", name), on_event))
        send_up = partial(link.publish, topic(fleet, "up", name))

        def start() -> Gateway:
            nonlocal gateway
            stored = state.identity()  # it may have joined since
            current = stored if stored and stored.token == identity.token else identity
            gateway = Gateway(store, server.send, state, current, send_up, monotonic())
            return gateway

        log.info("%s is a gateway to the coordinator at %s", name, link.address)
        # Once it has joined, it serves its devices whether or not the coordinator's broker can be reached.
        (at_once := Event()).set()
        link.open(*(None, at_once) if identity.joined else (JOIN_PATIENCE, stop))
        stack.callback(lambda: gateway.leave(monotonic()) if gateway else None)
        endure(store, server, start, stop)


def _require_site(store: Store, token: Token | None) -> None:
    enrolment.require_kind(store, simulated=False)
    own = token and store.devices(token.device).get(token.device)
    if (store.runs() and not store.get("gateway")) or (token and own and own.ticket == ticket(token.secret)):
        raise FedgeError(f"{store.folder} is a coordinator's folder; give the gateway one of its own with --dir")
    for device in store.devices().values():
        if device.domain != device.name and not device.revoked:
            raise FedgeError(f"enrol {device.name} again: {enrolment.SHARED_DOMAIN}")
