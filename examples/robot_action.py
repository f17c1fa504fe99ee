"""Predict a robot arm's next action from a camera frame and a task.

python examples/robot_action.py microsoft/Magma-8B frame.png "pick up the red block"
"""

import argparse
import json
from pathlib import Path

from PIL import Image

from handler import EndpointHandler

AXES = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")
SYSTEM_PROMPT = "You are agent that can see, talk and act."  # Verbatim from Magma's authors.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Magma checkpoint: a Hub id or a directory")
parser.add_argument("frame", type=Path)
parser.add_argument("task")
parser.add_argument("--stats", type=Path, help="JSON with your robot's q01, q99 and mask")
args = parser.parse_args()

handler = EndpointHandler(args.model)
content = [
    {
        "type": "image",
        "image": Image.open(args.frame).resize((256, 256)),
    },  # The authors' input size.
    {"type": "text", "text": f"What action should the robot take to {args.task}?"},
]
messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": content}]
# With action_stats the action is in the robot's units. Otherwise each value is in [-1, 1].
parameters = {"action_stats": json.loads(args.stats.read_bytes())} if args.stats else {}
completion = handler({"inputs": messages, "parameters": parameters})
if "robot_action" in completion:
    for axis, value in zip(AXES, completion["robot_action"], strict=True):
        print(f"{axis:<8}{value:+.4f}")
else:
    print(f"No action in the completion: {completion['generated_text']!r}")
handler.close()
