"""End-to-end tests of the playground in headless Chromium."""

import json
import shutil
import subprocess

import pytest

from tests.tiny.common import encode_png, make_image

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
DISPATCH_FILE_EVENT = """([eventType, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  document.dispatchEvent(eventType === "drop"
    ? new DragEvent(eventType, { dataTransfer: data })
    : new ClipboardEvent(eventType, { clipboardData: data }));
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    expect.set_options(timeout=30_000)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, url):
    page, errors = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
    page.goto(f"{url}/playground")
    page.fill("#max-tokens", "6")
    yield page
    page.close()
    assert not errors


def attach_image(page, event_type):
    page.evaluate(DISPATCH_FILE_EVENT, [event_type, list(encode_png(make_image(200, 100)))])
    expect(page.locator("#image")).to_be_visible()


def send_message(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")
    turn = page.locator(".assistant").last
    expect(turn.locator(".stats, .error")).to_be_visible()
    return turn


def test_output_is_escaped_and_annotations_align_with_image(page, mock_output):
    boxes = [{"label": MARKUP, "box": [20, 10, 120, 60]}]
    click = {"name": "click", "arguments": {"x": 50, "y": 80}}
    mock_output(
        MARKUP, MARKUP, boxes=boxes, points=[{"label": "", "point": [150, 25]}], actions=[click]
    )
    attach_image(page, "drop")
    turn = send_message(page, MARKUP)
    for element in (turn.locator(".text"), turn.locator(".reasoning"), page.locator(".box .tag")):
        expect(element).to_have_text(MARKUP)
    assert page.locator("b, img[src=x]").count() == 0

    image_box = page.locator("#image").bounding_box()

    def get_pixel_box(annotation):
        x, y, width, height = (
            annotation.bounding_box()[key] for key in ("x", "y", "width", "height")
        )
        corners = (
            x - image_box["x"],
            y - image_box["y"],
            x + width - image_box["x"],
            y + height - image_box["y"],
        )
        return [value * 200 / image_box["width"] for value in corners]

    assert get_pixel_box(page.locator(".box")) == pytest.approx([20, 10, 120, 60], abs=0.5)
    for annotation, point in zip(page.locator(".point").all(), [(150, 25), (50, 80)], strict=True):
        x1, y1, x2, y2 = get_pixel_box(annotation)
        assert ((x1 + x2) / 2, (y1 + y2) / 2) == pytest.approx(point, abs=0.5)


def test_labels_render_as_bars_and_curl_command_gives_same_scores(page):
    attach_image(page, "paste")
    page.fill("#labels", "cat, dog")
    turn = send_message(page, "It's a $PET, which?")
    widths = turn.locator(".bar").evaluate_all("all => all.map(b => parseFloat(b.style.width))")

    page.click("#copy")
    expect(page.locator("#copied")).to_contain_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    output = subprocess.run(["sh"], input=command, capture_output=True, text=True, check=True)
    scores = json.loads(output.stdout)["choices"][0]["message"]["scores"]
    assert widths == pytest.approx(
        sorted((100 * s for s in scores.values()), reverse=True), abs=0.1
    )


def test_rejected_message_shows_error_and_is_excluded_from_history(page, mock_output):
    mock_output("Hi")
    send_message(page, "Hello")
    expect(send_message(page, "word " * 5000).locator(".error")).to_contain_text(
        "the context length is"
    )
    with page.expect_request("**/completions") as request:
        send_message(page, "Again")
    history = [message["content"] for message in request.value.post_data_json["messages"]]
    assert history == ["Hello", "Hi", "Again"]
