import base64
import copy

import pytest
from PIL import Image

from handlers.media import MediaSource
from handlers.request import Message
from tests.media.builders import encode_image
from tests.request.parsing import get_request_error, make_user_chat, parse_body

PIL_IMAGE = Image.new("RGB", (4, 4))
PNG = encode_image(PIL_IMAGE, "PNG")
PNG_BASE64 = base64.b64encode(PNG).decode()
URL = "https://files.test/a"
MESSAGES = [{"role": "user", "content": "Hi"}]
IMAGE_PART = {"type": "image_url", "image_url": {"url": URL}}


def get_user_parts(request):
    [[message]] = request.conversations
    assert message.role == "user"
    return [part if isinstance(part, str) else (part.modality, part.data) for part in message.parts]


@pytest.mark.parametrize("text", ["Once upon", " ", URL, "<|im_start|>user"])
def test_string_input_is_an_unmodified_raw_prompt(text):
    request = parse_body({"inputs": text, "parameters": None})
    assert (request.conversations, request.input_format, request.stream) == (
        (text,),
        "string",
        False,
    )


@pytest.mark.parametrize("key", ["inputs", "messages"])
def test_messages(key):
    request = parse_body({key: [{"role": "developer", "content": "Be brief."}, *MESSAGES]})
    assert request.input_format == "messages"
    assert request.conversations == ((Message("system", ("Be brief.",)), Message("user", ("Hi",))),)


def test_messages_inside_inputs():
    assert (
        parse_body({"inputs": {"messages": MESSAGES}}).conversations
        == parse_body({"inputs": MESSAGES}).conversations
    )


def test_batch_can_mix_input_formats():
    request = parse_body({"inputs": ["Once", MESSAGES, {"image": URL, "text": "What?"}, PNG]})
    assert request.input_format == "batch"
    assert request.conversations[:2] == ("Once", (Message("user", ("Hi",)),))
    assert [source.field for source in request.media_sources] == ["inputs[2].image", "inputs[3]"]
    assert parse_body({"inputs": [MESSAGES]}).input_format == "batch"


@pytest.mark.parametrize(
    "image", [PNG, bytearray(PNG), PNG_BASE64, f"data:;base64,{PNG_BASE64}", PIL_IMAGE]
)
def test_image_without_text_gets_the_caption_prompt(image):
    request = parse_body({"inputs": image})
    assert (request.input_format, get_user_parts(request)) == (
        "image",
        [("image", image), "Describe this image."],
    )


@pytest.mark.parametrize(
    ("body", "input_format"),
    [
        ({"inputs": {"image": PNG_BASE64, "question": "Why?"}}, "question"),  # document QA
        (
            {"inputs": PNG_BASE64, "image": PNG_BASE64, "question": "Why?", "parameters": {}},
            "question",
        ),  # VQA
        ({"inputs": PNG_BASE64, "parameters": {"question": "Why?"}}, "question"),  # a query string
        ({"inputs": {"image": PNG_BASE64, "text": "Why?"}}, "image"),
        ({"inputs": "Why?", "image": PNG_BASE64}, "image"),
    ],
)
def test_image_question_formats(body, input_format):
    request = parse_body(body)
    assert (request.input_format, get_user_parts(request)) == (
        input_format,
        [("image", PNG_BASE64), "Why?"],
    )


@pytest.mark.parametrize(
    ("part", "modality", "data", "field"),
    [
        (IMAGE_PART, "image", URL, "image_url.url"),
        ({"type": "image_url", "image_url": URL}, "image", URL, "image_url"),
        ({"type": "image", "image": PIL_IMAGE}, "image", PIL_IMAGE, "image"),
        ({"type": "image", "url": URL}, "image", URL, "url"),
        ({"type": "video_url", "video_url": {"url": URL}}, "video", URL, "video_url.url"),
        ({"type": "audio_url", "audio_url": {"url": URL}}, "audio", URL, "audio_url.url"),
        (
            {"type": "input_audio", "input_audio": {"data": PNG_BASE64}},
            "audio",
            PNG_BASE64,
            "input_audio.data",
        ),
        ({"type": "document", "document": "Words"}, "document", "Words", "document"),
    ],
)
def test_media_parts_keep_their_order(part, modality, data, field):
    content = ({"type": "text", "text": "Before:"}, part, "After:", part)
    [[message]] = parse_body({"inputs": make_user_chat(*content)}).conversations
    first, second = (
        MediaSource(modality, data, f"inputs[0].content[{index}].{field}") for index in (1, 3)
    )
    assert message.parts == ("Before:", first, "After:", second)


def test_history_with_null_content_and_tool_calls():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": None, "refusal": None, "boxes": []},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    assert parse_body({"messages": history}).conversations[0][1:] == (
        Message("assistant", ("",)),
        Message("assistant", ('{"name": "add", "arguments": {"a": 1}}',)),
        Message("tool", ("2",)),
    )


def test_zero_shot_text():
    parameters = {"candidate_labels": ["joy", "anger"], "multi_label": False}
    request = parse_body({"inputs": "I won!", "parameters": parameters})
    assert (request.input_format, request.parameters.choices) == ("labels", ("joy", "anger"))
    assert get_user_parts(request) == [
        "Text: I won!\n\nWhich of these labels fits best: joy, anger? Answer with the label only."
    ]


def test_zero_shot_image_with_a_hypothesis():
    parameters = {"candidate_labels": "cat, dog", "hypothesis_template": "A {0.x} photo of a {}."}
    image, question = get_user_parts(parse_body({"inputs": PNG_BASE64, "parameters": parameters}))
    assert image == ("image", PNG_BASE64)
    assert question.startswith("Which") and '"A {0.x} photo of a ___.": cat, dog?' in question


def test_zero_shot_on_messages_keeps_roles_alternating():
    history = [*MESSAGES, {"role": "assistant", "content": "Hello"}]
    request = parse_body({"inputs": [MESSAGES, history], "candidate_labels": ["kind", "rude"]})
    assert [[message.role for message in chat] for chat in request.conversations] == [
        ["user"],
        ["user", "assistant", "user"],
    ]
    assert all("kind, rude" in chat[-1].parts[-1] for chat in request.conversations)


def test_body_is_neither_mutated_nor_aliased():
    schema = {"type": "object", "required": ["a"]}
    body = {
        "inputs": make_user_chat(IMAGE_PART, "Hi"),
        "stream": True,
        "parameters": {"max_tokens": 3, "grammar": {"type": "json", "value": schema}},
    }
    original_body = copy.deepcopy(body)
    parse_body(body).parameters.grammar.value["required"].append("b")
    assert body == original_body


@pytest.mark.parametrize(
    ("body", "expected_prefix"),
    [
        (["Hi"], "body: expected an object, not a list"),
        ({}, "inputs: missing"),
        ({"inputs": None}, "inputs: missing"),
        ({"inputs": ""}, "inputs: the string is empty"),
        ({"inputs": []}, "inputs: empty"),
        ({"inputs": make_user_chat()}, "inputs: empty"),
        ({"inputs": 7}, "inputs: expected a string"),
        ({"inputs": ["Hi", None]}, "inputs[1]: expected a string"),
        ({"inputs": [["Hi"]]}, "inputs[0][0]: expected an object"),
        ({"inputs": MESSAGES[0]}, "inputs: a message must be in a list"),
        ({"inputs": "Hi \ud83d"}, "inputs: character 3 is an unpaired surrogate"),
        ({"inputs": {"question": "Why?"}}, "inputs.image: expected the image"),
        (
            {"inputs": {"image": PNG_BASE64, "questoin": "Why?"}},
            "inputs.questoin: unknown field; did you",
        ),
        ({"inputs": "Hi", "messages": MESSAGES}, "messages: cannot be combined with `inputs`"),
        ({"inputs": MESSAGES, "image": PNG_BASE64}, "image: cannot be combined with messages"),
        ({"inputs": PNG_BASE64, "image": URL}, "inputs: differs from `image`"),
        ({"inputs": {"messages": MESSAGES, "seed": 1}}, "inputs.seed: unknown field"),
        ({"messages": "Hi"}, "messages: expected a list"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role: missing"),
        ({"messages": [{"role": "user", "content": None}]}, "messages[0].content: expected"),
        (
            {"messages": [MESSAGES[0] | {"images": [PNG_BASE64]}]},
            "messages[0].images: unknown field",
        ),
        (
            {"inputs": make_user_chat({"type": "text", "text": None})},
            "inputs[0].content[0].text: expected",
        ),
        (
            {"inputs": make_user_chat({"type": "file"})},
            "inputs[0].content[0].type: missing or unknown",
        ),
        (
            {"inputs": make_user_chat({"type": "image"})},
            "inputs[0].content[0].image: expected the image",
        ),
        (
            {"inputs": make_user_chat({"type": "video", "video": PIL_IMAGE})},
            "inputs[0].content[0].video: exp",
        ),
    ],
)
def test_input_error_names_the_field(body, expected_prefix):
    assert get_request_error(body).startswith(expected_prefix)
