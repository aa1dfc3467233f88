"""What `fedge deploy` and `fedge rollback` write in the store, for a running coordinator to find."""

import logging
from collections.abc import Collection, Mapping, Sequence
from time import time
from typing import Literal, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from fedge_coordinator import enrolment
from fedge_coordinator.records import Device, RunState
from fedge_coordinator.releases import fitness
from fedge_coordinator.releases.rollout import RolloutState
from fedge_coordinator.several.audience import Audience
from fedge_coordinator.several.parts import parts_of, usual_models
from fedge_coordinator.store import Store
from fedge_core import release
from fedge_core.errors import FedgeError, listed
from fedge_core.job.several import MAIN
from fedge_core.release import MAX_MANIFEST, MOST_CANARIES, Aim, Bounds, Manifest

log = logging.getLogger(__name__)

Precision = Literal["float32", "int8"]

LATEST = 10**14  # milliseconds; no board's word can push the serials beyond it


class Made(NamedTuple):
    """A model's release, which has no number yet."""

    manifest: Manifest
    parts: Sequence[bytes]
    taught: Collection[str]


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
    whole, stored = fitness.exportable(store, number, int8=precision == "int8")
    models = parts_of(whole, stored)
    audience = _audience_of(whole, [*models], store.devices()) if whole.models else None
    if audience:
        _require_canaries_for_each(store, audience, canaries)
    log.info("exporting run %d in %s", whole.number, precision)

    from fedge_coordinator.lineage import stored_model
    from fedge_coordinator.releases.exporting import with_kit  # loads torch
    from fedge_coordinator.releases.releasing import packed
    from fedge_core.plan import unpack_program

    made = {}
    for name in audience.releases if audience else models:
        run, blobs = models[name]
        program = unpack_program(blobs["program"])
        data = program.backbone.data if program.backbone else run.job.data
        model, kit = with_kit(run, blobs, precision, store.folder / "graphs")
        made[name] = Made(*packed(model, precision, run, data, stored_model(run, program, blobs), kit), run.taught)
    privacy = whole.job.privacy
    scored = None if privacy.secure_aggregation or privacy.per_sample else bounds  # a canary's scores would be its own
    return deploy_models(store, made, audience, scored, canaries, whole.job.evaluation.holdout)


def _audience_of(whole: RunState, models: Sequence[str], devices: Mapping[str, Device]) -> Audience:
    """Without its releases' hashes. A cluster whose boards have all been revoked could find no canary."""
    if whole.job.models:
        patterns = {name: entry.devices for name, entry in whole.job.models.items()}
        return Audience(releases=dict.fromkeys(models, b""), otherwise=MAIN, patterns=patterns)
    members = {name: one for name, one in whole.members.items() if one.model in models and not devices[name].revoked}
    domains, otherwise = usual_models(replace(whole, members=members))
    chosen = {name: member.model for name, member in members.items()}
    releases = dict.fromkeys(sorted(set(chosen.values())), b"")
    if not releases:
        raise FedgeError(f"every board that run {whole.number} was trained on has been revoked")
    return Audience(releases=releases, otherwise=otherwise, devices=chosen, domains=domains)


def _require_canaries_for_each(store: Store, audience: Audience, canaries: Sequence[str]) -> None:
    if strangers := [name for name in canaries if not audience.knows(name)]:
        raise FedgeError(f"{strangers[0]} cannot be a canary: it has not chosen among this run's models")
    covered = {audience.model_for(name, enrolment.device_named(store, name).domain) for name in canaries}
    if canaries and (bare := [model for model in audience.releases if model not in covered]):
        raise FedgeError(f"name a canary for each model; none has {listed(bare)}, as `fedge status` shows")


def deploy_models(
    store: Store,
    made: Mapping[str, Made],
    audience: Audience | None,
    bounds: Bounds | None,
    canaries: Sequence[str] = (),
    holdout: Sequence[str] = (),
) -> RolloutState:
    """The release that is served has passed already: deploying it again has the boards that refused it think again."""
    with store.transaction():
        require_free(store, canaries)
        _note_choices(store)
        before, files = store.rollout() or RolloutState(), sorted(each.manifest.files for each in made.values())
        known = {number: store.manifests(number) for number in store.releases()}
        same = [
            number for number, own in known.items() if sorted(release.manifest_of(one).files for one in own) == files
        ]
        reported = (standing.number for standing in store.standings().values() if standing.number < 10**6)
        number = same[0] if same else max([*known, before.number, *reported]) + 1
        if not same:
            _add(store, number, made, audience)
        aim = Aim(serial := next_serial(store), number, release.identity(store.releases()[number]), bounds)
        state = RolloutState(serial=serial, number=number, serve=before.serve, earlier=before.earlier)
        if before.serve and before.serve.number == number:
            state = replace(state, stage="passed", serve=aim, detail="it had passed its canaries before")
        else:
            group = tuple(dict.fromkeys(canaries))
            state = replace(state, stage="canary", trial=aim, canaries=group, named=bool(group), holdout=tuple(holdout))
        store.set_rollout(state)
    return state


def _add(store: Store, number: int, made: Mapping[str, Made], audience: Audience | None) -> None:
    releases = {}
    for name, (manifest, parts, taught) in made.items():
        signed = release.signed(msgpack.encode(replace(manifest, number=number)), store.get("key"))
        if len(signed) > MAX_MANIFEST // 2:
            raise FedgeError("the model's input takes too much to describe; it cannot be deployed")
        store.add_release(number, [signed, *parts], taught)
        releases[name] = release.identity(signed)
    if audience:
        store.set_audience(number, replace(audience, releases=releases))


def _note_choices(store: Store) -> None:
    """Boards that chose their model when it reached them will have it back at once, if there is a rollback."""
    serve = state.serve if (state := store.rollout()) else None
    if serve and (audience := store.audience(serve.number)) and not audience.patterns:
        serving = {name: audience.model_of(standing.serving) for name, standing in store.standings().items()}
        chosen = {name: model for name, model in serving.items() if model}
        store.set_audience(serve.number, replace(audience, devices=chosen | audience.devices))


def roll_back(store: Store, to: int | None = None) -> RolloutState:
    """While a release is with its canaries, going back one step is only to end that."""
    with store.transaction():
        _note_choices(store)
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
