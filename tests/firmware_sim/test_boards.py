"""Board profiles, and the time that they give a task."""

import pytest
from msgspec.structs import replace

from fedge_core.errors import FedgeError
from fedge_core.graph_check import check_graph
from fedge_sim import references
from fedge_sim.boards import BOARDS, BoardProfile, VirtualStopwatch, check_profile_path, load_profile, save_profile
from fedge_sim.costs import Cost, graph_cost

SPEEDS = {"gflops": 10, "small_gbs": 8, "middling_gbs": 4, "large_gbs": 2, "operator_us": 3, "load_us": 500}
BOARD = BoardProfile(name='a "B" é', memory=256, **SPEEDS, call_us=100, task_ms=20, tensor_us=1000, weight_ns=250)


@pytest.mark.parametrize(
    "reference", [references.idle(), references.products(), references.cells(32, 48, 3), references.layers(4096, 2)]
)
def test_the_doctor_counts_its_graphs_as_the_simulator_does(reference):
    check_graph(graph := references.graph_of(reference))
    cost = graph_cost(graph)
    assert (cost.flops, cost.operators) == (reference.flops, len(reference.nodes))
    assert cost.small + cost.middling + cost.large == pytest.approx(reference.touched, rel=0.02)


def test_a_graphs_time_adds_up_its_products_bytes_and_operators():
    assert BOARD.seconds(Cost(1e9, 8e6, 8e6, 8e6, 1000)) == pytest.approx(0.1 + 0.001 + 0.002 + 0.004 + 0.003 + 0.0001)


@pytest.mark.parametrize("times", [1, 10])
def test_a_task_takes_its_graphs_its_coding_and_at_first_its_loading(times):
    program = references.program_of(references.weights(1, 100))  # two subtractions, on 10,100 weights
    step = 3 * 4 * 10_100 / 8e9 + 2 * 3e-6 + 100e-6
    for loading in False, True:
        stopwatch = VirtualStopwatch(BOARD.slower(times), loading)
        for _ in range(5):
            stopwatch.ran(program, "step")
        stopwatch.coded(program, program.plans["train"])
        expected = 5 * step + 0.02 + 2 * 0.001 + 10_100 * 250e-9 + loading * 2 * 500e-6
        assert stopwatch.seconds() == pytest.approx(times * expected)


def test_built_in_boards_are_estimates_and_in_the_order_of_their_cores():
    assert not any(board.measured for board in BOARDS.values())
    cost = graph_cost(references.graph_of(references.cells(32, 48, 3)))
    slowest_first = sorted(BOARDS, key=lambda name: -load_profile(name).seconds(cost))
    assert slowest_first == ["pi-zero-2w", "jetson-nano", "pi-4", "jetson-orin", "pi-5"]


def test_a_profile_is_read_back_also_after_an_editor_on_windows(tmp_path):
    save_profile(board := replace(BOARD, weight_ns=1e-5), path := tmp_path / "board.toml")
    check_profile_path(path)
    assert load_profile(path) == board
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert load_profile(path) == board


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", '"fast"', ""])
def test_a_bad_speed_is_refused(tmp_path, value):
    (path := tmp_path / "board.toml").write_text(BOARD.toml().replace("gflops = 10", f"gflops = {value}"))
    with pytest.raises(FedgeError, match=r"board\.toml is not a board profile"):
        load_profile(path)
