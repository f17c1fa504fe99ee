"""Run each script in examples/ on a tiny checkpoint of the family that it targets."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from handlers.server import create_app
from tests.server.servers import serve_in_thread
from tests.tiny import common

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
IMAGE_PATH = EXAMPLES_DIRECTORY / "house.png"


@pytest.fixture
def run_example(monkeypatch, capsys):
    monkeypatch.setenv("HANDLERS_DTYPE", "float32")
    monkeypatch.setenv("HANDLERS_KV_CACHE_TOKENS", "8192")

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES_DIRECTORY / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.fixture(scope="module")
def server_url(tiny_handler):
    with serve_in_thread(create_app(tiny_handler("smolvlm"))) as url:
        yield url


def set_default_parameters(monkeypatch, **parameters):
    """Constrain the random-weight model to a completion that the script can parse."""
    monkeypatch.setenv("HANDLERS_DEFAULT_PARAMETERS", json.dumps(parameters))


def test_every_example_is_tested():
    assert all(
        f'"{path.name}"' in Path(__file__).read_text() for path in EXAMPLES_DIRECTORY.glob("*.py")
    )


def test_caption(run_example, tiny_checkpoint, tiny_handler):
    inputs = {"image": IMAGE_PATH.read_bytes(), "text": "Write a short caption for this picture."}
    [completion] = tiny_handler("smolvlm")({"inputs": inputs, "max_new_tokens": 100})
    assert (
        run_example("caption.py", tiny_checkpoint("smolvlm")[0])
        == completion["generated_text"] + "\n"
    )


def test_stream_chat(run_example, server_url, tiny_handler):
    [completion] = tiny_handler("smolvlm")(
        {"inputs": [common.make_user_message("Why?")], "max_new_tokens": 100}
    )
    assert run_example("stream_chat.py", server_url, "Why?") == completion["generated_text"] + "\n"


def test_extract_json(run_example, server_url):
    scene = json.loads(run_example("extract_json.py", server_url))
    assert scene.keys() == {"house_color", "weather", "num_trees"}


def test_classify(run_example, tiny_checkpoint):
    stdout = run_example("classify.py", tiny_checkpoint("text")[0], "Good.", "Bad.")
    assert re.findall(r"(?m)^(?:positive|negative) \(\d+%\): (.*)", stdout) == ["Good.", "Bad."]


def test_gui_step(run_example, tiny_checkpoint, monkeypatch):
    set_default_parameters(monkeypatch, choices=["pyautogui.click(x=0, y=0)"])
    stdout = run_example("gui_step.py", tiny_checkpoint("opencua")[0], IMAGE_PATH, "Open the door.")
    assert stdout == "click {'x': 0, 'y': 0}\n"


def test_robot_action(run_example, tiny_checkpoint, monkeypatch, tmp_path):
    token_id = str(common.NUM_BASE_TOKENS - 256)  # The token of the highest action bin.
    set_default_parameters(monkeypatch, logit_bias={token_id: 100}, max_new_tokens=7)
    common.write_json(tmp_path, "stats.json", {"q01": [0] * 7, "q99": [10] * 7, "mask": [True] * 7})
    arguments = (IMAGE_PATH, "lift it", "--stats", tmp_path / "stats.json")
    stdout = run_example("robot_action.py", tiny_checkpoint("magma")[0], *arguments)
    assert [line.split()[-1] for line in stdout.splitlines()] == ["+9.9804"] * 7


def test_video_questions(run_example, tiny_checkpoint, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(common.encode_video())
    arguments = (tmp_path / "clip.mp4", "What?", "Who?")
    stdout = run_example("video_questions.py", tiny_checkpoint("minicpm")[0], *arguments)
    first, second = map(int, re.findall(r"\((\d+) of \d+ tokens were cached\)", stdout))
    assert first == 0 < second
