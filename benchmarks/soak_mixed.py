"""Mixed traffic against a server with an undersized KV cache.

20% of the requests are malformed and 10% disconnect early. Every other request must produce the
same text as it did when run sequentially on a server with a large KV cache.
"""

import argparse
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPException
from random import Random

from benchmarks.inputs import (
    Json,
    make_fixed_length_parameters,
    make_image_part,
    make_messages,
    make_sentence,
    make_video_part,
    make_words,
)
from benchmarks.report import Row
from benchmarks.servers import MIB, SERVE_COMMAND, ResponseError, Server, launch_server
from benchmarks.serving_workloads import PERSON_SCHEMA
from benchmarks.soak_monitor import read_metric

MAX_GROWTH_PERCENT = 5
EXPECTED_OUTCOMES = {"correct output", "rejected with 4xx", "disconnected"}
INVALID_IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
MALFORMED_BODIES = [
    b"",
    b'{"inputs": "cut',
    b"\xff\xfe\x00",
    b"[" * 5000,
    {"inputs": None},
    {"inputs": [{"role": "robot", "content": "Hi"}]},
    {"inputs": "7" * 9000},
    {"inputs": make_messages("What is it?", INVALID_IMAGE_PART)},
    {"inputs": "Hi", "temperature": -1},
    {"inputs": "Hi", "max_new_token": 4},
    {"inputs": "Hi", "allowed_token_ids": [10**9]},
    {"inputs": "Hi", "vocab_list": "yes no"},
    {"inputs": "Hi", "grammar": {"type": "regex", "value": "("}},
    {"inputs": "Hi", "grammar": {"type": "regex", "value": "[xy]a{10000000}"}},
]


def make_valid_body(random: Random) -> Json:
    text, size = make_sentence(random), (random.randint(1, 200), random.randint(1, 200))
    make_inputs = random.choice(
        [
            lambda: text,
            lambda: make_messages(text),
            lambda: make_messages("A preamble that many requests share. " * 4 + text),
            lambda: make_messages(text, make_image_part(random, size)),
            lambda: make_messages(text, make_video_part(random, 1, (64, 48))),
        ]
    )
    parameters = random.choice(
        [
            {},
            make_fixed_length_parameters(random.randint(32, 96)),
            {"temperature": 0.9, "top_k": 20, "seed": random.randrange(1000)},
            {"temperature": 0.9, "best_of": 3, "seed": random.randrange(1000)},
            {"num_beams": 2},
            {"stop": ["e", "the"], "repetition_penalty": 1.2},
            {"choices": make_words(random, 12)},
            {"vocab_list": make_words(random, 30)},
            {"grammar": {"type": "json", "value": PERSON_SCHEMA}},
        ]
    )
    return {"inputs": make_inputs(), "max_new_tokens": 24, "num_frames": 2} | parameters


def generate_text(server: Server, body: Json, *, stream: bool) -> str:
    if not stream:
        return server.post_json("/generate", body)["generated_text"]
    *_, last_event = server.stream_events("/generate_stream", body)
    return last_event.get("generated_text", f"error: {last_event}")


def send_random_request(server: Server, cases: list[tuple[Json, str]], seed: int) -> str:
    """Return the request's outcome. `cases` pairs each valid body with its expected text."""
    random = Random(seed)
    (body, expected_text), sample = random.choice(cases), random.random()
    is_malformed, stream = sample < 0.2, random.random() < 0.5
    try:
        if is_malformed:
            server.post_json("/", random.choice(MALFORMED_BODIES))
            return "malformed request accepted"
        if sample < 0.3:
            long_body = {"inputs": body["inputs"], "num_frames": 2, "stream": stream}
            with closing(server.send_request("/", long_body | make_fixed_length_parameters(500))):
                time.sleep(random.uniform(0, 0.2))
            return "disconnected"
        text = generate_text(server, body, stream=stream)
        return "correct output" if text == expected_text else "incorrect output"
    except ResponseError as error:
        status, response = error.args
        is_expected = is_malformed and 400 <= status < 500 and json.loads(response).get("error")
        return "rejected with 4xx" if is_expected else f"status {status}"
    except (OSError, HTTPException) as error:
        return type(error).__name__


def send_mixed_requests(
    server: Server, cases: list[tuple[Json, str]], num_requests: int, concurrency: int
) -> list[Row]:
    outcomes, rss_mib, started_at = Counter(), [], time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        for outcome in pool.map(partial(send_random_request, server, cases), range(num_requests)):
            outcomes[outcome] += 1
            rss_mib.append(server.process.memory_info().rss / MIB)
    elapsed_s = time.perf_counter() - started_at
    time.sleep(1)  # lets the server detect the last disconnects

    # The bounded caches fill during the first half, so only later growth indicates a leak.
    first_half_peak_mib, peak_mib = max(rss_mib[: num_requests // 2]), max(rss_mib)
    growth_percent = 100 * (peak_mib / first_half_peak_mib - 1)
    num_preemptions = read_metric(server, "handlers_preemptions")
    num_used_blocks = read_metric(server, "handlers_kv_used_blocks")
    checks = [
        *((name, count, name in EXPECTED_OUTCOMES) for name, count in outcomes.most_common()),
        ("preemptions", num_preemptions, num_preemptions > 0),
        ("KV blocks in use at the end", num_used_blocks, num_used_blocks == 0),
        ("second-half memory growth, %", growth_percent, growth_percent < MAX_GROWTH_PERCENT),
    ]
    rows = [{"metric": name, "value": value, "passed": passed} for name, value, passed in checks]
    statistics = {"peak memory, MiB": peak_mib, "elapsed time, s": elapsed_s}
    return rows + [{"metric": name, "value": value} for name, value in statistics.items()]


def run_mixed_test(model: str, settings: Json, options: argparse.Namespace) -> list[Row]:
    random = Random(0)
    bodies = [make_valid_body(random) for _ in range(options.unique_requests)]
    with launch_server(SERVE_COMMAND, settings, model=model) as server:
        cases = [(body, generate_text(server, body, stream=False)) for body in bodies]
    settings = settings | {"kv_cache_tokens": options.kv_cache_tokens}
    with launch_server(SERVE_COMMAND, settings, model=model) as server:
        return send_mixed_requests(server, cases, options.requests, options.concurrency)
