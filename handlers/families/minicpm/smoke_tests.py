"""MiniCPM-V's test for `handlers verify`: the bounding box of a button."""

from handlers.smoke_tests import Completion, SmokeTest, draw_button, is_on_button, make_user_message


def build_box_test() -> SmokeTest:
    prompt = "Please provide the bounding box coordinate of <ref>the blue button</ref>"
    return SmokeTest("box", [make_user_message(draw_button(), prompt)], has_box_on_button)


def has_box_on_button(completion: Completion) -> bool:
    boxes = [detection["box"] for detection in completion.get("boxes", [])]
    return any(is_on_button((x1 + x2) / 2, (y1 + y2) / 2) for x1, y1, x2, y2 in boxes)
