"""Ask several questions about a video. Later requests reuse its cached embeddings.

python examples/video_questions.py openbmb/MiniCPM-V-4_5 clip.mp4 "What happens?" "Who is there?"
"""

import argparse
import base64
from pathlib import Path

from handler import EndpointHandler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="any vision model: a Hub id or a directory")
parser.add_argument("video", type=Path)
parser.add_argument("questions", nargs="+")
args = parser.parse_args()

handler = EndpointHandler(args.model)
url = f"data:video/mp4;base64,{base64.b64encode(args.video.read_bytes()).decode()}"
for question in args.questions:
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": question}]
    body = {
        "inputs": [{"role": "user", "content": content}],
        "parameters": {"max_new_tokens": 100, "details": True},
    }
    print(question)
    for event in handler.stream(body):
        print(event["token"]["text"], end="", flush=True)
    print("\n({cached_tokens} of {prompt_tokens} tokens were cached)".format(**event["details"]))
handler.close()
