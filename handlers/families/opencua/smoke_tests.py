"""OpenCUA's test for `handlers verify`: a click on a button."""

from handlers.smoke_tests import Completion, SmokeTest, draw_button, is_on_button, make_user_message

GUI_SYSTEM_PROMPT = (
    "You are a GUI agent. You are given a task and a screenshot of the screen. "
    "You need to perform a series of pyautogui actions to complete the task."
)


def build_click_test() -> SmokeTest:
    system_message = {"role": "system", "content": GUI_SYSTEM_PROMPT}
    message = make_user_message(draw_button(), "Click on Submit.")
    return SmokeTest("click", [system_message, message], has_click_on_button)


def has_click_on_button(completion: Completion) -> bool:
    positions = [action["arguments"] for action in completion.get("actions", [])]
    return any(is_on_button(position.get("x", -1), position.get("y", -1)) for position in positions)
