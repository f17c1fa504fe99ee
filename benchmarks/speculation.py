"""Measures single-client throughput with n-gram (prompt lookup) speculation on and off."""

import argparse
import time
from contextlib import closing
from random import Random

from benchmarks.inputs import Json, make_messages, make_object_schema, make_sentence
from benchmarks.model_ids import TEXT_MODEL
from benchmarks.report import log_row, make_parser, report_results
from handlers.families import EndpointHandler

CODE = """def total(orders):
    result = 0
    for order in orders:
        if order.paid and not order.refunded:
            result += order.price * order.quantity
    return result
"""
OPEN_ENDED_PROMPTS = [
    "Why is the sky blue?",
    "Write a short poem about autumn.",
    "How do I cook rice?",
    "Explain what a database index is.",
]
NOTICES = [
    "The Harbour Line ferry to the islands will not sail on Friday because of a storm warning. "
    "Passengers may change their tickets without charge at the quayside office.",
    "Brightwater Foods is recalling its smoked mackerel fillets because the label omits mustard. "
    "Customers should return the pack to the shop for a full refund.",
    "The Northgate swimming pool is closed until further notice because a filter pump has failed. "
    "Members can use the Eastfield leisure centre in the meantime.",
    "Kestrel Bank will move its high street branch because the lease has ended. "
    "Account holders should collect their safe deposit boxes before the end of May.",
]
NOTICE_SCHEMA = make_object_schema(
    {name: {"type": "string"} for name in ("who", "what", "why", "advice")}
)


def make_copy_prompts(random: Random) -> list[str]:
    """Return prompts whose completions copy spans of the prompt."""

    def make_passage() -> str:
        return " ".join(make_sentence(random) for _ in range(5))

    return [
        f"Repeat this text exactly:\n{make_passage()}",
        f"Correct the spelling in this text:\n{make_passage()}",
        f"{make_passage()}\nList who bought what.",
        f"Add a docstring to this function:\n{CODE}",
    ]


def measure_throughput(
    bodies: list[Json], options: argparse.Namespace, *, speculation: bool
) -> tuple[float, list[list[int]]]:
    """Return tokens per second, and the token ids of each completion."""
    settings = {"dtype": options.dtype, "speculation": speculation}
    with closing(EndpointHandler(options.model, **settings)) as handler:
        warmup_body = bodies[0] | {"inputs": make_messages("Say hello. " * 8), "max_new_tokens": 16}
        handler(warmup_body)
        output_ids, started_at = [], time.perf_counter()
        defaults = {"max_new_tokens": options.tokens, "temperature": 0}
        for body in bodies:
            deltas = handler.submit_request(handler.parse_request(defaults | body))
            output_ids.append([delta.token.id for delta in deltas])
        return sum(map(len, output_ids)) / (time.perf_counter() - started_at), output_ids


def main() -> None:
    parser = make_parser("speculation", __doc__)
    parser.add_argument("--model", default=TEXT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=96)
    options, rows = parser.parse_args(), []

    copy_prompts = make_copy_prompts(Random(0))
    json_prompts = [f"{notice}\nExtract the facts as JSON." for notice in NOTICES]
    cases: dict[str, tuple[list[str], Json]] = {
        "copying": (copy_prompts, {}),
        "copying, sampled": (copy_prompts, {"temperature": 0.7, "top_p": 0.8, "seed": 0}),
        "extraction to JSON": (json_prompts, {"grammar": {"type": "json", "value": NOTICE_SCHEMA}}),
        "open-ended": (OPEN_ENDED_PROMPTS, {}),
    }
    for name, (prompts, parameters) in cases.items():
        bodies = [{"inputs": make_messages(prompt)} | parameters for prompt in prompts]
        baseline_tok_s, baseline_ids = measure_throughput(bodies, options, speculation=False)
        speculative_tok_s, speculative_ids = measure_throughput(bodies, options, speculation=True)
        num_identical = sum(map(list.__eq__, baseline_ids, speculative_ids))
        row = {
            "prompts": name,
            "off_tok_s": baseline_tok_s,
            "on_tok_s": speculative_tok_s,
            "speedup": speculative_tok_s / baseline_tok_s,
            "identical_outputs": f"{num_identical} of {len(prompts)}",
        }
        rows.append(log_row(row))
    report_results(rows, options)


if __name__ == "__main__":
    main()
