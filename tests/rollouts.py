"""Boards that take releases, on a virtual clock, and models whose answers can be worked out by hand."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fedge_agent import machine
from fedge_agent.data.folder import Files
from fedge_agent.examination import examine
from fedge_agent.releases import Releases, current
from fedge_agent.updater import Commit, Examine, Keep, Updater
from fedge_coordinator.releases import deploying
from fedge_coordinator.releases.releasing import packed
from fedge_coordinator.store import Store
from fedge_core.job import Data, Evaluation, Job
from fedge_core.messages import Condition
from fedge_core.release import Bounds
from sites import TOP, Sites

TABLE = Data(kind="table", channels=("x",), classes=("low", "high"))
SCALES = {"input/mean": np.zeros(1), "input/std": np.ones(1), "input/target/std": np.ones(1)}


def write_table(folder, rows=400, border=0.0, labelled=True):
    """x is evenly spread from -1 to 1, in a shuffled order, and is "high" above the border."""
    folder.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(rows).permutation((np.arange(rows) + 0.5) * 2 / rows - 1)
    lines = (f"{x},{x},{('high' if x > border else 'low') * labelled}" for x in values)
    (folder / "table.csv").write_text("x,twin,label\n" + "\n".join(lines) + "\n")
    return folder


def linear(weights, biases, ballast=0, last="Softmax"):
    """`ballast` is bytes that do not compress."""
    tensors = {"w": np.float32(weights), "b": np.float32(biases)}
    tensors["ballast"] = np.random.default_rng(0).integers(256, size=ballast, dtype=np.uint8)
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w", "b"], ["y"]), helper.make_node(last, ["y"], ["answer"])],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", len(weights)])],
        [helper.make_tensor_value_info("answer", TensorProto.FLOAT, ["batch", len(biases)])],
        [numpy_helper.from_array(value, name) for name, value in tensors.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def threshold(border, ballast=0):
    """Says "high" above the border. On `write_table`'s rows it is wrong for half the distance between the borders."""
    return linear([[-1, 1]], [border, -border], ballast)


def release_of(model, data=TABLE, validation=0.2):
    run = SimpleNamespace(
        number=1, round=1, job=Job(name="job", data=data, evaluation=Evaluation(validation=validation))
    )
    return packed(model, "float32", run, data, SCALES)


def put_out(store, release, taught, bounds, canaries=(), holdout=()):
    return deploying.deploy_models(store, {"": deploying.Made(*release, taught)}, None, bounds, canaries, holdout)


class Boards(Sites):
    def __init__(self, folder, data, tree):
        self.examined, self.received, self.mute = [], Counter(), set()
        self.switches = []  # each board and the release that it committed to serving, in order
        self.before_step = lambda name, step: None
        super().__init__(folder, data, tree)
        self.wait(8)

    def start(self, name, condition=None):
        if name == TOP or name in self._stores:
            return super().start(name)
        folder = self._folders[name]
        releases = self.releases(name)
        updater = Updater(folder.identity().token.coordinator, held := releases.holdings(), releases.fetched(held))
        agent = self.nodes[name] = machine.Agent(folder.identity(), folder.progress(), updater=updater)
        return self._act(name, [*agent.report(condition or Condition(), self.now), *agent.connected(self.now)])

    def _store(self, name):
        self.enter_context((store := super()._store(name)).claim())
        return store

    def releases(self, name):
        return Releases(self._folders[name].path, self._folders[name].identity().token.coordinator)

    def report(self, name, **condition):
        self._act(name, self.nodes[name].report(Condition(**condition), self.now))

    def serving(self):
        """By each board's own disk."""
        boards = (name for name in self._folders if name not in self._stores)
        return {name: (current(self._folders[name].path) or [0])[0] for name in boards}

    def deploy(self, model, canaries=(), data=TABLE, wait=True, taught=None, holdout=(), **bounds):
        with Store(self.folder / TOP) as store:
            taught = self._folders if taught is None else taught
            put_out(store, release_of(model, data), taught, Bounds(**bounds), canaries, holdout)
        return self.settle() if wait else None

    def roll_back(self, to=None):
        with Store(self.folder / TOP) as store:
            deploying.roll_back(store, to)
        return self.settle()

    def settle(self):
        self.nodes[TOP].tick(self.now)
        end = self.now + 2000
        while not (found := self.wait(2)).over:
            assert self.now < end, found
        return found

    def wait(self, seconds):
        over = []
        self.later(seconds, over.append, True)
        return self.run(until=lambda: over).rollout

    def _deliver(self, sender, receiver, frame):
        self.received[receiver] += len(frame)
        super()._deliver(sender, receiver, frame)

    def _act(self, name, effects):
        for effect in effects:
            self.before_step(name, effect)
            if name not in self.nodes:
                return
            match effect:
                case Keep(part):
                    self.releases(name).shelf.put(part, replaceable=True)
                case Commit(holdings, tidy):
                    self.releases(name).commit(holdings)
                    self.switches.append((name, holdings.serving.manifest.number if holdings.serving else 0))
                    if tidy:
                        self.releases(name).tidy(holdings)
                case Examine() if name not in self.mute:
                    self.examined.append((name, effect.aim.number))
                    found = examine(effect, self.releases(name).shelf, Files(self.data / name))
                    self.later(1, self._examined, name, self.nodes[name], found)
                case _:
                    super()._act(name, [effect])

    def _examined(self, name, agent, found):
        if self.nodes.get(name) is agent:
            self._act(name, agent.examined(found))
