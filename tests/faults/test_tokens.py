"""Revoked devices, and tokens that are spent or expired."""

import time
from contextlib import suppress

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from brokers import HOST, Client, FleetBroker, free_port
from faults.one_topic import NAME, OneTopic
from fedge import FedgeError, Fleet
from fedge.main import app
from fedge_agent.machine import Joined, Refused
from fedge_agent.service import settled_identity
from fedge_agent.state import StateFolder
from fedge_coordinator import expiry, service
from fedge_coordinator.store import Store
from fedge_core.channel import Channel
from fedge_core.envelope import DeviceEnvelope, Kind, kind_of
from fedge_core.errors import PeerError
from fedge_core.messages import Refusal
from fedge_core.release import Bounds
from fedge_core.tokens import Token
from processes import eventually
from rollouts import put_out

DAY, NOW = 86400, 1_800_000_000


def test_a_spent_or_expired_token_and_a_revoked_board_are_refused_and_read_nothing_later(real):
    url, options = real.broker.url, ("--data", real.waves / "d2")
    brief, issued = real.ok("enroll", "late", "--dir=fleet", "--expires=1s", "--broker", url).strip(), time.time()
    coordinator, token = real.fork("coordinator", "--dir=fleet", "--broker", url), real.fleet.enroll("d2", broker=url)
    board = real.start("agent", "--dir=d2", "--join", token, *options)
    eventually(lambda: real.fleet.status().devices[0].state == "online" and time.time() > issued + 1)

    for given, message in (token, "its token is spent"), (brief, "its token has expired"):
        refused = real.run("agent", "--dir", message[-5:], "--join", given, *options)
        assert (refused.returncode, message in refused.stderr) == (1, True)
    assert "late: its token has expired" in real.ok("status", "--dir=fleet")

    real.fleet.revoke("d2")
    assert (board.wait(60), "it has been revoked" in board.output()) == (1, True)
    coordinator.terminate()
    coordinator.wait()
    real.fleet.revoke("late")
    with Client(real.broker.address, "+/down/+") as thief:
        real.agents()
        coordinator, board = real.coordinator(once=False), real.agent("d2")
        assert (board.wait(120), "it has been revoked" in board.output()) == (1, True)
        eventually(lambda: real.fleet.status().state == "done")
    frames = [thief.events.get().payload for _ in range(thief.events.qsize())]
    identity, read = StateFolder(real.folder / "d2").identity(), set()
    for name in "d0", "d1", "d2":
        channel = Channel(DeviceEnvelope(identity.key, name, identity.token.coordinator))
        for frame in frames:
            with suppress(PeerError):
                read.add(type(channel.receive(frame, 0, 1 << 30).message).__name__)
    assert (len(frames) > 2 * 4, read - {"Poll"}) == (True, {Refusal.__name__})


def test_a_board_on_the_fleets_own_mosquitto_hears_why_before_its_login_ends(real, mosquitto_program):
    real.fleet.configure_mosquitto(HOST, port=free_port(), bind=HOST)
    token = real.fleet.enroll("d0")
    with FleetBroker(mosquitto_program, real.fleet) as broker:
        real.fork("coordinator", "--dir=fleet")
        board = real.start("agent", "--dir=d0", "--join", token, "--data", real.waves / "d0")
        eventually(lambda: real.fleet.status().devices[0].state == "online")
        with broker.reloading():
            real.fleet.revoke("d0")
        assert (board.wait(60), "it has been revoked" in board.output()) == (1, True)


@pytest.fixture
def clock(monkeypatch):
    """The coordinator's."""
    shown = [NOW]
    for module in expiry, service:
        monkeypatch.setattr(module, "time", lambda: shown[0])
    return shown


@pytest.mark.parametrize("how", [Fleet.revoke, Fleet.replace])
def test_a_transfer_that_is_under_way_ends_with_the_boards_place(tmp_path, how):
    from rollouts import release_of, threshold

    with OneTopic(tmp_path) as topic:
        topic.boot(joined=False)
        topic.passes = lambda _, frame: kind_of(frame) is not Kind.WANT
        with Store(tmp_path) as store:
            put_out(store, release_of(threshold(0, ballast=100_000)), [NAME], Bounds(), [NAME])
        topic.wait(1)
        want, topic.passes = topic.recorded[-1], lambda direction, _: direction == "up"

        def chunks():
            sent = len(topic.recorded)
            topic.publish([want])
            return sum(kind_of(frame) is Kind.CHUNK for _, frame in topic.recorded[sent:])

        assert chunks() == 8
        how(topic.fleet, NAME)
        assert chunks() == 0


@pytest.mark.parametrize(
    ("readings", "admitted"),
    [
        ([NOW, NOW + 7 * DAY - 1], True),
        ([NOW, NOW + 7 * DAY], False),
        ([NOW, NOW + 8 * DAY, 5], False),  # it stays expired when the clock is lost
        ([NOW, 5], True),
        ([5, NOW, NOW + 6 * DAY], True),  # its week starts when the clock is set
        ([5, NOW, NOW + 8 * DAY], False),
    ],
)
def test_a_token_lasts_a_week_by_the_coordinators_clock(tmp_path, clock, readings, admitted):
    clock[0] = readings[0]
    with OneTopic(tmp_path) as topic:
        for clock[0] in readings:
            topic.wait(61)
        topic.boot(joined=False)
        assert [type(effect) for effect in topic.effects] == [Joined if admitted else Refused]


def test_a_board_that_has_joined_outlasts_its_token(tmp_path, clock):
    with OneTopic(tmp_path) as topic:
        topic.stop(topic.boot(joined=False))
        clock[0] += 1000 * DAY
        topic.restart()
        topic.wait(61)
        agent = topic.boot()
        assert (topic.online, topic.effects, topic.alerts) == (agent, [Joined()], "")


def test_each_command_that_issues_tokens_takes_their_life(tmp_path, clock):
    (tmp_path / "list.csv").write_text("name\nlisted\n")

    def run(*arguments):
        CliRunner().invoke(app, [*map(str, arguments), "--dir", str(tmp_path / "fleet")], catch_exceptions=False)

    for life in "0d", "7", "-1h", "1.5d", "a week", "":
        with pytest.raises(FedgeError, match='such as 30m, 12h or 90d, or "never"'):
            run("enroll", "a", f"--expires={life}")
    assert not (tmp_path / "fleet").exists()
    run("enroll", "usual")
    run("enroll", "lasting", "--expires=never")
    run("enroll", "replaced")
    run("replace", "replaced", "--expires=30m")
    run("enroll", "--from", tmp_path / "list.csv", "--expires=90d")
    with Store(tmp_path / "fleet") as store:
        found = {name: device.expires for name, device in store.devices().items()}
    assert found == {"usual": NOW + 7 * DAY, "lasting": None, "replaced": NOW + 1800, "listed": NOW + 90 * DAY}


def test_a_new_token_brings_a_new_key_which_outlasts_a_crash_before_it_is_accepted(tmp_path):
    fleet, state = Fleet(tmp_path / "fleet"), StateFolder(tmp_path / "state")
    first = settled_identity(state, Token.parse(fleet.enroll(NAME)), str(tmp_path), None)
    state.save_identity(replace(first, joined=True))
    token = Token.parse(fleet.replace(NAME))
    keys = [settled_identity(state, given, None, None).key for given in (token, None, token)]
    assert keys[0] == keys[2] != keys[1] == first.key
