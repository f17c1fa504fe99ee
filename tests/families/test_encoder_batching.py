"""`encode_media` shares forward passes between images without changing their embeddings."""

from contextlib import closing, contextmanager

import pytest
import torch
from torch.nn import functional

from handlers.families import EndpointHandler
from tests.conftest import TINY_SETTINGS
from tests.families.scripted import run_encoder, set_cpu_batch_limits
from tests.tiny.common import make_image

CPU_SETTINGS = {"device": "cpu"}
FAMILIES = ["smolvlm", "opencua", "kimi_vl"]
PACKED_FAMILIES = ["opencua", "kimi_vl"]
# Media items, as the sizes of their frames. The shapes repeat across items, include a transposed
# pair, and produce partial windows at the right edge, the bottom edge and the corner.
MIXED_SIZES = [
    [(168, 140)],
    [(56, 56), (56, 56), (56, 56)],
    [(308, 252)],
    [(140, 168)],
    [(168, 140)],
    [(224, 112), (84, 28)],
]


@pytest.fixture
def handler(tiny_handler, family):
    return tiny_handler(family, **CPU_SETTINGS)


def preprocess_batch(handler, item_sizes):
    """Return an `encode_media` batch in which every image has different pixels."""
    # Only SmolVLM has `do_image_splitting`; the other families ignore it.
    parameters = handler.parameters_class().model_copy(update={"do_image_splitting": True})
    options = handler.get_processor_options(parameters)
    return [
        [
            handler.preprocess_image(make_image(*size, seed=10 * item + frame), options).inputs
            for frame, size in enumerate(sizes)
        ]
        for item, sizes in enumerate(item_sizes)
    ]


@contextmanager
def record_passes(handler):
    """Record the number of patches in each forward pass of the first encoder layer."""
    encoder, patch_counts = handler.vision_encoder, []
    first_layer = (encoder.layers if hasattr(encoder, "layers") else encoder.blocks)[0]
    with first_layer.register_forward_pre_hook(
        lambda _, args: patch_counts.append(args[0].shape[:-1].numel())
    ):
        yield patch_counts


def record_attention_calls(monkeypatch):
    """Record the batch size and query length of each SDPA call."""
    calls, sdpa = [], functional.scaled_dot_product_attention

    def record_call(query, key, value):
        calls.append((query.shape[0], query.shape[2]))
        return sdpa(query, key, value)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", record_call)
    return calls


@pytest.mark.parametrize(("max_patches", "chunk_rows"), [(4096, 4096), (4096, 40), (300, 130)])
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_batch_matches_single_images_in_fewer_passes(
    handler, monkeypatch, max_patches, chunk_rows
):
    batch = preprocess_batch(handler, MIXED_SIZES)
    images = [image for item in batch for image in item]
    with record_passes(handler) as single_passes:
        expected = torch.cat([run_encoder(handler.encode_media([[image]]))[0] for image in images])

    set_cpu_batch_limits(
        monkeypatch, encoder_batch_patches=max_patches, encoder_chunk_rows=chunk_rows
    )
    with record_passes(handler) as batched_passes:
        embeddings, num_yields = run_encoder(handler.encode_media(batch))

    assert embeddings.dtype == torch.float32
    torch.testing.assert_close(embeddings, expected)
    assert sum(batched_passes) == sum(single_passes)  # no padding
    assert len(batched_passes) < len(single_passes) == len(images)
    assert (len(batched_passes) == 1) == (sum(single_passes) <= max_patches)
    assert all(count <= max_patches or count in single_passes for count in batched_passes)
    assert num_yields >= 2 * len(batched_passes)  # every tiny encoder has at least two layers


@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_image_over_the_patch_budget_runs_alone(handler, monkeypatch):
    set_cpu_batch_limits(monkeypatch, encoder_batch_patches=100)
    batch = preprocess_batch(handler, [[(56, 56)], [(168, 140)], [(84, 56)]])
    with record_passes(handler) as passes:
        run_encoder(handler.encode_media(batch))
    assert passes == [16 + 24, 120]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("kimi_vl", [(2, 64), (1, 128)] * 2),
        # Window attention, full attention, window attention. All four windows are 8 x 8.
        ("opencua", [(4, 64), (2, 64), (1, 128), (4, 64)]),
    ],
)
def test_equal_shapes_share_an_attention_call(handler, monkeypatch, expected):
    batch = preprocess_batch(handler, [[(112, 112)], [(224, 112)], [(112, 112)]])
    calls = record_attention_calls(monkeypatch)
    run_encoder(handler.encode_media(batch))
    assert calls == expected


@pytest.mark.parametrize("family", ["opencua"])
def test_batched_attention_yields_between_chunks(handler, monkeypatch):
    set_cpu_batch_limits(monkeypatch, encoder_chunk_rows=128)
    batch = preprocess_batch(handler, [[(112, 112)] * 4])
    calls = record_attention_calls(monkeypatch)
    _, num_yields = run_encoder(handler.encode_media(batch))
    assert calls == [(4, 64), (2, 64), (2, 64), (4, 64)]
    # Per layer: the projection, the MLP and the layer's end. Then one in full attention.
    assert num_yields == 3 * 3 + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_encoder_memory_covers_a_full_batch_and_the_largest_image(
    tiny_checkpoint, monkeypatch, family
):
    def get_reserved_bytes(max_patches):
        set_cpu_batch_limits(monkeypatch, encoder_batch_patches=max_patches)
        directory, settings = tiny_checkpoint(family)
        settings = TINY_SETTINGS | CPU_SETTINGS | settings
        with closing(EndpointHandler(directory, **settings)) as handler:
            return handler.encoder_memory_bytes

    min_bytes_per_patch = 8 * 32 * torch.float32.itemsize  # eight tensors of hidden_size=32
    largest_unit_patches = {"smolvlm": 16, "opencua": 65_536, "kimi_vl": 4096}[family]
    assert get_reserved_bytes(1) >= largest_unit_patches * min_bytes_per_patch
    assert get_reserved_bytes(2**17) >= 2**17 * min_bytes_per_patch
