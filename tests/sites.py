"""A coordinator, gateways and agents in one process, on a virtual clock and on links that a test can spoil."""

import secrets
from contextlib import ExitStack
from functools import cache, partial
from heapq import heappop, heappush
from itertools import count
from math import inf

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from fedge import Fleet
from fedge_agent import machine
from fedge_agent.data.folder import Files
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.runner import Runner
from fedge_agent.state import Identity, StateFolder
from fedge_coordinator.enrolment import enroll
from fedge_coordinator.service import Service
from fedge_coordinator.store import Store
from fedge_coordinator.submission import submit
from fedge_core.messages import Condition
from fedge_gateway.service import Gateway

TOP = "coordinator"
_files = cache(Files)


class Steps:
    """A stopwatch for which only graphs take time."""

    def __init__(self, each):
        self._each, self._seconds = each, 0.0

    def ran(self, *_):
        self._seconds += self._each

    def met(self, *_):
        pass

    def coded(self, *_):
        pass

    def seconds(self):
        return self._seconds


class Sites(ExitStack):
    """`tree` gives each of the coordinator's devices the names of its own, if it is a gateway, or else a domain."""

    def __init__(self, folder, data, tree):
        super().__init__()
        self.enter_context(threadpool_limits(1, "blas"))  # as on a real agent, gateway and coordinator
        self.folder, self.data, self.now = folder, data, 0.0
        self.link = lambda sender, receiver, frame: [0.01]  # the seconds after which each copy of a frame arrives
        self.spoil = lambda work, outcome: outcome  # None for work that never ends
        self.graph_seconds = {}
        self.works = []
        self.nodes, self._parents, self._folders, self._stores = {}, {}, {}, {TOP: self._store(TOP)}
        self._events, self._order = [], count()
        self.consenting = set()
        self._runners = {consent: Runner(OnnxEngine(), consent=consent) for consent in (False, True)}
        self.nodes[TOP] = Service(self._stores[TOP], partial(self._send, TOP))
        for name, below in tree.items():
            if isinstance(below, str):
                self.enrol(name, TOP, below)
                continue
            self._stores[name] = self._store(name)
            for device in below:
                self.enrol(device, name)
            self.enrol(name, TOP)

    def fleet(self, name=TOP):
        return Fleet(self.folder / name)

    def shelf(self, name):
        return self._folders[name].shelf

    def trained(self, name=TOP):
        return [entry for entry in self.fleet(name).history() if entry.kind == "train"]

    def enrol(self, name, parent, domain=None):
        self._parents[name], self._folders[name] = parent, StateFolder(self.folder / f"{name}.state")
        with Store(self.folder / parent) as store:  # as another command would, so that a running service notices
            token = enroll(store, name, domain)
        self._folders[name].save_identity(Identity(token=token, key=secrets.token_bytes(32), broker="", data=""))
        self.start(name)

    def start(self, name, condition=None):
        """As a new process would, from what is on its disk."""
        if name == TOP:
            self.nodes[TOP] = Service(self._stores[TOP], partial(self._send, TOP))
            self.nodes[TOP].connected(self.now)
            return
        folder = self._folders[name]
        if name in self._stores:
            up = partial(self._send, name, self._parents[name])
            store, down = self._stores[name], partial(self._send, name)
            self.nodes[name] = Gateway(store, down, folder, folder.identity(), up, self.now, partial(Steps, 0))
            self.nodes[name].connected(self.now)
        else:
            agent = self.nodes[name] = machine.Agent(folder.identity(), folder.progress())
            agent.report(condition or Condition(), self.now)
            self._act(name, agent.connected(self.now))

    def kill(self, name):
        del self.nodes[name]

    def later(self, seconds, call, *values):
        heappush(self._events, (self.now + seconds, next(self._order), partial(call, *values)))

    def submit(self, job):
        with Store(self.folder / TOP) as store:
            self._number = submit(store, job)
        self.nodes[TOP].connected(self.now)

    def run(self, job=None, until=None):
        if job:
            self.submit(job)
        limit, ticked = self.now + 20_000, -inf
        while not (until() if until else self._number not in self.nodes[TOP].queue):
            assert self.now < limit, self.fleet().status()
            due = max(min(node.wake_at for node in self.nodes.values()), self.now, ticked + 1e-3)
            if self._events and self._events[0][0] <= due:
                self.now, _, event = heappop(self._events)
                event()
                continue
            self.now = ticked = due
            for name, node in list(self.nodes.items()):
                if node.wake_at <= due:
                    self._act(name, node.tick(due) or ())
        return self.fleet().status()

    def _store(self, name):
        store = self.enter_context(Store(self.folder / name, create=True))
        store._db.execute("PRAGMA synchronous = OFF")
        return store

    def _send(self, sender, receiver, frame):
        for delay in self.link(sender, receiver, frame):
            self.later(delay, self._deliver, sender, receiver, frame)

    def _deliver(self, sender, receiver, frame):
        if not (node := self.nodes.get(receiver)):
            return
        if self._parents.get(sender) == receiver:
            node.receive(sender, frame, self.now)
        elif receiver in self._stores:
            node.receive_upstream(frame, self.now)
        else:
            self._act(receiver, node.receive(frame, self.now))

    def _act(self, name, effects):
        folder = self._folders.get(name)
        for effect in effects:
            match effect:
                case machine.Send(frame):
                    self._send(name, self._parents[name], frame)
                case machine.Joined():
                    folder.save_identity(replace(folder.identity(), joined=True))
                case machine.Save(progress, part):
                    folder.save_progress(progress, part)
                case machine.Start(work):
                    self.works.append(work)
                    stopwatch = Steps(self.graph_seconds.get(name, 0.02))
                    runner = self._runners[name in self.consenting]
                    outcome = runner.run(work, folder.shelf, _files(self.data / name), stopwatch)
                    if outcome := self.spoil(work, outcome):
                        self.later(stopwatch.seconds(), self._finish, name, self.nodes[name], work, outcome)

    def _finish(self, name, agent, work, outcome):
        if self.nodes.get(name) is agent and work is next(w for w in reversed(self.works) if w.device == name):
            self._act(name, agent.finished(outcome, self.now))
