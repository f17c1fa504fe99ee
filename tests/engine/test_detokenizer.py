import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from handlers.engine.detokenizer import IncrementalDetokenizer


def decode_tokens(token_bytes, *stop):
    detokenizer = IncrementalDetokenizer(
        SimpleNamespace(token_bytes=token_bytes, special_ids=frozenset()), stop
    )
    texts = []
    for index in range(len(token_bytes)):
        texts.append(detokenizer.decode_next(index, final=index == len(token_bytes) - 1))
        if detokenizer.stopped:
            break
    return texts


def test_stop_string_truncates_inside_a_token():
    assert "".join(decode_tokens([b" is", b" Paris", b"."], "Pari")) == " is "


def test_partial_stop_string_is_buffered_until_it_mismatches():
    assert decode_tokens([b"a Pa", b"r", b"k", b" P"], "Pari") == ["a ", "", "Park", " P"]


def test_multibyte_character_is_buffered_across_tokens():
    assert decode_tokens([b"\xf0\x9f", b"\x99", b"\x82", b"!"]) == ["", "", "🙂", "!"]


@pytest.mark.parametrize("seed", range(5))
def test_incremental_output_equals_full_decode_truncated_at_stop(seed):
    rng = random.Random(seed)
    for _ in range(400):
        data = "".join(rng.choices("abé你🙂", k=rng.randint(1, 14))).encode()
        data = data[: rng.randint(1, len(data))]
        stop = ["".join(rng.choices("abé你🙂", k=rng.randint(1, 3))) for _ in range(2)]
        offsets = sorted({0, len(data), *rng.choices(range(len(data)), k=8)})
        token_bytes = [data[start:end] for start, end in pairwise(offsets)]
        for end in offsets[1:]:
            expected = data[:end].decode(errors="replace")
            if starts := [expected.find(string) for string in stop if string in expected]:
                expected = expected[: min(starts)]
                break
        assert "".join(decode_tokens(token_bytes, *stop)) == expected
