import json
import shutil

import pytest
from PIL import Image

from handlers.settings import Settings
from tests.tiny import common


def test_streamed_output_matches_handler_response(run_cli, tmp_path, tiny_checkpoint, tiny_handler):
    common.make_image().save(tmp_path / "in.png")
    checkpoint_directory, _ = tiny_checkpoint("smolvlm")
    options = ["--image", tmp_path / "in.png", "--system", "Be brief.", "--max-new-tokens", 8]
    options += ["-p", "stop=not JSON"]

    result = run_cli(
        "run", checkpoint_directory, "What is it?", *options, "--draw", tmp_path / "out.png"
    )

    content = [common.make_image_part(), {"type": "text", "text": "What is it?"}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    [completion] = tiny_handler("smolvlm")({"inputs": messages, "max_new_tokens": 8})
    assert result.stdout_bytes.decode() == completion["generated_text"] + "\n"
    assert "no boxes or points" in result.stderr
    assert Image.open(tmp_path / "out.png").tobytes() == common.make_image().tobytes()


def test_json_option_prints_response_with_parameters_applied(run_cli, tiny_checkpoint, monkeypatch):
    monkeypatch.setenv("HANDLERS_MODEL", "/overridden/by/the/argument")
    options = ["-p", 'choices=["yes", "no"]', "-p", "details=true"]
    result = run_cli("run", tiny_checkpoint("text")[0], "Is it?", "--raw", "--json", *options)
    [completion] = json.loads(result.stdout)
    assert completion["scores"].keys() == {"yes", "no"} and "details" in completion


def test_model_without_chat_template_defaults_to_raw_prompt(run_cli, tmp_path, tiny_checkpoint):
    checkpoint_directory = shutil.copytree(tiny_checkpoint("text")[0], tmp_path / "base")
    common.edit_json(checkpoint_directory, "tokenizer_config.json", chat_template=None)
    options = ["--json", "--max-new-tokens", 2, "-p", "return_full_text=true"]
    [completion] = json.loads(run_cli("run", checkpoint_directory, "Once", *options).stdout)
    assert completion["generated_text"].startswith("Once")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "nor a Hub id"),
        (["--image", "absent.png"], "absent.png"),
        (["--draw", "out.png"], "add --image"),
        (["--image", __file__, "--draw", "out.txt"], "image format"),
        (["--image", __file__, "--raw"], "--raw cannot be combined"),
        (["-p", "temperature"], "NAME=VALUE"),
        (["--set", "dtpye=float32"], "unknown setting 'dtpye'"),
        (["--set", "dtype=[red]"], "setting dtype: Input should be"),
    ],
)
def test_user_error_is_reported_in_one_line(run_cli, tmp_path, options, message):
    result = run_cli("run", tmp_path / "absent", "Hi", *options)
    assert result.exit_code == 1 and message in result.stderr.splitlines()[-1]


def test_shapes_are_drawn_after_exif_rotation(run_cli, tmp_path):
    from handlers.cli.drawing import save_annotated_image

    exif = Image.Exif()
    exif[274] = 6  # Orientation: rotate by 90 degrees, to 200 wide and 300 tall.
    Image.new("RGB", (300, 200), "white").save(tmp_path / "in.png", exif=exif)
    url = common.to_data_url((tmp_path / "in.png").read_bytes())
    completion = {
        "boxes": [{"label": "猫\ncat", "box": [120, 280, 20, 220]}],
        "points": [{"label": None, "mark": 3, "point": [50, 50]}],
        "actions": [
            {"name": "click", "arguments": {"x": 150, "y": 120}},
            {"name": "write", "arguments": {"message": "hello"}},
        ],
    }

    save_annotated_image(url, completion, tmp_path / "out.png", Settings())

    annotated = Image.open(tmp_path / "out.png")
    assert annotated.size == (200, 300)
    is_painted = [
        annotated.getpixel(xy) != (255, 255, 255) for xy in [(20, 250), (50, 50), (150, 120)]
    ]
    assert all(is_painted) and annotated.getpixel((70, 250)) == (255, 255, 255)
