"""The contract between a media encoder and the encoder runner."""

from collections.abc import Generator

from torch import Tensor

# An encoder forward pass. It yields between layers or tiles, so that decode steps can run in
# between, and returns the embeddings of all its inputs in order: (num_tokens, hidden_size).
EncoderGenerator = Generator[None, None, Tensor]
