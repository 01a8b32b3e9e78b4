"""The pages in headless Chromium, with a real station and broker behind them."""

from contextlib import closing

import pytest

from agent.dashboard.access import Logins
from agent.dashboard.database import DashboardDatabase, dashboard_folder
from harness.broker import wait_until
from harness.station import TOPIC

ENTER, SHIFT, CONTROL, RIGHT, DOWN = "\ue007", "\ue008", "\ue009", "\ue014", "\ue015"
BACKSPACE = "\ue003"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def heard(mosquitto, station, board, browser):
    station.configure(broker=mosquitto.start().url)
    board.start(mosquitto.url)
    return mosquitto.subscribe()


def open_case(browser, board, case_id, cells):
    browser.open(f"{board.url}#/cases/{board.number(case_id)}")
    browser.wait_for(".tile img", count=cells)


def give_name(browser):
    browser.wait_for("dialog", "Who is reviewing")
    browser.press("Ana", ENTER)
    browser.wait_for("#user", "Ana")


def test_from_a_capture_to_a_corrected_and_signed_case(heard, station, board, browser, fields):
    with closing(DashboardDatabase(dashboard_folder(board.state))) as database:
        Logins(database).set("Ana", "correct horse")
    station.start()
    browser.open(board.url)
    browser.wait_for(".login")
    browser.press("Ana\tcorrect horse", ENTER)
    browser.wait_for(".empty", "No cases")
    station.add(f"{MARKUP}/1.jpg", fields[0])
    station.add(f"{MARKUP}/notes.jpg", b"not a picture" * 9)
    count = heard.wait_for("capture", status="done")[0]["cells"]
    browser.wait_for(".worklist", "1 capture rejected")
    browser.press("/", "onerror z")
    browser.wait_for(".empty", "No case matches")
    browser.press(BACKSPACE)
    browser.click(".worklist a", MARKUP)
    browser.wait_for(".tile.review img", count=count)
    browser.wait_for(".summary", "notes.jpg")
    browser.wait_for(".inspector .reasons", "only a suggestion")
    browser.wait_for(".inspector canvas.heat")
    wait_until(lambda: browser.run("return [...document.images].every(i => i.naturalWidth)"))

    browser.press("s")
    browser.wait_for("#toast", "Still to review")
    browser.press("8", ENTER * (count - 1), "s")
    browser.wait_for("dialog", "Every gallery is confirmed")
    browser.press(MARKUP, ENTER)
    [case] = heard.wait_for("case", state="verified")
    assert (case["case_id"], case["comment"], case["verified_by"]) == (MARKUP, MARKUP, "Ana")
    assert case["counts"]["blast"] >= 1 and case["flags"]["any_blast"] == "positive"
    corrected = next(cell for cell in heard.cells() if cell["history"][0]["action"] != "confirm")
    assert (corrected["label"], corrected["reviewed_by"]) == ("blast", "Ana")
    assert corrected["history"][0]["was_label"] == corrected["model_label"]
    heard.assert_cases_agree_with_cells()
    browser.wait_for(".summary q", MARKUP)
    assert browser.count("img[src=x]") == 0

    station.add(f"{MARKUP}/2.jpg", fields[1])
    browser.wait_for(".banner", "came after sign-off")
    assert heard.wait_for("case", captures=2)[0]["wbc_count"] == case["wbc_count"]
    browser.click("#to-stations")
    browser.wait_for(".station", "Online")
    browser.wait_for(".needs tr", f"{19 - case['counts']['blast']} more")
    assert all("401" in error["message"] for error in browser.errors())


def test_200_cells_with_20_for_review_take_under_50_key_presses(
    heard, station, bench, board, browser
):
    shares = {"neutrophil": 116, "lymphocyte": 60, "monocyte": 14, "eosinophil": 6, "basophil": 4}
    for label, count in shares.items():
        bench.add("A", [label] * count, doubtful=4)
    station.start()
    open_case(browser, board, "A", 200)
    browser.press(ENTER)
    give_name(browser)
    browser.wait_for(".tile.review", count=19)
    browser.press((ENTER * 2 + "2") * 6, ENTER, "c" * len(shares), "s")
    browser.wait_for("dialog", "Every gallery is confirmed")
    browser.press(ENTER)
    [case] = heard.wait_for("case", state="verified")
    assert case["fully_checked"] and case["wbc_count"] == 200
    assert case["counts"]["lymphocyte"] > shares["lymphocyte"]
    assert browser.presses == 31


def test_many_cells_by_mouse_undo_and_a_refusal(heard, station, bench, board, browser):
    ids = bench.add("A", ["neutrophil"] * 12, doubtful=1)
    bench.add(None, ["blast"])
    station.start()
    open_case(browser, board, "A", 12)
    browser.click("#user")
    give_name(browser)
    browser.click(".tile", index=2, holding=SHIFT)
    browser.click(".tile", index=5, holding=CONTROL)
    browser.click(".actions button", "Monocyte")
    assert heard.wait_for("case", revision=2)[0]["counts"]["monocyte"] == 4
    browser.wait_for(".waiting", count=0)
    browser.click(".head button", "Undo")
    [undone] = heard.wait_for("case", revision=3)
    assert (undone["counts"]["monocyte"], undone["pending_review"]) == (0, 1)
    browser.wait_for(".tile.review", count=1)
    browser.press(RIGHT, DOWN, "x")
    heard.wait_for("case", revision=4, wbc_count=11)
    browser.wait_for(".waiting", count=0)
    browser.click(".gallery button", "Confirm all")
    heard.wait_for("case", revision=5, fully_checked=True)

    # Somebody else changes the case while the dialog is open.
    browser.press("s")
    browser.wait_for("dialog", "Sign off A")
    other = {"action": "reclassify", "label": "blast", "reviewer": "Ben", "revision": 5}
    assert heard.command(TOPIC, command="review", case_id="A", cells={ids[0]: 4}, **other)["ok"]
    browser.wait_for(".gallery", "Blast")
    browser.press(ENTER)
    browser.wait_for(".banner.refused", "the case has changed")
    assert bench.case().state != "verified"

    browser.click("#to-stations")
    browser.click(".station a", "latest results")
    browser.wait_for(".gallery", "Blast")
    assert browser.errors() == []
