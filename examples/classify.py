"""Classify a batch of texts in one call. The completion is one of `choices`, and each is scored.

python examples/classify.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

from handler import EndpointHandler

REVIEWS = ["I love it. The best kettle I have owned!", "Terrible. It broke on the first day."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or a checkpoint directory")
parser.add_argument("reviews", nargs="*", default=REVIEWS)
args = parser.parse_args()

handler = EndpointHandler(args.model)
prompts = [f'Review: "{review}"\nThe sentiment of this review is' for review in args.reviews]
completions = handler({"inputs": prompts, "parameters": {"choices": ["positive", "negative"]}})
for review, completion in zip(args.reviews, completions, strict=True):
    label = max(completion["scores"], key=completion["scores"].get)
    print(f"{label} ({completion['scores'][label]:.0%}): {review}")
handler.close()
