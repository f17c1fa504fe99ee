"""Checkpoint files, tokenizers and weights. Code in a checkpoint is never executed."""

from handlers.checkpoint.fast_tokenizer import QWEN_SPLIT_PATTERN, load_tokenizer
from handlers.checkpoint.files import Checkpoint, open_checkpoint
from handlers.checkpoint.slow_tokenizer import load_sentencepiece, load_tiktoken
from handlers.checkpoint.tokenizer import Tokenizer
from handlers.checkpoint.weights import Weights

__all__ = [
    "QWEN_SPLIT_PATTERN",
    "Checkpoint",
    "Tokenizer",
    "Weights",
    "load_sentencepiece",
    "load_tiktoken",
    "load_tokenizer",
    "open_checkpoint",
]
