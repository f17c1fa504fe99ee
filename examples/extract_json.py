"""Extract a typed object from an image with the OpenAI client (`pip install openai`).

handlers serve HuggingFaceTB/SmolVLM-256M-Instruct
python examples/extract_json.py http://127.0.0.1:8000
"""

import argparse
import base64
from pathlib import Path
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Scene(BaseModel):
    house_color: Literal["white", "red", "blue", "green", "yellow"]
    weather: Literal["sunny", "rainy", "snowy"]
    num_trees: int = Field(ge=0, le=9)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("image", nargs="?", type=Path, default=Path(__file__).with_name("house.png"))
parser.add_argument("--token", default="none", help="the Hub token, for a deployed endpoint")
args = parser.parse_args()

image_url = f"data:image/png;base64,{base64.b64encode(args.image.read_bytes()).decode()}"
content = [
    {"type": "image_url", "image_url": {"url": image_url}},
    {"type": "text", "text": "As JSON: the house's color, the weather and the number of trees."},
]
client = OpenAI(base_url=f"{args.url.rstrip('/')}/v1", api_key=args.token)
completion = client.chat.completions.parse(
    model="default", messages=[{"role": "user", "content": content}], response_format=Scene
)
print(completion.choices[0].message.parsed.model_dump_json())
