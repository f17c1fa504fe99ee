"""Stream a chat completion from an endpoint with the OpenAI client (`pip install openai`).

handlers serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/stream_chat.py http://127.0.0.1:8000
"""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("question", nargs="?", default="Why is the sky blue?")
parser.add_argument("--token", default="none", help="the Hub token, for a deployed endpoint")
args = parser.parse_args()

client = OpenAI(base_url=f"{args.url.rstrip('/')}/v1", api_key=args.token)
messages = [{"role": "user", "content": args.question}]
for chunk in client.chat.completions.create(
    model="default", messages=messages, max_tokens=100, stream=True
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
