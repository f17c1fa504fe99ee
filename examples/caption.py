"""Caption an image with an in-process handler, and stream the completion.

python examples/caption.py HuggingFaceTB/SmolVLM-256M-Instruct
"""

import argparse
from pathlib import Path

from handler import EndpointHandler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or a checkpoint directory")
parser.add_argument("image", nargs="?", type=Path, default=Path(__file__).with_name("house.png"))
args = parser.parse_args()

handler = EndpointHandler(args.model)
body = {
    "inputs": {"image": args.image.read_bytes(), "text": "Write a short caption for this picture."},
    "parameters": {"max_new_tokens": 100},
}
for event in handler.stream(body):
    print(event["token"]["text"], end="", flush=True)
print()
handler.close()
