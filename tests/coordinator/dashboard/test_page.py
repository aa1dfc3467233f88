"""The page itself, in Chromium."""

import pytest

import staged
from browsers import chromium, tab
from fedge import Fleet
from fedge_coordinator.continual import record
from fedge_coordinator.dashboard.access import TOKEN_VARIABLE
from fedge_coordinator.store import Store
from fedge_core.messages import Condition
from fedge_core.serving import Drift, Serving
from processes import eventually
from staged import NASTY, member


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


def answers(page):
    return page.locator(".answer strong").all_inner_texts()


def tooltip(page, chart, across, down):
    """Charts are drawn some time after the page is."""
    canvas = page.get_by_role("img", name=chart)
    canvas.scroll_into_view_if_needed()
    page.mouse.move(0, 0)
    for _ in range(500):
        box = canvas.bounding_box()
        page.mouse.move(box["x"] + across * box["width"], box["y"] + down)
        if text := page.locator("#tip").evaluate("(tip) => !tip.hidden && tip.innerText"):
            return text.split("\n\n")
        page.mouse.move(0, 0)
        page.wait_for_timeout(50)
    raise AssertionError("no tooltip came")


def test_a_report_answers_the_five_questions_fetches_nothing_and_shows_names_as_text(browser, tmp_path):
    members = {NASTY: member(transit=9), "b": member(), "__proto__": member(problem=NASTY)}
    staged.fleet(tmp_path, members, name=NASTY, classes=("a", NASTY), holdout=("__proto__", NASTY))
    staged.rounds(tmp_path, 3)
    staged.finish(tmp_path, failure=NASTY)
    staged.deploy(tmp_path, {NASTY: 1, "b": 2})
    report = Fleet(tmp_path).report(tmp_path / "report.html")
    assert report.stat().st_size < 700_000
    with tab(browser) as page:
        page.goto(report.as_uri())
        assert page.locator("h1").inner_text() == NASTY
        assert answers(page) == ["75.0% accuracy", "75.0% accuracy", "2 of 3 devices", "900\xa0B", "Release 2"]
        for place in ".banner", ".answers", ".bars", ".matrix", ".lanes", ".list":
            assert NASTY in page.locator(place).inner_text()
        assert page.locator(".matrix td").all_inner_texts() == ["60", "40", "10", "90"]
        name, _, *stages = tooltip(page, "Each device's download", 0.5, 9)
        assert [name, *stages] == [NASTY, "Download\n1 s", "Training\n6 s", "Upload\n2 s"]
        page.get_by_role("button", name="Time").first.click()
        assert tooltip(page, "Scores over the run", 0.37, 100)[:3] == ["Round 1", "Validation\n66.7%", "Time\n10 s"]

        page.set_viewport_size({"width": 600, "height": 700})
        remarks = page.locator(".devices td.words").first.bounding_box()
        assert remarks["x"] + remarks["width"] <= 600

        page.emulate_media(color_scheme="dark")
        page.set_viewport_size({"width": 360, "height": 700})
        eventually(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)
        assert (page.locator("img").count(), page.evaluate("window.hit"), page.asked) == (0, None, [report.as_uri()])


def test_the_pages_policy_stops_any_script_but_its_own(browser, tmp_path):
    report = Fleet(staged.fleet(tmp_path, {})).report(tmp_path / "report.html")
    report.write_text(report.read_text().replace("<main", "<script>window.hit = 1</script><main"))
    with browser.new_page() as page:
        page.goto(report.as_uri())
        assert (page.locator("h1").inner_text(), page.evaluate("window.hit")) == ("staged", None)


def test_alarms_and_a_standing_job_are_at_the_top(browser, tmp_path):
    with Store(staged.fleet(tmp_path, {"pump": member(), "fan": member()})) as store:
        store.set_presence([("pump", True, Condition(serving=Serving(1, drift=Drift(100, 40, 2.0, alarms=1))))])
        settings = store.run().state.job.continual
        record.save(store, record.Cycles(name="line", digest=b"", settings=settings, runs=[1], verdict="it is kept"))
    with tab(browser) as page:
        page.goto(Fleet(tmp_path).report(tmp_path / "report.html").as_uri())
        page.wait_for_selector("h1")
        alarm, _, standing = page.locator(".banner").all_inner_texts()
        assert (alarm, standing[:17], standing[-10:]) == ("Alarm on pump", "Standing job line", "it is kept")


def test_ten_thousand_devices_are_searched_sorted_and_filtered_a_page_at_a_time(browser, tmp_path):
    odd = {"pump77": member(transit=9), "pump9001": member(transit=20), "pump5000": member(problem="its disk is full")}
    staged.fleet(tmp_path, {f"pump{number}": member() for number in range(10_000)} | odd)
    with tab(browser) as page:
        page.goto(Fleet(tmp_path).report(tmp_path / "report.html").as_uri())
        names, count = page.locator("td.name"), page.get_by_role("status")
        assert count.inner_text() == "1\u201320 of 10,000"
        assert names.all_inner_texts()[:4] == ["pump5000", "pump9001", "pump77", "pump0"]
        page.get_by_role("button", name="Device", exact=True).click()
        page.get_by_role("button", name="Next").click()
        assert names.all_inner_texts() == [f"pump{number}" for number in range(20, 40)]
        page.get_by_role("searchbox").fill("DISK pump")
        assert names.all_inner_texts() == ["pump5000"]
        page.get_by_role("searchbox").fill("")
        page.get_by_role("button", name="Slow · 2").click()
        assert names.all_inner_texts() == ["pump77", "pump9001"]


@pytest.mark.parametrize(("majority", "warnings"), [(0.5, 0), (0.75, 1)])
def test_a_held_out_score_that_takes_no_model_is_marked(browser, tmp_path, majority, warnings):
    staged.rounds(staged.fleet(tmp_path, {"pump": member()}), 3)
    staged.finish(tmp_path, majority=majority)
    with tab(browser) as page:
        page.goto(Fleet(tmp_path).report(tmp_path / "report.html").as_uri())
        assert page.locator(".answer").nth(1).inner_text().count("No better than always") == warnings


def test_the_best_method_is_given_with_its_lead_also_where_it_is_the_reference(browser, tmp_path):
    staged.compare(tmp_path, reference="default")
    with tab(browser) as page:
        page.goto(Fleet(tmp_path).report(tmp_path / "report.html").as_uri())
        assert "+10.0 points against fedavg: better" in page.locator(".answer").first.inner_text()


def test_a_comparison_has_a_report(browser, tmp_path):
    staged.compare(tmp_path, best=NASTY)
    with tab(browser) as page:
        page.goto(Fleet(tmp_path).report(tmp_path / "report.html").as_uri())
        assert NASTY in page.locator(".banner").inner_text()
        assert answers(page) == [NASTY, NASTY, "fedavg"]
        assert "+10.0 points against fedavg: better" in page.locator(".answer").first.inner_text()
        cells = page.locator(".list tbody tr").first.locator("td").all_inner_texts()
        assert cells[1:8] == ["90.0%", "10.0", "80.0%", "+10.0 ± 2.0", "2 of 2", "better", "3\xa0MB"]
        assert tooltip(page, "Each method's score", 0.3, 20) == [NASTY, f"{NASTY}\n80.0%", "Mean\n90.0%"]


def test_after_a_login_the_page_follows_a_run_from_before_its_fleet_to_its_end(browser, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, token := "a-token-that-is-long-enough")
    with tab(browser) as page:
        with Fleet(tmp_path).dashboard(0) as dashboard:
            page.goto(dashboard.url)
            page.get_by_label("token").fill(token)
            page.keyboard.press("Enter")
            page.get_by_text("No run yet").wait_for()
            assert page.url == dashboard.url
            staged.rounds(staged.fleet(tmp_path, {"pump": member(), "fan": member()}))
            page.get_by_text("Round 1 of 4").wait_for()
            page.get_by_role("searchbox").fill("fan")
            staged.rounds(tmp_path, 3)
            staged.finish(tmp_path)
            page.get_by_text("done", exact=True).wait_for()
        page.get_by_text("Not connected").wait_for()
        assert (answers(page)[0], page.locator("td.name").all_inner_texts()) == ("80.0% accuracy", ["fan"])
        assert all(url.startswith(dashboard.url) and token not in url for url in page.asked)
