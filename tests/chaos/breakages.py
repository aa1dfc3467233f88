"""Ways to break the product, to show that the invariants can fail. Each wraps one method: `real` is the sound one."""

from unittest.mock import patch

from msgspec.structs import replace

from fedge_agent.machine import Agent, Save
from fedge_agent.shelf import Shelf
from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.lineage import Lineage
from fedge_coordinator.machine import Coordinator, Send
from fedge_coordinator.service import Service
from fedge_coordinator.store import Store

BREAKAGES = {}


def wraps(owner, method):
    def register(broken):
        real = getattr(owner, method)
        BREAKAGES[broken.__name__] = lambda: patch.object(owner, method, lambda *args: broken(real, *args))

    return register


@wraps(Ledger, "add")
def one_update_counts_twice(real, ledger, name, *more):
    for _ in range(2 if name == "d1" else 1):
        real(ledger, name, *more)


@wraps(Lineage, "__init__")
def a_restart_loses_the_momentum(real, lineage, *more):
    real(lineage, *more)
    lineage.memory = {}


@wraps(Agent, "work_for")
def a_device_ignores_the_verdict(real, agent, task, attached):
    work, memory = real(agent, task, attached), agent.progress.memories.get(task.series)
    return replace(work, memory=memory.pending) if work and memory and memory.pending else work


@wraps(Service, "_carry_out")
def tasks_leave_before_the_checkpoint(real, service, effects):
    real(service, [effect for effect in effects if isinstance(effect, Send)])
    real(service, [effect for effect in effects if not isinstance(effect, Send)])


@wraps(Agent, "finished")
def results_leave_before_the_commit(real, *args):
    return sorted(real(*args), key=lambda effect: isinstance(effect, Save))


@wraps(Store, "get")
def a_restart_loses_the_serial(real, store, name):
    return 0 if name == "serial" else real(store, name)


@wraps(Agent, "_begin")
def a_lost_result_is_not_sent_again(real, agent, task, *more):
    done = agent.progress.task
    return [] if done and done.serial == task.serial else real(agent, task, *more)


@wraps(Shelf, "keep_only")
def the_shelf_is_never_cleared(real, shelf, digests):
    pass


@wraps(Coordinator, "receive")
def every_frame_is_kept(real, coordinator, name, frame, now):
    vars(coordinator).setdefault("frames", []).append([name, frame, now])
    return real(coordinator, name, frame, now)
