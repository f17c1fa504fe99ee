"""Compatibility with real client libraries, standalone and inside each host."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.reference import generate_response
from tests.server.servers import http, run_in_host, wait_until
from tests.tiny.common import encode_png, make_image, make_image_part, make_user_message

MESSAGES = [make_user_message(make_image_part(), "What is this?")]
SCHEMA = {
    "type": "object",
    "properties": {"visible": {"type": "boolean"}},
    "required": ["visible"],
    "additionalProperties": False,
}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "seen", "schema": SCHEMA}}
LANGCHAIN_DEFAULTS = {
    "max_new_tokens": 512,
    "do_sample": False,
    "temperature": 0.8,
    "top_p": 0.95,
    "typical_p": 0.95,
    "return_full_text": False,
    "watermark": False,
    "stop": [],
}


def generate_in_process(handler, inputs):
    text = generate_response(handler, inputs, do_sample=None, details=None)["generated_text"]
    assert text
    return text


@pytest.fixture(scope="module", params=["standalone", "stub", "toolkit", "hf-serve"])
def host(request, tiny_checkpoint, tmp_path_factory):
    checkpoint_directory, _ = tiny_checkpoint("smolvlm")
    with run_in_host(
        request.param, checkpoint_directory, tmp_path_factory.mktemp("host")
    ) as process:
        yield process


def test_openai_client_chat_completion(host, handler):
    client = openai.OpenAI(base_url=f"{host.url}/v1", api_key="unused", max_retries=0)
    [model] = client.models.list()
    arguments = {"model": model.id, "messages": MESSAGES, "max_tokens": 8}
    expected = generate_in_process(handler, MESSAGES)

    response = client.chat.completions.create(**arguments)
    assert response.choices[0].message.content == expected

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**arguments, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == response.choices[0].finish_reason
    assert last.usage.total_tokens == response.usage.total_tokens
    assert 0 < last.usage.prompt_tokens_details.cached_tokens <= last.usage.prompt_tokens

    tools = [{"type": "function", "function": {"name": "look"}}]
    with pytest.raises(openai.BadRequestError, match="tools: not supported"):
        client.chat.completions.create(**arguments, tools=tools)


def test_hub_client_text_generation(host, handler):
    generate, expected = (
        InferenceClient(host.url).text_generation,
        generate_in_process(handler, "Count"),
    )
    assert generate("Count", max_new_tokens=8) == expected
    assert "".join(generate("Count", max_new_tokens=8, stream=True)) == expected

    response = generate("Count", max_new_tokens=8, details=True)
    events = list(generate("Count", max_new_tokens=8, details=True, stream=True))
    assert response.generated_text == events[-1].generated_text == expected
    assert response.details.generated_tokens == events[-1].details.generated_tokens == len(events)
    logprobs = [token.logprob for token in response.details.tokens]
    assert [event.token.logprob for event in events] == pytest.approx(logprobs, abs=1e-4)

    with pytest.raises(ValidationError, match="top_p"):
        generate("Count", top_p=7.0)


def test_hub_client_chat_completion(host, handler):
    chat, expected = (
        InferenceClient(host.url).chat_completion,
        generate_in_process(handler, MESSAGES),
    )
    assert chat(MESSAGES, max_tokens=8).choices[0].message.content == expected
    chunks = chat(MESSAGES, max_tokens=8, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    response = chat(MESSAGES, response_format=JSON_FORMAT)
    assert json.loads(response.choices[0].message.content).keys() == {"visible"}


def test_hub_client_image_tasks(host, handler):
    client, data = InferenceClient(f"{host.url}?max_new_tokens=8"), encode_png(make_image())
    assert client.image_to_text(data).generated_text == generate_in_process(handler, data)
    [response] = client.visual_question_answering(data, "What is this?")
    assert response.answer == generate_in_process(handler, MESSAGES)


def test_langchain_defaults_are_greedy(host, handler):
    parameters = LANGCHAIN_DEFAULTS | {"max_new_tokens": 8}
    text = InferenceClient(host.url).text_generation("Count", **parameters)
    assert text == generate_in_process(handler, "Count")


def test_concurrent_clients_get_their_own_completions(host, handler):
    prompts = [f"Count from {number}" for number in range(12)]
    client = InferenceClient(host.url)

    def stream_text(prompt):
        return "".join(client.text_generation(prompt, max_new_tokens=8, stream=True))

    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(stream_text, prompts))
    responses = handler({"inputs": prompts, "max_new_tokens": 8})
    assert texts == [response["generated_text"] for response in responses]


def test_get_routes_are_served(host):
    assert http.get(f"{host.url}/health").text == "Ok"
    assert "\ninf_queue_size " in http.get(f"{host.url}/metrics").text
    assert "<title>Playground</title>" in http.get(f"{host.url}/playground").text


def test_log_has_request_lines_and_no_prompt(host):
    http.post(f"{host.url}/predict?stop=secret", json={"inputs": "secret", "max_new_tokens": 2})
    wait_until(lambda: "/predict 200 " in host.log_path.read_text())
    log = host.log_path.read_text()
    assert log.count("Ready in") == log.count("/predict 200 ") == 1
    assert "secret" not in log
    assert "Traceback" not in log


# Must be the last test in this module, because it terminates the host.
def test_sigterm_lets_in_flight_stream_finish(host):
    body = {"inputs": "Count", "min_new_tokens": 200, "max_new_tokens": 200}
    with http.stream("POST", f"{host.url}/generate_stream", json=body) as response:
        host.popen.send_signal(signal.SIGTERM)
        events = [json.loads(line[5:]) for line in response.iter_lines() if line]
    assert len(events) == 200
    assert events[-1]["generated_text"]
    assert host.popen.wait(60) in (0, -signal.SIGTERM)
