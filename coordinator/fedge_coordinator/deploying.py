"""What `fedge deploy` and `fedge rollback` write in the store, for a running coordinator to find."""

import logging
from collections.abc import Collection, Sequence
from time import time
from typing import Literal

from msgspec import msgpack
from msgspec.structs import replace

from fedge_coordinator import enrolment, fitness
from fedge_coordinator.rollout import RolloutState
from fedge_coordinator.store import Store
from fedge_core import release
from fedge_core.errors import FedgeError, listed
from fedge_core.release import MAX_MANIFEST, MOST_CANARIES, Aim, Bounds, Manifest

log = logging.getLogger(__name__)

Precision = Literal["float32", "int8"]

LATEST = 10**14  # milliseconds; no board's word can push the serials beyond it


def require_ready(store: Store, *, detached: bool) -> None:
    enrolment.refuse_gateway(store)
    if store.get("simulated"):
        raise FedgeError(
            f"{store.folder} holds a simulation, which has no boards to serve a release; "
            "`fedge export` its model, or train on a real fleet"
        )
    if not detached and not store.attended():
        raise FedgeError(
            f"no coordinator is running on {store.folder}, so nothing was done; "
            "start `fedge coordinator` there, or add --detach to have this wait for it"
        )


def require_free(store: Store, canaries: Sequence[str]) -> None:
    if (state := store.rollout()) and state.trial:
        raise FedgeError(f"release {state.number} is still with its canaries; wait, or end that with `fedge rollback`")
    if len(canaries) > MOST_CANARIES:
        raise FedgeError(f"name at most {MOST_CANARIES} canaries")
    for name in canaries:
        if (device := enrolment.device_named(store, name)).revoked or not device.key:
            raise FedgeError(f"{name} cannot be a canary: it has {'been revoked' if device.revoked else 'not joined'}")


def deploy_run(
    store: Store, number: int | None, precision: Precision, bounds: Bounds, canaries: Sequence[str]
) -> RolloutState:
    run, blobs = fitness.exportable(store, number, int8=precision == "int8")
    log.info("exporting run %d in %s", run.number, precision)

    from fedge_coordinator.exporting import with_kit  # loads torch
    from fedge_coordinator.lineage import stored_model
    from fedge_coordinator.releasing import packed
    from fedge_core.plan import unpack_program

    program = unpack_program(blobs["program"])
    data = program.backbone.data if program.backbone else run.job.data
    model, kit = with_kit(run, blobs, precision, store.folder / "graphs")
    made = packed(model, precision, run, data, stored_model(run, program, blobs), kit)
    privacy = run.job.privacy
    scored = None if privacy.secure_aggregation or privacy.per_sample else bounds  # a canary's scores would be its own
    return deploy(store, *made, run.taught, scored, canaries, run.job.evaluation.holdout)


def deploy(
    store: Store,
    manifest: Manifest,
    parts: Sequence[bytes],
    taught: Collection[str],
    bounds: Bounds | None,
    canaries: Sequence[str] = (),
    holdout: Sequence[str] = (),
) -> RolloutState:
    """The release that is served has passed already: deploying it again has the boards that refused it think again."""
    with store.transaction():
        require_free(store, canaries)
        before, known = store.rollout() or RolloutState(), store.releases()
        same = [number for number, signed in known.items() if release.manifest_of(signed).files == manifest.files]
        if not same:
            reported = (standing.number for standing in store.standings().values() if standing.number < 10**6)
            number = max([*known, before.number, *reported]) + 1
            signed = known[number] = release.signed(msgpack.encode(replace(manifest, number=number)), store.get("key"))
            if len(signed) > MAX_MANIFEST // 2:
                raise FedgeError("the model's input takes too much to describe; it cannot be deployed")
            store.add_release(number, [signed, *parts], taught)
        else:
            number = same[0]
        aim = Aim(serial := next_serial(store), number, release.identity(known[number]), bounds)
        state = RolloutState(serial=serial, number=number, serve=before.serve, earlier=before.earlier)
        if before.serve and before.serve.number == number:
            state = replace(state, stage="passed", serve=aim, detail="it had passed its canaries before")
        else:
            group = tuple(dict.fromkeys(canaries))
            state = replace(state, stage="canary", trial=aim, canaries=group, named=bool(group), holdout=tuple(holdout))
        store.set_rollout(state)
    return state


def roll_back(store: Store, to: int | None = None) -> RolloutState:
    """While a release is with its canaries, going back one step is only to end that."""
    with store.transaction():
        before, serial = store.rollout(), next_serial(store)
        if before and before.trial and to is None:
            state = replace(before, serial=serial, stage="stopped", trial=None, detail="`fedge rollback` ended it")
        else:
            to, earlier = _way_back(before, to)
            aim = Aim(serial, to, release.identity(store.releases()[to]) if to else None, None)
            state = RolloutState(serial=serial, stage="rollback", number=to, serve=aim, earlier=earlier)
        store.set_rollout(state)
    return state


def _way_back(state: RolloutState | None, to: int | None) -> tuple[int, tuple[int, ...]]:
    if not state or not state.serve:
        raise FedgeError("no release has passed its canaries, so there is nothing to roll back")
    earlier, served = state.earlier, state.serve.number
    if to is None and not earlier:
        remedy = f"release {served} is the first; --to 0 has the boards serve nothing" if served else "none is served"
        raise FedgeError(f"there is no earlier release: {remedy}")
    if (to := earlier[-1] if to is None else to) in earlier:
        return to, earlier[: earlier.index(to)]
    if to in (0, served):
        return to, earlier
    choices = listed([str(number) for number in reversed(earlier)], len(earlier)) or "none"
    raise FedgeError(
        f"release {to} is not among those to go back to ({choices}); "
        "one that was stopped or rolled back goes out again with `fedge deploy --run`"
    )


def next_serial(store: Store) -> int:
    """By the clock, so that a folder restored from a backup overtakes its boards; and beyond what they have said."""
    reported = max((standing.serial for standing in store.standings().values()), default=0)
    return max(int(1000 * time()), min(reported, LATEST) + 1, (store.rollout() or RolloutState()).serial + 1)
