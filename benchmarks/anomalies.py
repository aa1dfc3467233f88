"""Anomaly detection: AUROC on CWRU's bearings at a load that never trained, and alarms on simulated machines.

CWRU has no healthy class, so the faults of some sizes stand for normal running, and the others are withheld. Its data
is from Case Western Reserve University's Bearing Data Center. Runs go through the simulator, files through `export`,
and each machine's own threshold through a board's examination of the release.
"""

import logging
import shutil
import wave
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import torch
from msgspec import msgpack
from numpy.lib.stride_tricks import sliding_window_view

import report
from fedge import parse_job
from fedge_agent.data.folder import Files
from fedge_agent.examination import examine
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.prediction import Prediction
from fedge_agent.releases import Held
from fedge_agent.serving.alarms import Debouncer
from fedge_agent.shelf import Shelf
from fedge_agent.updater import Examine
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.releases import fitness
from fedge_coordinator.releases.exporting import with_kit
from fedge_coordinator.releases.releasing import packed
from fedge_coordinator.status import Status, status
from fedge_coordinator.store import Store
from fedge_coordinator.submission import submit
from fedge_core.job.alarms import Alarms
from fedge_core.plan import unpack_program
from fedge_core.release import Aim, Bounds, signed
from fedge_core.runtime import open_session
from fedge_learning import histograms, thresholds
from fedge_learning.tasks.anomaly import THRESHOLD
from fedge_sim.fleet import VirtualFleet
from fedge_sim.simulation import boards_in
from fedge_sim.vibration import CHANNELS, CONDITIONS, RATE, Machine
from summaries import plus_minus

WINDOW, STRIDE = 1024, 512
SIZES = "007", "014", "021"
TRAINING, NEW = 8, 4  # machines
RECORDED, SPELLS, EVENT = 600, (10, 60), 10  # seconds: that each has recorded, at one speed and load, and of a fault
STRENGTHS = 1.0, 0.3
UNDEBOUNCED = Alarms(start=1, end=1)


class Bench:
    """One fleet's folder for all runs, which then share compiled graphs."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._store = folder, Store(folder / "fleet", create=True)

    def run(self, table: dict, data: Path) -> Status:
        job = parse_job(table)
        boards, digest = boards_in(data, job)
        self._number = submit(self._store, job, context=digest)
        VirtualFleet(self._store, boards, OnnxEngine).run(self._number)
        found = status(self._store, self._number)
        assert found.state == "done", found.detail
        return found

    def release(self, boards: list[Path], precision: str = "float32") -> tuple[bytes, list[bytes]]:
        """The last run's file, and what each board would serve."""
        run, blobs = fitness.exportable(self._store, self._number, int8=precision == "int8")
        model, kit = with_kit(run, blobs, precision, self.folder / "graphs")
        values = stored_model(run, unpack_program(blobs["program"]), blobs)
        manifest, parts = packed(model, precision, run, run.job.data, values, kit)
        shelf = Shelf(self.folder / "shelf", False)
        for part in parts:
            shelf.put(part)
        exam = Examine(Aim(1, 1, bytes(32), Bounds()), Held(signed(msgpack.encode(manifest), bytes(32))), None, False)
        fitted = [examine(exam, shelf, Files(board)).own.model for board in boards]
        return model, [shelf.get(own) if own else model for own in fitted]


def scores(model: bytes, x: np.ndarray) -> np.ndarray:
    session = open_session(model)
    parts = (np.ascontiguousarray(x[at : at + 32], np.float32) for at in range(0, len(x), 32))
    return np.concatenate([session.run(["score"], {"x": part})[0][:, 0] for part in parts])


def windows(rows: np.ndarray) -> np.ndarray:
    return sliding_window_view(rows, WINDOW, axis=0)[::STRIDE]


def log_rms(x: np.ndarray) -> np.ndarray:
    return np.log(x.var(2).sum(1)) / 2


def auroc(normal: np.ndarray, anomalous: np.ndarray) -> float:
    return float((anomalous[:, None] > normal).mean())


def bearings(bench: Bench, source: Path, seeds: range, held: str) -> Iterator[report.Row]:
    recordings = {}
    for path in sorted(source.glob("*/*/drive_end.wav")):
        with wave.open(str(path)) as file:
            recordings[path.parts[-3:-1]] = np.frombuffer(file.readframes(file.getnframes()), "<i2")[:, None] / 4000
    loads, faults = (sorted({key[at] for key in recordings}) for at in (0, 1))
    others = [load for load in loads if load != held]

    def lay_out(name: str, normal: list[str], dirt: float, random: np.random.Generator, only: list[str]) -> Path:
        """Training devices have no labels. The share `dirt` of their windows comes from one withheld fault each."""
        shutil.rmtree(folder := bench.folder / name, ignore_errors=True)
        for load in [*only, held]:
            (folder / load).mkdir(parents=True)
            for fault in faults if load == held else normal:
                np.savez(folder / load / fault, x=recordings[load, fault], **({"y": fault} if load == held else {}))
            if count := round(dirt * len(normal) * len(windows(recordings[load, faults[0]]))) * (load != held):
                fault = random.choice([fault for fault in faults if fault not in normal])
                np.savez(folder / load / "a", x=recordings[load, fault][: WINDOW + (count - 1) * STRIDE])
        return folder

    for title, is_normal in ("3 normal, 6 withheld", str.__eq__), ("6 normal, 3 withheld", str.__ne__):
        found = defaultdict(list)
        for seed, size in zip(seeds, SIZES, strict=False):
            normal, random = [fault for fault in faults if is_normal(fault[-3:], size)], np.random.default_rng(seed)
            data = {"task": "anomaly", "channels": ["drive_end"], "window": WINDOW, "normal": normal}
            job = {"name": "cwru", "seed": seed, "data": data, "evaluation": {"holdout": [held]}}
            quick = job | {"export": {"calibrate": False}}
            good, bad = (
                np.concatenate([windows(recordings[held, fault]) for fault in faults if (fault in normal) == wanted])
                for wanted in (True, False)
            )
            folder = lay_out("all", normal, 0, random, others)
            found["AUROC"].append(bench.run(job, folder).holdout["auroc"])
            rounded = bench.release([], "int8")[0]
            found["in int8"].append(auroc(scores(rounded, good), scores(rounded, bad)))

            # The new site fits its threshold to the first 80% of its normal recordings, and is scored on the rest.
            (site := bench.folder / f"site {title} {seed}").mkdir()
            for fault in normal:
                np.savez(site / fault, x=recordings[held, fault][: round(0.8 * len(recordings[held, fault]))])
            later = np.concatenate(
                [windows(recordings[held, f][round(0.8 * len(recordings[held, f])) :]) for f in normal]
            )
            fleets, [own] = bench.release([site])
            for whose, model in ("fleet's", fleets), ("own", own):
                found[f"normal passed, {whose} threshold"].append(np.mean(scores(model, later) <= 1))
                found[f"withheld caught, {whose} threshold"].append(np.mean(scores(model, bad) > 1))

            folder = lay_out("dirty", normal, 0.03, random, others)
            found["3% faults in training"].append(bench.run(quick, folder).holdout["auroc"])
            untrimmed = quick | {"data": data | {"contamination": 0}}
            found["the same, untrimmed"].append(bench.run(untrimmed, folder).holdout["auroc"])
            alone = [bench.run(quick, lay_out("one", normal, 0, random, [load])).holdout["auroc"] for load in others]
            found["a device alone"].append(np.mean(alone))
            seen = np.sort(np.concatenate([log_rms(windows(recordings[load, f])) for load in others for f in normal]))
            found["RMS"].append(auroc(log_rms(good), log_rms(bad)))
            nearest = (np.sort(np.abs(log_rms(x)[:, None] - seen), 1)[:, 9] for x in (good, bad))
            found["RMS, from its 10th nearest"].append(auroc(*nearest))
        for name, values in found.items():
            percents = [100 * float(value) for value in values]
            yield {"classes": title, "figure": name, "percent": plus_minus(percents), "each": percents}


def running(machine: Machine, seconds: int, faults: list[tuple[str, float]], random: np.random.Generator) -> tuple:
    """Healthy spells with these faults among them, evenly spaced; and each fault's first row."""
    parts, starts, rows = [], [], 0
    for number in range(len(faults) + 1):
        until = round(seconds * RATE * min((number + 0.5) / len(faults), 1))
        while rows < until:
            parts.append(machine.record("healthy", min(random.uniform(*SPELLS), (until - rows) / RATE), random))
            rows += len(parts[-1])
        for condition, strength in faults[number : number + 1]:
            starts.append(rows)
            parts.append(machine.record(condition, EVENT, random, strength))
            rows += len(parts[-1])
    return np.concatenate(parts, dtype=np.float32), starts


def tally(flags: np.ndarray, settings: Alarms, events: list[tuple[int, float]], counts: Counter, delays: list) -> None:
    """A fault is caught if an alarm starts at a window that holds some of it. Any other start is a false alarm."""
    found = [Prediction("", 0, anomalous=flag) for flag in flags.tolist()]
    Debouncer().mark(found, settings)
    starts, on = (np.array([each.alarm in states for each in found]) for states in (["start"], ["start", "on"]))
    ends, healthy = np.arange(len(flags)) * STRIDE + WINDOW, np.ones(len(flags), bool)
    for first, strength in events:
        during = (ends > first) & (ends - WINDOW < first + EVENT * RATE)
        healthy &= ~during
        on &= ~np.roll(during, settings.end)  # its alarm lasts that much longer
        counts["events", strength] += 1
        if (hits := ends[during & starts]).size:
            counts["caught", strength] += 1
            delays.append((hits[0] - first) / RATE)
    counts.update(false=int(starts[healthy].sum()), on=int(on[healthy].sum()), healthy=int(healthy.sum()))


def machines(bench: Bench, seeds: range, hours: int, alarms: dict) -> Iterator[report.Row]:
    kinds = [(condition, strength) for strength in STRENGTHS for condition in CONDITIONS[1:]]
    counts, delays = defaultdict(lambda: defaultdict(Counter)), defaultdict(list)
    for seed in seeds:
        random, folder = np.random.default_rng(seed), bench.folder / f"machines{seed}"
        fleet = {folder / f"machine{number:02}": Machine.random(random) for number in range(TRAINING + NEW)}
        data = {"task": "anomaly", "channels": CHANNELS, "rate": RATE, "window": WINDOW, "alarms": alarms}
        holdout = [board.name for board in fleet][TRAINING:]
        job = {"name": "machines", "seed": seed, "data": data, "evaluation": {"holdout": holdout}}
        spec, samples, loudest = parse_job(job).data, {}, {}
        for number, (board, machine) in enumerate(fleet.items()):
            board.mkdir(parents=True)
            # Every other machine has had a fault, which nobody has labelled.
            rows = running(machine, RECORDED, [(("healthy", CONDITIONS[1 + number // 2 % 4])[number % 2], 1)], random)[
                0
            ]
            np.savez(board / "running", x=rows)
            samples[board] = windows(rows)[:1].copy()
            levels = histograms.binned(torch.tensor(10 * np.exp(log_rms(windows(rows))))[:, None]).sum(0)
            loudest[board] = thresholds.fitted(spec, levels, 0 * levels)[THRESHOLD].item() / 10
        bench.run(job | {"export": {"calibrate": False}}, folder)
        model, served = bench.release([*fleet])
        for number, ((board, machine), own) in enumerate(zip(fleet.items(), served, strict=True)):
            scale = (scores(own, samples[board]) / scores(model, samples[board])).item()  # the two differ by no more
            for hour in range(hours):
                faults = [kinds[(number + 3 * hour + at) % len(kinds)] for at in range(3)]
                rows, starts = running(machine, 3600, faults, random)
                events = [(first, strength) for first, (_, strength) in zip(starts, faults, strict=True)]
                score = scores(model, x := windows(rows))
                flagged = {
                    "own": score * scale > 1,
                    "fleet's": score > 1,
                    "RMS, own": log_rms(x) > np.log(loudest[board]),
                }
                for threshold, flags in flagged.items():
                    for debounced, settings in ("yes", spec.alarms), ("no", UNDEBOUNCED):
                        key = "trained" if number < TRAINING else "new", threshold, debounced
                        tally(flags, settings, events, counts[key][seed], delays[key])
    for key, by_seed in counts.items():
        total, week = sum(by_seed.values(), Counter()), 7 * 86400 * RATE / STRIDE
        yield dict(zip(("machines", "threshold", "debounced"), key, strict=True)) | {
            **{f"caught at {s}": f"{total['caught', s]} of {total['events', s]}" for s in STRENGTHS},
            "median delay, s": float(np.median(delays[key] or [np.nan])),
            "healthy hours": total["healthy"] * STRIDE / RATE / 3600,
            "false alarms": total["false"],
            "a machine-week": plus_minus([week * each["false"] / each["healthy"] for each in by_seed.values()]),
            "healthy time in alarm, %": 100 * total["on"] / total["healthy"],
        }


def main() -> None:
    parser = report.parser(__doc__, "a folder that holds cwru/")
    parser.add_argument("--only", choices=["bearings", "machines"])
    parser.add_argument("--held", default="load3")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--hours", type=int, default=3, help="for which each machine is watched")
    parser.add_argument("--deviations", type=float, default=Alarms().deviations)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    seeds, rows = range(args.first_seed, args.first_seed + args.seeds), []
    with TemporaryDirectory() as scratch:
        if args.only != "machines":
            rows += bearings(Bench(Path(scratch, "bearings")), args.data / "cwru", seeds, args.held)
        if args.only != "bearings":
            rows += machines(Bench(Path(scratch, "machines")), seeds, args.hours, {"deviations": args.deviations})
    report.write("anomalies", rows, args.out, cpu_seconds=process_time())


if __name__ == "__main__":
    main()
