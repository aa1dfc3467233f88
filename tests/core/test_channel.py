"""Two channel ends wired together in memory, with the test as the broker."""

import random
import secrets

import pytest
from nacl.public import PrivateKey
from nacl.signing import SigningKey

from fedge_core.channel import Channel
from fedge_core.connection import MAX_PAYLOAD
from fedge_core.envelope import CoordinatorEnvelope, DeviceEnvelope, Kind, encrypt, kind_of, open_join, shared_key
from fedge_core.errors import FedgeError, PeerError
from fedge_core.messages import Failure, Poll
from fedge_core.tokens import Token, topic

SIGNER, DEVICE = SigningKey.generate(), PrivateKey.generate()
NO_LIMIT = 1 << 30


def coordinator(name="pump"):
    return Channel(CoordinatorEnvelope(SIGNER, name, bytes(DEVICE.public_key)))


def device():
    return Channel(DeviceEnvelope(bytes(DEVICE), "pump", bytes(SIGNER.verify_key)))


def exchange(sender, receiver, first, broker=lambda frames: frames, rounds=10_000):
    """Pass frames to and fro, a second a turn, until a message is whole. Returns it and the frames that came down."""
    down, carried = [first], []
    for now in range(rounds):
        up = receiver.tick(now)
        for frame in down:
            carried.append(frame)
            try:
                arrival = receiver.receive(frame, now, NO_LIMIT)
            except PeerError:
                continue
            if arrival.message:
                return arrival, carried
            up += arrival.replies
        down = broker([chunk for frame in up for chunk in sender.receive(frame, now, 0).replies])
    return None, carried


@pytest.mark.parametrize("size", [0, 100, 16_000, 16_500, 2048 * 31, 3_000_001])
def test_a_message_of_any_size_arrives_whole_in_frames_that_a_broker_takes(size):
    sender, parts = coordinator(), [b"", secrets.token_bytes(size), b"end"]
    arrival, frames = exchange(sender, device(), sender.frame(Poll(), parts))
    assert (arrival.message, arrival.attached) == (Poll(), parts)
    assert max(map(len, frames)) <= MAX_PAYLOAD
    assert sum(map(len, frames)) < size * 1.01 + 400


def test_only_lost_chunks_are_sent_again():
    sender, data, chance = coordinator(), secrets.token_bytes(1_000_000), random.Random(0)

    def lossy(frames):
        return [frame for frame in frames if chance.random() > 0.3]

    arrival, delivered = exchange(sender, device(), sender.frame(Poll(), [data]), lossy)
    assert arrival.attached == [data]
    assert sum(map(len, delivered)) < 1.02 * len(data)


def test_doubled_reordered_and_altered_chunks_do_no_harm():
    sender, data, chance = coordinator(), secrets.token_bytes(300_000), random.Random(1)

    def rough(frames):
        altered = [frame[:-1] + bytes([frame[-1] ^ 1]) for frame in frames[:1]]
        mixed = frames + frames[:2] + altered
        chance.shuffle(mixed)
        return mixed

    assert exchange(sender, device(), sender.frame(Poll(), [data]), rough)[0].attached == [data]


def test_no_more_than_eight_chunks_are_ever_in_flight():
    sender, bursts = coordinator(), []
    exchange(sender, device(), sender.frame(Poll(), [bytes(5_000_000)]), lambda f: bursts.append(len(f)) or f)
    assert max(bursts) == 8


def test_a_transfer_goes_on_from_where_it_was_when_the_sender_restarts():
    data, receiver, first, second = secrets.token_bytes(2_000_000), device(), coordinator(), coordinator()
    _, before = exchange(first, receiver, first.frame(Poll(), [data]), rounds=5)
    arrival, after = exchange(second, receiver, second.frame(Poll(), [data]))
    assert arrival.attached == [data]
    assert sum(map(len, before)) > 500_000
    assert sum(map(len, before + after)) < 1.01 * len(data)


def test_an_offer_past_the_limit_is_refused_before_anything_is_fetched():
    with pytest.raises(PeerError, match="the limit is 50000"):
        coordinator().receive(device().frame(Poll(), [bytes(60_000)]), 0, 50_000)


def test_the_broker_sees_no_plain_text_and_no_repeats():
    sender = coordinator()
    _, frames = exchange(sender, device(), sender.frame(Failure(1, "secret words"), [b"weights" * 9000]))
    short = [sender.frame(Failure(1, "secret words")) for _ in range(2)]
    assert not any(b"secret" in frame or b"weights" in frame for frame in frames + short)
    assert short[0] != short[1]


def test_changing_any_byte_of_a_frame_is_noticed():
    frame = coordinator().frame(Poll())
    for index in range(len(frame)):
        for bad in frame[:index], frame[:index] + bytes([frame[index] ^ 1]) + frame[index + 1 :]:
            with pytest.raises(PeerError):
                device().receive(bad, 0, NO_LIMIT)


def test_a_frame_cannot_be_reflected_or_passed_off_as_another_devices():
    with pytest.raises(PeerError):
        coordinator().receive(coordinator().frame(Poll()), 0, NO_LIMIT)
    with pytest.raises(PeerError):
        coordinator("fan").receive(device().frame(Poll()), 0, NO_LIMIT)


def test_a_stolen_device_key_is_not_enough_to_speak_as_the_coordinator():
    key = shared_key(DEVICE, SIGNER.verify_key.to_curve25519_public_key())
    with pytest.raises(PeerError, match="did not sign"):
        device().receive(encrypt(Kind.SEALED, key, bytes(64) + b"orders", b"downpump"), 0, NO_LIMIT)


def test_only_the_pinned_coordinator_can_read_a_join():
    frame = DeviceEnvelope(bytes(DEVICE), "pump", bytes(SIGNER.verify_key)).seal_join(b"one-time")
    assert open_join(SIGNER, frame).secret == b"one-time"
    with pytest.raises(PeerError):
        open_join(SigningKey.generate(), frame)


def test_a_newer_protocol_says_which_side_to_upgrade():
    with pytest.raises(PeerError, match="upgrade fedge on this side"):
        kind_of(bytes([2 << 2]))


def test_a_token_survives_line_wrapping_but_not_cutting():
    token = Token(bytes(32), "pump", bytes(16), "mqtt://broker")
    text = token.text()
    assert Token.parse(f" {text[:40]}\n{text[40:]}\r\n") == token
    for bad in text[:-3], text[:20] + "x" + text[21:], "", "é":
        with pytest.raises(FedgeError, match="cut short or mistyped"):
            Token.parse(bad)


def test_a_devices_name_stays_one_level_of_a_topic():
    assert topic(bytes(32), "up", "hall 2/#+").split("/")[1:] == ["up", "hall%202%2F%23%2B"]
