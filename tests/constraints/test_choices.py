import pytest
from PIL import Image, ImageDraw

from handlers import RequestError
from handlers.families import EndpointHandler
from tests.constraints.helpers import CHAT, stream_text
from tests.reference import generate_response
from tests.tiny.common import make_user_message, to_data_url

CHOICES = ["肯定", "a cat", " spaced ", "<|im_end|>", "🙂"]


@pytest.mark.parametrize("choice", CHOICES)
def test_generated_text_equals_the_choice(handler, choice):
    assert generate_response(handler, CHAT, choices=[choice], details=None) == {
        "generated_text": choice,
        "scores": {choice: 1.0},
    }
    assert generate_response(handler, "It is", choices=[choice])["generated_text"] == choice
    assert stream_text(handler, choices=[choice]) == choice


def test_highest_scoring_choice_is_returned(handler):
    response = generate_response(handler, CHAT, choices=CHOICES)
    assert list(response["scores"]) == CHOICES
    assert sum(response["scores"].values()) == pytest.approx(1)
    assert response["generated_text"] == max(CHOICES, key=response["scores"].get)


def test_choice_leading_space_depends_on_prompt_and_template(handler):
    def get_scored_text(inputs):
        response = generate_response(handler, inputs, choices=["cat"])
        return "".join(token["text"] for token in response["details"]["tokens"][:-1])

    assert (get_scored_text("It is"), get_scored_text("It is\n")) == (" cat", "cat")
    assert get_scored_text(CHAT) == (" cat" if "SentencePiece" in type(handler).__name__ else "cat")


def test_return_full_text_keeps_the_leading_space(handler):
    response = generate_response(handler, "It is", choices=["red"], return_full_text=True)
    assert response["generated_text"] == "It is red"


@pytest.mark.parametrize("field", ["choices", "vocab_list"])
def test_untokenizable_entry_is_rejected(tiny_handler, monkeypatch, field):
    handler = tiny_handler("text")
    # Imitate SmolLM2's tokenizer, which has no token for this byte and drops it.
    encode = handler.tokenizer.encode_plain
    monkeypatch.setattr(
        handler.tokenizer, "encode_plain", lambda text: encode(text.replace("\x04", ""))
    )
    with pytest.raises(RequestError, match=f"^{field}: .*cannot generate"):
        generate_response(handler, CHAT, **{field: ["yes", "n\x04o"]})


@pytest.mark.real_weights
def test_choice_and_its_prefix_can_each_be_selected():
    handler = EndpointHandler("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    try:
        for name in ("John", "John Doe"):
            messages = []
            for example_name in ("Mary", "Ann Lee", "Tom", "Bob Ray"):
                messages += [
                    make_user_message(f"Repeat: {example_name}"),
                    {"role": "assistant", "content": example_name},
                ]
            response = generate_response(
                handler,
                [*messages, make_user_message(f"Repeat: {name}")],
                choices=["John", "John Doe"],
            )
            assert response["generated_text"] == name
    finally:
        handler.close()


@pytest.mark.real_weights
def test_smolvlm_zero_shot_image_classification(request):
    house = Image.open(request.config.rootpath / "examples" / "house.png")
    circle = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(circle).ellipse((206, 14, 306, 114), fill="blue")
    labels = ["dog", "house", "blue circle", "pizza", "car"]
    handler = EndpointHandler("HuggingFaceTB/SmolVLM-256M-Instruct")
    try:
        for image, label in ((house, "house"), (circle, "blue circle")):
            body = {"inputs": to_data_url(image), "parameters": {"candidate_labels": labels}}
            assert handler(body)[0]["label"] == label
    finally:
        handler.close()
