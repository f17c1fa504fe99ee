from contextlib import closing

import pytest

from handlers.checkpoint import QWEN_SPLIT_PATTERN, load_sentencepiece, load_tiktoken
from handlers.families import text
from tests.conftest import TINY_SETTINGS
from tests.tiny import common

# Like Llama 2's template, this one puts a space before each assistant message.
LEADING_SPACE_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% else %} {{ message.content }}</s>{% endif %}{% endfor %}"
)


class SentencePieceHandler(text.EndpointHandler):
    def load_tokenizer(self):
        return load_sentencepiece(self.checkpoint)


class TiktokenHandler(text.EndpointHandler):
    def load_tokenizer(self):
        return load_tiktoken(self.checkpoint, QWEN_SPLIT_PATTERN, 4)


def write_byte_level_tokenizer(checkpoint_directory):
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    token_ids = common.write_tokenizer(
        checkpoint_directory, special_tokens, ["<think>"], chat_template=common.CHATML
    )
    return text.EndpointHandler, [token_ids["<|endoftext|>"], token_ids["<|im_end|>"]]


def write_sentencepiece_tokenizer(checkpoint_directory):
    common.write_sentencepiece(checkpoint_directory, chat_template=LEADING_SPACE_TEMPLATE)
    return SentencePieceHandler, [2]


def write_tiktoken_tokenizer(checkpoint_directory):
    offsets = {"<|im_start|>": 0, "<|im_end|>": 1, "[EOS]": 3}
    token_ids = common.write_tiktoken(checkpoint_directory, offsets, chat_template=common.CHATML)
    return TiktokenHandler, [token_ids["<|im_end|>"], token_ids["[EOS]"]]


# Each function returns the handler class and the stop token ids for its tokenizer.
TOKENIZER_WRITERS = {
    "byte_level": write_byte_level_tokenizer,
    "sentencepiece": write_sentencepiece_tokenizer,
    "tiktoken": write_tiktoken_tokenizer,
}


@pytest.fixture(scope="session", params=list(TOKENIZER_WRITERS))
def handler(request, tmp_path_factory):
    """A random-weight model whose `vocab_size` exceeds the tokenizer's vocabulary size."""
    checkpoint_directory = tmp_path_factory.mktemp(request.param)
    handler_class, stop_token_ids = TOKENIZER_WRITERS[request.param](checkpoint_directory)
    config = common.make_decoder_config(
        vocab_size=common.NUM_BASE_TOKENS + 37, eos_token_id=stop_token_ids
    )
    common.write_json(checkpoint_directory, "config.json", config)
    common.write_weights(
        checkpoint_directory, common.make_random_tensors(common.get_decoder_shapes(config))
    )
    with closing(handler_class(checkpoint_directory, **TINY_SETTINGS)) as loaded_handler:
        yield loaded_handler
