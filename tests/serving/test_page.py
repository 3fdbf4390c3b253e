"""The page, in headless Chromium."""

import re
import shutil

import pytest
from PIL import Image
from tiny_models import MARKUP, encoded

api = pytest.importorskip("playwright.sync_api", reason="install the peers extra")
expect = api.expect

pytestmark = pytest.mark.on_numpy

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHOTO = {"name": "a.png", "mimeType": "image/png", "buffer": encoded(Image.new("RGB", (9, 9)))}


@pytest.fixture(scope="module")
def tab():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=20_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS).new_page()


@pytest.fixture
def visit(tab, serve):
    """Nothing may break the page's policy, throw, or become an element of the answer."""
    faults = []

    def note(message):
        if message.type == "error" and "status of 4" not in message.text:
            faults.append(message.text)

    def throw(error):
        faults.append(error)

    def go(task, **options):
        tab.goto(str(serve(task, **options).base_url))
        return tab

    tab.on("console", note)
    tab.on("pageerror", throw)
    yield go
    tab.remove_listener("console", note)
    tab.remove_listener("pageerror", throw)
    assert not faults
    assert tab.locator("main img:not(.preview)").count() == 0


@pytest.mark.parametrize(
    ("task", "options", "fields", "shown"),
    [
        ("classify-text", {"columns": ("a", MARKUP)}, {"a": "the", MARKUP: "boat"}, MARKUP),
        ("tag", {}, {"text": "<b>boat</b>"}, "<b>boat</b>"),
        ("translate", {}, {"text": "the boat"}, re.compile(r"\S")),
        ("recommend", {}, {"item": "", "top_k": "9"}, MARKUP),
        ("series", {}, {"y": "1, 2\n3", MARKUP: "4 null 6"}, "y+2"),
        ("custom", {}, {}, "%"),
        ("network", {}, {}, "y["),
    ],
)
def test_the_form_suits_the_task_and_text_stays_text(visit, task, options, fields, shown):
    page = visit(task, **options)
    for name, value in fields.items():
        page.get_by_label(name, exact=True).fill(value)
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#answer")).to_contain_text(shown)


def test_an_image_is_sent_once_it_is_chosen(visit):
    page = visit("classify-images")
    page.get_by_label("top_k").fill("6")
    page.get_by_label("image").set_input_files(PHOTO)
    expect(page.locator("#answer tr")).to_have_count(6)
    expect(page.locator("#answer")).to_contain_text(MARKUP)
    visit("rbm").get_by_label("image").set_input_files(PHOTO)
    expect(page.locator("#answer .cells span")).to_have_count(5)


def test_a_token_is_asked_for_and_then_text_is_generated(visit):
    page = visit("language-model", token="sesame")
    for token, seen in [
        ("wrong", page.get_by_role("alert")),
        ("sesame", page.get_by_label("prompt")),
    ]:
        page.get_by_label("token").fill(token)
        page.get_by_role("button", name="Unlock").click()
        expect(seen).to_be_visible()
    page.get_by_label("prompt").fill(MARKUP)
    page.get_by_label("length").fill("3")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#answer")).to_contain_text(MARKUP)


def test_a_refusal_is_shown_as_text(visit):
    page = visit("series")
    page.get_by_label("y", exact=True).fill("<b>1</b>")
    page.get_by_role("button", name="Predict").click()
    expect(page.get_by_role("alert")).to_contain_text("valid number (got '<b>1</b>')")
