"""Leaves requests in the store for the coordinator to deliver, and waits for the replies."""

import logging
from collections.abc import Iterable
from math import ceil
from time import monotonic, sleep

from fedge_coordinator.records import Posted
from fedge_coordinator.store import Store
from fedge_core.description import Description
from fedge_core.errors import FedgeError, PeerError, listed, printable
from fedge_core.packing import decode, expand
from fedge_core.requests import MAX_EXPANDED, Describe, Label

log = logging.getLogger(__name__)

WAIT = 60.0  # seconds without a reply, by default, before a command stops waiting
MOST_DESCRIBED = 1000  # devices


def post(store: Store, requests: Iterable[tuple[str, Label | Describe]]) -> range:
    with store.transaction():
        numbers = [store.add_request(*request) for request in requests]
    return range(numbers[0], numbers[-1] + 1)


def replies(store: Store, numbers: range, patience: float) -> list[Posted]:
    """Once no device that is online owes one, or none has come for so many seconds."""
    end, owed = 0.0, None
    while store.attended():
        online = store.online()
        waiting = sum(request.device in online for request in store.requests(numbers, waiting=True))
        if waiting != owed:
            end, owed = monotonic() + patience, waiting
        if not waiting or monotonic() >= end:
            break
        sleep(0.05)
    return store.requests(numbers)


def descriptions(
    store: Store, patience: float, shown: tuple[str, ...] = ()
) -> tuple[dict[str, Description], list[str]]:
    """Of the data on the devices that are online, and what is the matter with the others."""
    if not store.attended():
        raise FedgeError(f"no coordinator is running on {store.folder}; start `fedge coordinator` there, with no job")
    enrolled = [name for name, device in store.devices().items() if not device.revoked]
    if not (online := sorted(store.online())):
        raise FedgeError("no device is online; `fedge enroll` the boards, start their agents, and let them connect")
    asked = online[:: ceil(len(online) / MOST_DESCRIBED)]
    log.info("asking %s %s", listed(asked), f"for the values of {listed(shown)}" if shown else "what data there is")
    numbers = post(store, ((name, Describe(shown)) for name in asked))
    try:
        answered = replies(store, numbers, patience)
    finally:
        store.drop_requests(numbers)

    found, problems = {}, []
    if absent := sorted(set(enrolled).difference(online)):
        problems.append(f"these devices are not online, so the job takes no account of them: {listed(absent)}")
    for request in answered:
        try:
            if not (finding := request.finding) or finding.problem:
                raise PeerError(printable(finding.problem) if finding else "it did not answer in time; see --wait")
            found[request.device] = decode(expand(finding.description, MAX_EXPANDED), Description)
        except PeerError as error:
            problems.append(f"{request.device} is left out: {error}")
    if not found:
        raise FedgeError(f"no device could describe its data; {problems[-1]}")
    return found, problems
