"""The dashboard, in headless Chromium."""

import os

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from elastic import PacedScript, step_of
from harness import ROOT, program, wait_for

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.accept_insecure_certs = True
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument("--window-size=1200,1000")
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


def await_text(browser, element_id, *words):
    def shown():
        nonlocal text
        text = browser.execute_script(
            "return document.getElementById(arguments[0])?.innerText", element_id
        )
        return text and all(word in text for word in words)

    text = None
    try:
        wait_for(shown, f"{words} in #{element_id}")
    except AssertionError as error:
        error.add_note(f"It shows: {text}")
        raise


def await_points(browser, count):
    script = "return document.querySelector('#loss polyline')?.points.length ?? 0"
    wait_for(lambda: browser.execute_script(script) >= count, f"{count} points", 100)
    return browser.execute_script(script)


def sign_in(browser, token):
    field = browser.find_element(By.ID, "token")
    wait_for(field.is_displayed, "the form")
    field.send_keys(token + "\n")


def test_the_dashboard_follows_a_live_job(secured, lenet, browser, tmp_path):
    def start(name, host):
        roots = ("--read-root", "/usr/share/datasets", "--write-root", lenet.scratch)
        secured.start_worker(name, "--threads", 1, "--host", host, *roots)

    lenet.scratch = tmp_path / "runs"
    lenet.scratch.mkdir()

    start("a", "rack-1")
    start("b", "rack-2")
    secured.submit(
        lenet,
        {
            "epochs": 200,
            "data.validation_split": 0.01,
            "evaluation.every_steps": 50,
            "workers": "{min: 1, max: 2}",
        },
    )
    secured.submit(lenet, {"name": MARKUP, "workers": 8})

    browser.get(f"https://{secured.http}/")
    sign_in(browser, "wrong é")
    await_text(browser, "refusal", "token")
    sign_in(browser, secured.token("viewer"))
    await_text(browser, "workers", "rack-1", "rack-2", "busy")
    await_text(browser, "queue", MARKUP, "queued")
    await_text(browser, "active", "lenet", "running")
    assert not browser.find_elements(By.CSS_SELECTOR, "main img")
    browser.save_screenshot(tmp_path / "cluster.png")

    browser.find_element(By.CSS_SELECTOR, "#active a").click()
    stretch = 10 if os.environ.get("DDP_UPDATE_DOCS") else 2
    points = await_points(browser, stretch)
    await_text(browser, "ranks", "rack-1", "rack-2", "%")
    secured.workers["b"].kill()
    await_text(browser, "events", "lost")
    points = await_points(browser, points + stretch)
    start("c", "rack-3")
    await_text(browser, "ranks", "rack-3")
    await_points(browser, points + 2 * stretch)
    assert browser.find_elements(By.CSS_SELECTOR, "#speed .mark.lost")
    await_text(browser, "log", "lost")
    browser.save_screenshot(ROOT / "docs/dashboard.png" if stretch > 2 else tmp_path / "job.png")

    await_text(browser, "curves", "validation accuracy", "step ")
    secured.run("cancel", 1)
    await_text(browser, "job", "cancelled")
    browser.get(f"https://{secured.http}/#job/2")
    await_text(browser, "job", MARKUP)
    assert [entry for entry in browser.get_log("browser") if " 401 " not in entry["message"]] == []
    secured.run("token", "revoke", "viewer")
    await_text(browser, "refusal", "token")


def test_jobs_are_laid_over_each_other(cluster, job, browser, tmp_path):
    cluster.start_worker("a", "--allow-commands")
    for name in (MARKUP, "second"):
        settings = {"name": name, "data.validation_split": 0.2, "epochs": 9, "workers": 1}
        cluster.await_end(cluster.submit(job, settings))
    script = PacedScript(cluster, tmp_path)
    cluster.await_job(script.id, lambda state: step_of(state) > 10, "to log", 60)

    browser.get(f"http://{cluster.http}/")
    await_text(browser, "finished", "second")
    for box in browser.find_elements(By.CSS_SELECTOR, "input[type=checkbox]"):
        box.click()
    browser.find_element(By.ID, "compare").click()
    await_text(browser, "curves", "validation loss", "norm", f"1: {MARKUP}", "3: loop.py")
    for name, jobs in (("validation loss", 2), ("loss", 3), ("norm", 1)):
        assert (
            len(browser.find_elements(By.CSS_SELECTOR, f'[aria-label="{name}"] polyline')) == jobs
        )
    assert not browser.find_elements(By.CSS_SELECTOR, "main img")
    browser.save_screenshot(tmp_path / "compare.png")
    lines = job.metrics("validation.jsonl")
    assert cluster.get("/v1/jobs/2/metrics")["validations"] == lines
