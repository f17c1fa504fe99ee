import pytest

from handlers.cli import verify
from handlers.families.minicpm.smoke_tests import has_box_on_button
from handlers.families.opencua.smoke_tests import has_click_on_button
from handlers.smoke_tests import BUTTON_BOX, IMAGE_SIZE

IMAGE_TESTS = ["text", "red circle", "blue circle", "reading"]


@pytest.mark.parametrize("family", ["text", "smolvlm", "opencua", "minicpm"])
def test_random_weights_fail_every_smoke_test(tiny_handler, family, capsys, monkeypatch):
    monkeypatch.setitem(verify.PARAMETERS, "max_new_tokens", 4)
    assert not verify.run_smoke_tests(tiny_handler(family))
    *lines, summary = capsys.readouterr().out.splitlines()
    assert summary == f"0 of {len(lines)} passed"
    assert not any("inputs" in line for line in lines)  # No test failed with a RequestError.


@pytest.mark.parametrize(
    ("family", "family_tests"), [("smolvlm", []), ("opencua", ["click"]), ("minicpm", ["box"])]
)
def test_family_tests_follow_the_shared_tests(tiny_handler, family, family_tests):
    names = [test.name for test in verify.iter_smoke_tests(tiny_handler(family))]
    assert names == IMAGE_TESTS + family_tests


def test_checks_accept_correct_and_reject_similar_completions():
    is_red = verify.make_text_check("red", forbidden="blue")
    texts = ["Red.", "Colored.", "Red or blue."]
    assert [is_red({"generated_text": text}) for text in texts] == [True, False, False]
    assert has_click_on_button({"actions": [{"arguments": {"x": 500, "y": 110}}]})
    assert not has_click_on_button({"actions": [{"arguments": {"x": 110, "y": 500}}]})
    assert has_box_on_button({"boxes": [{"box": BUTTON_BOX}]})
    assert not has_box_on_button({"boxes": [{"box": (0, 0, *IMAGE_SIZE)}]})


def test_command_exits_with_1_if_a_smoke_test_fails(run_cli, tiny_checkpoint, monkeypatch):
    monkeypatch.setitem(verify.PARAMETERS, "max_new_tokens", 4)
    result = run_cli("verify", tiny_checkpoint("text")[0])
    assert result.exit_code == 1
    assert result.stdout.startswith("FAIL  text") and result.stdout.endswith("0 of 1 passed\n")


def test_command_applies_settings_and_exits_with_0_if_all_pass(run_cli, tiny_checkpoint):
    setting = 'default_parameters={"choices": ["Paris"]}'
    result = run_cli("verify", tiny_checkpoint("text")[0], "--set", setting)
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("pass  text") and result.stdout.endswith("1 of 1 passed\n")


def test_command_reports_load_error_as_failure(run_cli, tmp_path):
    result = run_cli("verify", tmp_path)
    assert result.exit_code == 1 and result.stdout.startswith("FAIL  loading:")
