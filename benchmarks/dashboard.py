"""What the dashboard costs, in its server and in the browser, as a fleet grows.

Each fleet is made up: the devices and rounds of the run in --data are repeated to that size. It needs Chromium and the
`playwright` package. Times are CPU times, each the median of several.
"""

import gzip
import shutil
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time

from msgspec import json
from msgspec.structs import replace
from playwright.sync_api import Browser, sync_playwright

import report
from fedge import Fleet
from fedge_coordinator.dashboard.view import Viewer
from fedge_coordinator.records import Device
from fedge_coordinator.store import Store

FLAGS = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
PRESS = "[...document.querySelectorAll('button')].find((button) => button.textContent.startsWith('{}')).click()"
TYPE = "const box = document.querySelector('input'); box.value = '{}'; box.dispatchEvent(new Event('input'))"
ACTIONS = {
    "update": ["page.show(JSON.parse(window.sent))"] * 5,
    "sort by name": [PRESS.format("Device")] * 5,
    "search": [TYPE.format(text) for text in ("d", "de", "device-1", "slow", "")],
    "filter": [PRESS.format(name) for name in ("Held out", "All", "Held out", "All", "Held out")],
}


def grown(source: Path, folder: Path, devices: int, rounds: int) -> Path:
    """All of its devices take part in every round, which makes the longest history."""
    with Store(source) as store:
        state, conditions = store.run().state, store.conditions()
        entries = [entry for entry in store.history(state.number) if entry.kind == "train"]
    like = {f"device-{n * 7919 % devices}": name for n, name in enumerate(islice(cycle(state.members), devices))}
    state.members, state.round = {name: state.members[old] for name, old in like.items()}, rounds
    history = (
        replace(
            entry, round=n, seconds=float(n), counted=tuple(like), validation=replace(entry.validation, round=n - 1)
        )
        for n, entry in enumerate(islice(cycle(entry for entry in entries if entry.validation), rounds), 1)
    )
    with Store(folder, create=True, durable=False) as store, store.transaction():
        for name, member in state.members.items():
            store.put_device(Device(name, member.domain, bytes(32), bytes(32)))
        store.set_presence((name, True, conditions.get(old)) for name, old in like.items())
        store.add_run(b"", state, {})
        store.save_run(state, {}, history, members=())
    return folder


def milliseconds(work: Callable[[], object], times: int = 3) -> int:
    def once() -> float:
        began = process_time()
        work()
        return process_time() - began

    return round(1000 * median(once() for _ in range(times)))


def in_server(folder: Path, file: Path) -> report.Row:
    def answer(viewer: Viewer) -> bytes:
        return gzip.compress(json.encode(viewer.fleet(None)), 1)

    following = partial(answer, Viewer(folder))
    return {
        "view, kB": round(len(following()) / 1000),
        "first view, ms": milliseconds(lambda: answer(Viewer(folder))),
        "later views, ms": milliseconds(following),
        "report, ms": milliseconds(partial(Fleet(folder).report, file)),
        "report, kB": round(file.stat().st_size / 1000),
    }


def in_browser(browser: Browser, file: Path) -> report.Row:
    """Of the page's main thread, up to and with the next frame."""
    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def spent() -> float:
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            return next(
                m["value"] for m in session.send("Performance.getMetrics")["metrics"] if m["name"] == "TaskDuration"
            )

        def cost(script: str) -> float:
            before = spent()
            page.evaluate(f"() => {{ {script} }}")
            return spent() - before

        page.goto(file.as_uri())
        page.wait_for_selector("td.name")
        page.evaluate("Promise.all(Chart.shown).then(() => {})")
        row = {"open, ms": round(1000 * spent())}
        page.evaluate("window.sent = JSON.stringify(page.view), 0")
        return row | {f"{name}, ms": round(1000 * median(map(cost, each))) for name, each in ACTIONS.items()}


def main() -> None:
    parser = report.parser(__doc__, "a fleet's folder with a finished run that held a domain out")
    parser.add_argument("--sizes", nargs="+", default=["30x40", "1000x200", "10000x200"], metavar="DEVICESxROUNDS")
    arguments, served, shown = parser.parse_args(), [], []
    with TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for size in arguments.sizes:
            devices, rounds = map(int, size.split("x"))
            folder, file = grown(arguments.data, Path(scratch, size), devices, rounds), Path(scratch, "report.html")
            served.append({"devices": devices, "rounds": rounds} | in_server(folder, file))
            shown.append({"devices": devices} | in_browser(browser, file))
    report.write("dashboard", served + shown, arguments.out)


if __name__ == "__main__":
    main()
