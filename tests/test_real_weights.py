"""In float32, real checkpoints produce the same greedy token ids as transformers' `generate`."""

from contextlib import closing

import pytest
import transformers
from PIL import Image, ImageDraw

from handlers.families import EndpointHandler
from tests import reference
from tests.tiny.common import make_user_message

pytestmark = pytest.mark.real_weights

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
NUM_TOKENS = 16


def load_handler(model):
    return closing(EndpointHandler(model, dtype="float32", kv_cache_tokens=4096))


def test_smollm2_on_the_paged_model_runner():
    messages = [{"role": "user", "content": "Name  3 rivers, and say where they are. Café 你好"}]
    with load_handler(SMOLLM) as handler:
        response = reference.generate_response(handler, messages, max_new_tokens=NUM_TOKENS)
    inputs = reference.load_reference_tokenizer(SMOLLM).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = reference.load_reference_model(transformers.AutoModelForCausalLM, SMOLLM)
    reference.assert_equals_generate(response, model, inputs, NUM_TOKENS)


def test_gpt2_on_the_transformers_model_runner():
    prompt = "The three longest rivers in Europe are"
    with load_handler(GPT2) as handler:
        response = reference.generate_response(handler, prompt, max_new_tokens=NUM_TOKENS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model = reference.load_reference_model(transformers.AutoModelForCausalLM, GPT2)
    inputs = tokenizer(prompt, return_tensors="pt")
    reference.assert_equals_generate(response, model, inputs, NUM_TOKENS)
    assert response["generated_text"] == tokenizer.decode(reference.get_token_ids(response))


@pytest.fixture(scope="module")
def smolvlm():
    with load_handler(SMOLVLM) as handler:
        yield (
            handler,
            reference.load_reference_model(transformers.Idefics3ForConditionalGeneration, SMOLVLM),
        )


# These sizes produce one row or column of tiles: 5 in total, versus 13 or 17 for a photograph.
@pytest.mark.parametrize("size", [(901, 211), (173, 750)], ids=["wide", "tall"])
def test_smolvlm(smolvlm, size):
    handler, model = smolvlm
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((10, 10, 160, 160), "red")
    ImageDraw.Draw(image).rectangle((size[0] - 150, size[1] - 150, *size), "blue")
    messages = [make_user_message({"type": "image", "image": image}, "Describe the shapes.")]
    response = reference.generate_response(handler, messages, max_new_tokens=NUM_TOKENS)
    inputs = reference.build_idefics3_inputs(SMOLVLM, messages, [image], num_tile_tokens=64)
    reference.assert_equals_generate(response, model, inputs, NUM_TOKENS)
