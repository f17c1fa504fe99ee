import pytest
import torch

from handlers.checkpoint import Checkpoint
from handlers.families.minicpm.slicing import ImageSlicer
from handlers.families.minicpm.video import FrameSampler
from handlers.layers.backends.device import DeviceConfig
from handlers.models.vision.minicpm import (
    MAX_PATCHES,
    MiniCPMVisionEncoder,
    ResamplerInput,
    compute_position_buckets,
)
from handlers.models.vision.pixels import to_tensor
from tests.families.scripted import run_encoder, set_cpu_batch_limits
from tests.tiny.common import make_image

SLICER = ImageSlicer(448, 14)


@pytest.mark.parametrize(
    ("size", "max_tiles", "overview", "grid", "tile"),
    [
        ((37, 23), 9, (560, 350), (0, 0), None),
        ((512, 512), 9, (448, 448), (1, 2), (630, 322)),
        ((1280, 720), 9, (602, 336), (3, 2), (490, 406)),
        ((1280, 720), 1, (602, 336), (0, 0), None),
    ],
)
def test_slice_sizes_match_reference(size, max_tiles, overview, grid, tile):
    sliced = SLICER.slice_image(make_image(*size), max_tiles)
    sizes = [(pixels.shape[1], pixels.shape[0]) for pixels in sliced.slices]
    assert (sliced.grid, sizes) == (grid, [overview] + [tile] * (grid[0] * grid[1]))


def test_max_tiles_changes_grid():
    assert [SLICER.select_grid((1100, 734), limit) for limit in (9, 4)] == [(3, 2), (2, 2)]


@pytest.mark.parametrize("length", [1000, 65_535])
def test_extreme_aspect_ratio_slice_fits_patch_limit(length):
    for width, height in (
        SLICER.compute_slice_size(length, 1),
        SLICER.compute_slice_size(1, length),
    ):
        assert 1 <= width * height // 14**2 <= MAX_PATCHES


def test_position_buckets_reproduce_float32_ties():
    mismatches = {
        length: (70 * torch.arange(length) // length - compute_position_buckets(length, 70))
        .nonzero()
        .flatten()
        .tolist()
        for length in range(1, 71)
    }
    assert [length for length, indices in mismatches.items() if indices] == [25, 49, 50, 55, 58]
    assert mismatches[25] == [5, 10, 15, 20]


def test_frame_packing_matches_reference_example():
    sampled = FrameSampler(True, fps=3, max_frames=540).sample_frames(60, 30)
    assert sampled.frame_indices == [5, 15, 25, 35, 45, 55]
    assert sampled.temporal_id_groups == [(2,), (5,), (8,), (12,), (15,), (18,)]


def test_temporal_ids_reproduce_reference_rounding():
    ids = [
        group[0]
        for group in FrameSampler(True, fps=10, max_frames=540)
        .sample_frames(100, 10)
        .temporal_id_groups
    ]
    assert [step for step, temporal_id in enumerate(ids) if temporal_id != step] == [43, 81, 86, 91]


@pytest.mark.parametrize(
    ("options", "num_source_frames", "source_fps", "num_frames", "num_groups"),
    [
        ({}, 1, 30, 1, 1),  # the reference implementation would sample no frames
        ({}, 10, 0.25, 10, 10),
        ({}, 1800, 30, 180, 180),
        ({}, 3000, 30, 300, 150),
        ({}, 10**7, 30, 540, 180),
        ({"max_frames": 30}, 3000, 30, 30, 15),
        ({"group_size": 4}, 60, 30, 6, 2),
        ({"num_frames": 5}, 3000, 30, 5, 5),
        ({"num_frames": 8}, 3, 30, 3, 3),
        ({"pack_frames": False, "fps": 1}, 300, 30, 10, 10),
        ({"pack_frames": False, "fps": 1}, 30_000, 30, 64, 64),
        ({"pack_frames": False, "num_frames": 100}, 300, 30, 100, 100),
    ],
)
def test_frame_and_group_counts(options, num_source_frames, source_fps, num_frames, num_groups):
    sampler = FrameSampler(**{"pack_frames": True, "fps": 3, "max_frames": 540} | options)
    sampled = sampler.sample_frames(num_source_frames, source_fps)
    assert (len(sampled.frame_indices), len(sampled.temporal_id_groups)) == (num_frames, num_groups)
    assert sum(map(len, sampled.temporal_id_groups)) == num_frames
    assert sampled.frame_indices == sorted(sampled.frame_indices)
    assert sampled.frame_indices[-1] < num_source_frames


@pytest.fixture
def load_encoder(tiny_checkpoint):
    checkpoint = Checkpoint(tiny_checkpoint("minicpm")[0])

    def load(dtype, **config_overrides):
        device_config = DeviceConfig(torch.device("cpu"), dtype)
        return MiniCPMVisionEncoder(
            checkpoint.config | config_overrides, {}, checkpoint.open_weights(), device_config
        )

    return load


def make_slice(width, height, seed=0):
    return to_tensor(make_image(width, height, seed))


@pytest.mark.parametrize(
    ("max_patches", "expected_batch_sizes"),
    [(1024, [2, 6, 1]), (64, [2, 4, 2, 1]), (1, [1] * 9)],  # a 32 x 32 slice has 16 patches
)
def test_mixed_batch_matches_separate_inputs_in_fewer_passes(
    load_encoder, monkeypatch, max_patches, expected_batch_sizes
):
    set_cpu_batch_limits(monkeypatch, encoder_batch_patches=max_patches)
    encoder = load_encoder(torch.float32)
    square_slices = [make_slice(32, 32, seed) for seed in range(6)]
    inputs = [
        ResamplerInput(square_slices[:2], [0, 5]),
        ResamplerInput([make_slice(48, 16)], [-1]),
        ResamplerInput([*square_slices[2:5], make_slice(16, 40)], [10, 15, 20, 25]),
        ResamplerInput([make_slice(48, 16, 1)], [-1]),
        ResamplerInput(square_slices[5:], [-1]),
    ]
    expected = torch.cat([run_encoder(encoder.encode([single]))[0] for single in inputs])

    batch_sizes = []  # the separate inputs take at least 6 passes
    encoder.layers[0].register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    actual, num_yields = run_encoder(encoder.encode(inputs))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert batch_sizes == expected_batch_sizes
    assert num_yields == len(batch_sizes) * len(encoder.layers) + len(inputs)


def test_bfloat16_computes_position_embeddings_in_float32(load_encoder):
    """bfloat16 rounds temporal id 1203 to 1200, which would make these two inputs equal."""
    inputs = [
        ResamplerInput([make_slice(32, 32), make_slice(32, 32, 1)], [0, time])
        for time in (1200, 1203)
    ]
    float32_output, bfloat16_output = (
        run_encoder(load_encoder(dtype).encode(inputs))[0].float().chunk(2)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (bfloat16_output[1] - float32_output[1]).norm() < (
        float32_output[0] - float32_output[1]
    ).norm() / 3


def test_drop_vision_last_layer_removes_last_layer(load_encoder):
    inputs = [ResamplerInput([make_slice(32, 32)], [-1])]
    full_encoder, truncated_encoder = (
        load_encoder(torch.float32),
        load_encoder(torch.float32, drop_vision_last_layer=True),
    )
    del full_encoder.layers[-1]
    torch.testing.assert_close(
        run_encoder(truncated_encoder.encode(inputs))[0],
        run_encoder(full_encoder.encode(inputs))[0],
    )
