import json

import pytest

from handlers.server import create_app
from tests.server.servers import http, parse_events, serve_in_thread
from tests.tiny.common import (
    encode_png,
    encode_video,
    make_image,
    make_image_part,
    make_user_message,
    to_data_url,
)

SHORT_PARAMETERS = {"max_new_tokens": 5}
CHAT_REQUEST = {"messages": [make_user_message("Hello")], "max_tokens": 5}
PNG = encode_png(make_image())


def post_chat(url, **overrides):
    return http.post(f"{url}/v1/chat/completions", json=CHAT_REQUEST | overrides)


def test_native_routes_match_handler_response(url, handler):
    body = {"inputs": "Count", "parameters": SHORT_PARAMETERS}
    expected = handler(body)
    assert http.post(url, json=body).json() == expected
    assert http.post(f"{url}/predict/", json=body).json() == expected
    assert http.post(f"{url}/generate", json=body).json() == expected[0]
    assert http.post(f"{url}/generate", json=body | {"inputs": ["Count"]}).json() == expected


@pytest.mark.parametrize(("path", "overrides"), [("/generate_stream", {}), ("/", {"stream": True})])
def test_stream_matches_non_streaming_response(url, handler, path, overrides):
    body = {"inputs": [make_user_message(make_image_part(), "What?")], "max_new_tokens": 40}
    response = http.post(url + path, json=body | overrides)
    events, expected = parse_events(response), handler(body)[0]["generated_text"]
    assert "".join(event["token"]["text"] for event in events) == expected
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["generated_text"] == expected
    assert response.content.isascii()
    assert not expected.isascii()


def test_token_is_sent_before_next_step(url, step_permits):
    body = {"inputs": "Hi", "min_new_tokens": 50}
    step_permits.release()
    with http.stream("POST", f"{url}/generate_stream", json=body) as response:
        lines = filter(None, response.iter_lines())
        assert '"index":1,' in next(lines)
        step_permits.release()
        assert '"index":2,' in next(lines)


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/json; charset=utf-8"},
        {"Content-Type": "application/json", "Accept": "application/json, text/plain, */*"},
        {"Content-Type": "application/x-www-form-urlencoded"},
        {},
    ],
)
def test_json_body_is_parsed_for_any_content_type(url, handler, headers):
    body = {"inputs": "Café", "parameters": SHORT_PARAMETERS}
    data = json.dumps(body, ensure_ascii=False).encode()
    assert http.post(url, content=data, headers=headers).json() == handler(body)


@pytest.mark.parametrize("content_type", [None, "image/jpeg", "application/octet-stream"])
def test_raw_image_takes_parameters_from_query(url, handler, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    [response] = http.post(
        f"{url}?max_new_tokens=3&details=true", content=PNG, headers=headers
    ).json()
    [expected] = handler({"inputs": PNG, "max_new_tokens": 3})
    assert response["generated_text"] == expected["generated_text"]
    assert response["details"]["generated_tokens"] <= 3


def test_raw_image_takes_question_and_choices(url, handler):
    [response] = http.post(f"{url}?question=42&choices=1&choices=a,b", content=PNG).json()
    [expected] = handler({"inputs": {"image": PNG, "question": "42"}, "choices": ["1", "a,b"]})
    assert response["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_raw_video_matches_video_url_message(url, handler):
    data, query = encode_video(), {"question": "What moves?", "num_frames": 2} | SHORT_PARAMETERS
    response = http.post(url, params=query, content=data, headers={"Content-Type": "video/mp4"})
    clip = {"type": "video_url", "video_url": {"url": to_data_url(data, "video/mp4")}}
    assert response.json() == handler(
        {"inputs": [make_user_message(clip, "What moves?")], "num_frames": 2} | SHORT_PARAMETERS
    )


def test_body_takes_precedence_over_query(url, handler):
    body = {"inputs": "Count", "parameters": SHORT_PARAMETERS}
    assert http.post(f"{url}?max_new_tokens=1", json=body).json() == handler(body)


def test_chat_logprobs_match_details(url, handler):
    content = post_chat(url, logprobs=True, top_logprobs=2).json()["choices"][0]["logprobs"][
        "content"
    ]
    tokens = handler(CHAT_REQUEST | {"details": True})[0]["details"]["tokens"]
    assert [bytes(entry["bytes"]) for entry in content] == [
        handler.tokenizer.token_bytes[token["id"]] for token in tokens
    ]
    logprobs = pytest.approx([token["logprob"] for token in tokens], abs=1e-4)
    assert [entry["logprob"] for entry in content] == logprobs
    assert [entry["top_logprobs"][0]["logprob"] for entry in content] == logprobs
    chunks = parse_events(post_chat(url, logprobs=True, stream=True))
    assert [
        chunk["choices"][0]["logprobs"]["content"][0]["logprob"] for chunk in chunks
    ] == logprobs


def test_seeded_chat_samples_match_when_streamed(url):
    sampling_parameters = {"n": 3, "seed": 7, "temperature": 2.0, "min_new_tokens": 5}
    response = post_chat(url, **sampling_parameters).json()
    texts = [choice["message"]["content"] for choice in response["choices"]]
    assert len(set(texts)) == 3
    assert response["usage"]["completion_tokens"] == 15
    streamed, stream = ["", "", ""], post_chat(url, **sampling_parameters, stream=True)
    for chunk in parse_events(stream):
        [choice] = chunk["choices"]
        streamed[choice["index"]] += choice["delta"]["content"]
    assert streamed == texts
    assert stream.text.endswith("data: [DONE]\n\n")


def test_chat_stop_string_truncates_content(url):
    [full_choice] = post_chat(url, max_tokens=12).json()["choices"]
    text = full_choice["message"]["content"]
    stop = next(letter for letter in text[3:] if letter.isalpha() and letter not in text[:3])
    [stopped_choice] = post_chat(url, max_tokens=12, stop=stop).json()["choices"]
    assert stopped_choice["message"]["content"] == text[: text.index(stop)].strip()
    assert (full_choice["finish_reason"], stopped_choice["finish_reason"]) == ("length", "stop")


def test_chat_accepts_extra_parameters_and_tool_messages(url):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history = [
        make_user_message("Is it raining?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    message = post_chat(url, messages=history, choices=["yes", "no"]).json()["choices"][0][
        "message"
    ]
    assert message["content"] == max(message["scores"], key=message["scores"].get)


def test_chat_returns_reasoning_and_family_fields(url, mock_output):
    boxes = [{"label": "cat", "box": [1, 2, 3, 4]}]
    mock_output("A cat.", "Whiskers.", boxes=boxes)
    expected = {"content": "A cat.", "reasoning_content": "Whiskers.", "boxes": boxes}
    assert post_chat(url).json()["choices"][0]["message"] == expected | {"role": "assistant"}
    assert parse_events(post_chat(url, stream=True))[-1]["choices"][0]["delta"] == expected


def test_demo_routes_are_served_only_for_minicpm(tiny_handler, url):
    question = [{"role": "user", "contents": [{"type": "text", "pairs": "Hello"}]}]
    params = {"max_new_tokens": 12, "sampling": False, "stream": True}
    body = {"image": "", "question": json.dumps(question), "params": json.dumps(params)}
    with serve_in_thread(create_app(tiny_handler("minicpm"))) as minicpm_url:
        data = http.post(f"{minicpm_url}/api", json=body | {"stream": True}).json()["data"]
        *events, last = parse_events(http.post(f"{minicpm_url}/api/stream", json=body))
        rejected = http.post(f"{minicpm_url}/api/stream", json=body | {"params": "["})
    assert data["result"].startswith("<think>\n")
    assert data["usage"]["output_tokens"] > 0
    assert "".join(event["chunk"] for event in events) == data["result"]
    assert last == {"chunk": "", "full_response": data["result"], "finished": True}
    assert (rejected.status_code, rejected.json()["finished"]) == (422, True)
    assert http.post(f"{url}/api", json=body).status_code == 404


def test_multi_token_native_body_gets_native_response(tiny_handler):
    body = {"messages": [{"role": "user", "content": "Hello"}], "parameters": SHORT_PARAMETERS}
    handler = tiny_handler("multi_token")
    with serve_in_thread(create_app(handler)) as url:
        response = http.post(f"{url}/generate", json=body).json()
        message = post_chat(url).json()["choices"][0]["message"]
    assert response == handler(body) == {"output": message["content"]}
