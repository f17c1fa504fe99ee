"""Base64 is decoded in chunks, whose boundaries must not affect the result."""

import base64

import pytest

from handlers.media import source


@pytest.mark.parametrize("chunk_chars", [1, 3, 4, 7, 64])
@pytest.mark.parametrize("length", [1, 2, 3, 100, 101, 102])
def test_chunked_decoding_matches_the_standard_library(monkeypatch, chunk_chars, length):
    monkeypatch.setattr(source, "BASE64_CHUNK_CHARS", chunk_chars)
    data = bytes(range(255, 255 - length, -1))
    standard = base64.b64encode(data).decode()
    for text in (
        standard,
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
    ):
        assert source._decode_base64(text) == data
    with pytest.raises(ValueError, match=r"(?i)padding|excess"):
        source._decode_base64("QQ==" + standard)
