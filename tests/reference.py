"""The request helper of all tests, and reference outputs from transformers."""

import pytest
import torch
import transformers

from handlers.checkpoint import Checkpoint

LOGPROB_TOLERANCE = 1e-3


def generate_response(handler, inputs, **parameters):
    """Send one conversation and return its response object.

    The defaults are greedy decoding of 8 tokens with `details`. Pass None for a parameter to use
    the handler's own default instead.
    """
    parameters = {"max_new_tokens": 8, "do_sample": False, "details": True} | parameters
    response = handler({"inputs": inputs, "parameters": parameters})
    [response] = response if isinstance(response, list) else [response]
    return response


def get_token_ids(response):
    return [token["id"] for token in response["details"]["tokens"]]


def get_logprobs(response):
    return [token["logprob"] for token in response["details"]["tokens"]]


def are_outputs_close(first, second):
    expected_logprobs = pytest.approx(get_logprobs(second), abs=LOGPROB_TOLERANCE)
    return (
        get_token_ids(first) == get_token_ids(second) and get_logprobs(first) == expected_logprobs
    )


def assert_equals_generate(response, model, inputs, max_new_tokens=8):
    with torch.inference_mode():
        output = model.generate(
            **{name: value for name, value in inputs.items() if "token_type" not in name},
            max_new_tokens=max_new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    num_prompt_tokens = inputs["input_ids"].shape[1]
    token_ids = output.sequences[0, num_prompt_tokens:]
    logprobs = torch.cat(output.logits).log_softmax(-1).gather(1, token_ids[:, None]).flatten()
    assert response["details"]["prompt_tokens"] == num_prompt_tokens
    assert get_token_ids(response) == token_ids.tolist()
    assert get_logprobs(response) == pytest.approx(logprobs.tolist(), abs=LOGPROB_TOLERANCE)


def load_reference_model(model_class, source):
    model = model_class.from_pretrained(source, torch_dtype=torch.float32).eval()
    if model.config.model_type == "idefics3" and transformers.__version__.startswith("4.57."):
        # This version scales patch coordinates by 1 - 1e-6, which moves each patch to the previous
        # position. In 4.51 and 5.x, which run unmodified, a tile has positions 0, 1, 2...
        model.model.vision_model.embeddings.position_embedding.register_forward_pre_hook(
            lambda _, inputs: torch.arange(inputs[0].shape[1]).expand_as(inputs[0])
        )
    return model


def load_reference_tokenizer(source):
    # On transformers 5, `AutoTokenizer` drops a pre-tokenizer that SmolLM2's tokenizer.json lists.
    return transformers.PreTrainedTokenizerFast.from_pretrained(source)


def build_idefics3_inputs(source, messages, images, num_tile_tokens, **options):
    """Run the reference Idefics3 processor on `messages`, whose image parts have type `image`."""
    checkpoint = Checkpoint(source)
    # The reference resizes with Pillow. In transformers 5 that class has the suffix `Pil`.
    class_name = "Idefics3ImageProcessor"
    image_processor_class = getattr(transformers, f"{class_name}Pil", None) or getattr(
        transformers, class_name
    )
    processor = transformers.Idefics3Processor(
        image_processor_class.from_pretrained(source, **options),
        load_reference_tokenizer(source),
        image_seq_len=num_tile_tokens,
        chat_template=checkpoint.read_json("chat_template.json")["chat_template"],
    )
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=[images], return_tensors="pt")
