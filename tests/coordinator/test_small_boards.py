"""Whole runs in which some devices have too little memory for the job's own program."""

import sys
from concurrent.futures import Future

import pytest
from msgspec.structs import replace

import toys
from brokers import free_port
from fedge import FedgeError, Fleet
from fedge_agent.onnx_engine import OnnxEngine
from fedge_coordinator.enrolment import require_kind
from fedge_coordinator.programs import workshop
from fedge_coordinator.programs.ladder import Ladder
from fedge_coordinator.programs.preparation import prepare
from fedge_coordinator.programs.variants import Variants
from fedge_coordinator.store import Store
from fedge_core.plan import Form
from fedge_sim.boards import BOARDS
from processes import eventually

# They are in the last layers, so that freezing does not help.
MANY_WEIGHTS = {"model": {"name": "mlp", "args": {"hidden": [8, 8, 8, 8, 512, 1024]}}, "training": {"rounds": 2}}
LARGE_BATCH = {"model": {"args": {"widths": [256]}}, "training": {"rounds": 2, "batch_size": 256}}
HALF, HALVED = Form(narrower={"hidden": [4, 4, 4, 4, 256, 512]}), "narrowed to hidden = [4,4,4,4,256,512]"


def run(folder, *given, **options):
    """Only in a simulated fleet's folder does the clock wait for the compiler."""
    with Store(folder, create=True) as store:
        require_kind(store, simulated=True)
    return toys.run(folder, *given, **options)


def ladder_of(folder, sections):
    state, blobs = prepare(toys.job(**sections), None, folder)
    return Ladder(state.job, blobs, folder)


def mebibytes(folder, sections, form, use="training"):
    """The least in which that form fits."""
    return -(-getattr(ladder_of(folder, sections).program(form).needs["onnx"], use) >> 20)


def with_boards(folder, sections, **memory):
    for name, size in memory.items():
        (folder / f"{name}.toml").write_text(replace(BOARDS["pi-4"], memory=size).toml())
    groups = [{"names": [name], "board": str(folder / f"{name}.toml")} for name in memory]
    return toys.job(**sections, simulation={"groups": groups})


def rows(status):
    return {device.name: (device.variant, device.updates) for device in status.devices}


def test_each_device_gets_the_mildest_variant_that_fits_and_one_that_none_fits_is_told_why(tmp_path, waves):
    half, quarter = (mebibytes(tmp_path, LARGE_BATCH, Form(parts=parts)) for parts in (2, 4))
    status = run(tmp_path, waves, with_boards(tmp_path, LARGE_BATCH, d0=half, d1=quarter, d2=64))
    assert rows(status) == {"d0": ("batches of 128", 2), "d1": ("batches of 64", 2), "d2": ("", 0), "unseen": ("", 0)}
    assert (status.state, status.notes) == ("done", ())

    problem = status.devices[2].problem
    assert problem.startswith("its worker may take 64 MiB, and needs at least ")
    asked = int(problem.partition("at least ")[2].split()[0])
    status = run(tmp_path / "again", waves, with_boards(tmp_path, LARGE_BATCH, d0=asked - 1, d2=asked))
    assert [device.updates for device in status.devices] == [0, 2, 2, 0]


def test_a_held_out_device_too_small_to_train_still_scores_the_whole_model(tmp_path, waves):
    size = mebibytes(tmp_path, LARGE_BATCH, Form(parts=4), "scoring")
    small = run(tmp_path / "small", waves, with_boards(tmp_path, LARGE_BATCH, unseen=size))
    large = run(tmp_path / "large", waves, toys.job(**LARGE_BATCH))
    assert rows(small)["unseen"] == ("batches of 64", 0)
    assert (small.model_sha256, small.holdout) == (large.model_sha256, pytest.approx(large.holdout))


def test_a_form_that_a_method_cannot_use_leaves_the_others(tmp_path):
    sections = LARGE_BATCH | {"model": LARGE_BATCH["model"] | {"engine": "torch"}}
    sections |= {"training": LARGE_BATCH["training"] | {"method": "pretrain"}}
    forms = [rung.form for rung in ladder_of(tmp_path, sections).rungs()]
    assert (Form(parts=2) in forms, any(form.frozen for form in forms)) == (True, False)


def test_a_run_in_which_nobody_trains_the_whole_model_says_so(tmp_path, waves):
    size = mebibytes(tmp_path, MANY_WEIGHTS, HALF)
    status = run(tmp_path, waves, with_boards(tmp_path, MANY_WEIGHTS, d0=size, d1=size, d2=size))
    assert rows(status)["d0"] == (HALVED, 2)
    assert "no device has had the memory to train the whole model" in status.notes[0]


def test_a_resumed_run_keeps_its_variants_and_ends_with_the_same_model(tmp_path, waves, monkeypatch):
    job = with_boards(tmp_path, MANY_WEIGHTS, d0=mebibytes(tmp_path, MANY_WEIGHTS, HALF))
    expected, fleet = run(tmp_path / "straight", waves, job), Fleet(tmp_path)
    assert run(tmp_path, waves, job, watcher=lambda state, _: state.round == 1 and fleet.stop()).stopped
    monkeypatch.delattr(Ladder, "supply")
    resumed = run(tmp_path, waves, job)
    assert (resumed.model_sha256, rows(resumed), resumed.notes) == (expected.model_sha256, rows(expected), ())


def cramped(largest):
    """An engine on which the estimate is wrong: it runs out in training on batches larger than that."""

    class Engine(OnnxEngine):
        def run(self, graph, tensors, noise):
            if graph in ("step", "gather") and len(tensors["batch/y"]) > largest:
                raise MemoryError
            return super().run(graph, tensors, noise)

    return Engine


def test_devices_that_run_out_all_the_same_step_down_within_the_round(tmp_path, waves):
    status = run(tmp_path, waves, toys.job(**LARGE_BATCH), cramped(64))
    for device in status.devices[:3]:
        assert (int(device.variant.removeprefix("batches of ")) <= 64, device.updates, device.lapse) == (True, 2, "")


def test_devices_that_run_out_on_every_variant_say_so(tmp_path, waves):
    status = run(tmp_path, waves, toys.job(training={"batch_size": 64}), cramped(0))
    assert status.state == "failed"
    assert "d0: it ran out of memory, and there is no smaller way to train this model" in status.detail


def test_a_users_model_is_narrowed_only_as_its_job_offers(tmp_path):
    (tmp_path / "net.py").write_text(toys.OWN_MODEL)
    model = {"name": f"{tmp_path}/net.py:Net", "args": {"width": 512}}
    for narrower in [], [{"width": 64}]:
        forms = [
            rung.form
            for rung in ladder_of(
                tmp_path, {"model": model | {"narrower": narrower}, "training": {"batch_size": 256}}
            ).rungs()
        ]
        assert [form.narrower for form in forms if form.narrower and form.parts == 1] == narrower
        assert max(form.parts for form in forms) <= 256 // 8  # for its batch norm


def test_while_a_variant_is_made_others_are_served_and_one_order_does_for_all(tmp_path):
    (state, blobs), orders = prepare(toys.job(**LARGE_BATCH), None, tmp_path), []
    variants = Variants(blobs, lambda _, wish: orders.append((wish, Future())) or orders[-1][1])
    little = variants.main.program.needs["onnx"].training - 1
    assert [variants.fitting(memory, 0) for memory in (little, little - 1, None)] == [None, None, variants.main]
    assert not variants.arrived()
    [(wish, order)] = orders
    order.set_result(made := Ladder(state.job, blobs, tmp_path).supply(wish))
    assert (variants.arrived(), variants.unsaved(), variants.unsaved()) == (True, made, {})
    assert variants.fitting(little - 1, 0).change == "batches of 128"


def test_more_threads_or_the_torch_engine_leave_less_room(tmp_path):
    state, blobs = prepare(toys.job(**LARGE_BATCH), None, tmp_path)
    variants = workshop.variants_of(state, blobs, tmp_path, simulated=True)
    enough = variants.main.program.needs["onnx"].training
    assert [variants.fitting(enough, 0, threads=threads).change for threads in (1, 2)] == ["", "batches of 32"]
    with pytest.raises(FedgeError, match=r"needs at least 3\d\d to train"):
        variants.fitting(enough, 0, engine="torch")


def test_a_compiler_that_dies_costs_only_the_devices_that_need_it(tmp_path, monkeypatch):
    state, blobs = prepare(toys.job(), None, tmp_path)
    monkeypatch.setattr(sys, "executable", "false")
    variants = workshop.variants_of(state, blobs, tmp_path, simulated=False)
    with pytest.raises(
        FedgeError, match="no smaller variant could be made: the compiler's process ended with status 1"
    ):
        while not variants.fitting(1 << 20, 0):
            eventually(variants.arrived)
    assert variants.fitting(None, 0) is variants.main


def test_real_agents_train_under_their_memory_limits_without_running_out(fedge, waves, tmp_path):
    listen, fleet = f"127.0.0.1:{free_port()}", Fleet(tmp_path / "fleet")
    fleet.submit(toys.job(**MANY_WEIGHTS, evaluation={"holdout": []}))
    limits = {"d0": mebibytes(tmp_path, MANY_WEIGHTS, HALF), "d1": mebibytes(tmp_path, MANY_WEIGHTS, Form()), "d2": 128}
    agents = [
        fedge.start(
            "agent",
            "--join",
            fleet.enroll(name, broker=listen),
            "--data",
            waves / name,
            "--dir",
            name,
            f"--memory={limit}",
        )
        for name, limit in limits.items()
    ]
    fedge.ok("coordinator", "--dir=fleet", "--listen", listen, "--once")
    assert rows(fleet.status()) == {"d0": (HALVED, 2), "d1": ("", 2), "d2": ("", 0)}
    assert "d2: its worker may take 128 MiB, and needs at least" in fedge.ok("status", "--dir=fleet")
    assert not any("of memory" in agent.output() for agent in agents)
