"""Predict a GUI agent's next actions from a screenshot and a task, in pixel coordinates.

python examples/gui_step.py xlangai/OpenCUA-7B screen.png "Open the settings."
"""

import argparse
from pathlib import Path

from handler import EndpointHandler

# The system prompt that OpenCUA's authors use for grounding.
SYSTEM_PROMPT = (
    "You are a GUI agent. You are given a task and a screenshot of the screen. "
    "You need to perform a series of pyautogui actions to complete the task."
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an OpenCUA checkpoint: a Hub id or a directory")
parser.add_argument("screenshot", type=Path)
parser.add_argument("task")
args = parser.parse_args()

handler = EndpointHandler(args.model)
content = [
    {"type": "image", "image": args.screenshot.read_bytes()},
    {"type": "text", "text": args.task},
]
messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": content}]
[completion] = handler({"inputs": messages, "parameters": {"max_new_tokens": 128}})
for action in completion.get("actions", []):
    print(action["name"], action["arguments"])  # An agent would validate and execute it.
if not completion.get("actions"):
    print(f"No action in the completion: {completion['generated_text']!r}")
handler.close()
