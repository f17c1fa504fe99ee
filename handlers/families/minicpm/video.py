"""Video frame sampling, temporal ids and frame grouping, as in the reference implementation."""

import math
from dataclasses import dataclass

from handlers.models.vision.resampler import NO_TEMPORAL_ID

TIME_STEP_S = 0.1  # the unit of a temporal id
MAX_GROUPS = 180
MAX_GROUP_SIZE = 3
MAX_UNPACKED_FRAMES = 64


@dataclass(frozen=True)
class SampledFrames:
    frame_indices: list[int]
    temporal_id_groups: list[tuple[int, ...]]  # one id per sampled frame


@dataclass(frozen=True)
class FrameSampler:
    pack_frames: bool
    fps: float
    max_frames: int
    num_frames: int | None = None  # overrides the frame count derived from `fps`
    group_size: int | None = None

    def sample_frames(self, num_source_frames: int, source_fps: float) -> SampledFrames:
        if self.pack_frames:
            return self._sample_packed_frames(num_source_frames, source_fps)
        stride = 1 if self.num_frames else max(round(source_fps / self.fps), 1)
        candidates = range(0, num_source_frames, stride)
        num_frames = min(self.num_frames or MAX_UNPACKED_FRAMES, len(candidates), self.max_frames)
        indices = _sample_uniform_indices(len(candidates), num_frames)
        frame_indices = [candidates[index] for index in indices]
        return SampledFrames(frame_indices, [(NO_TEMPORAL_ID,)] * num_frames)

    def _sample_packed_frames(self, num_source_frames: int, source_fps: float) -> SampledFrames:
        duration_s = num_source_frames / source_fps
        if self.num_frames:
            num_frames = min(self.num_frames, num_source_frames)
            group_size = math.ceil(num_frames / MAX_GROUPS)
        elif self.fps * int(duration_s) <= MAX_GROUPS:
            fps = min(self.fps, round(source_fps) or source_fps)
            num_frames, group_size = round(fps * min(MAX_GROUPS, duration_s)), 1
        else:
            num_frames = min(round(duration_s * self.fps), MAX_GROUPS * MAX_GROUP_SIZE)
            group_size = math.ceil(duration_s * self.fps / MAX_GROUPS)
        group_size = self.group_size or min(group_size, MAX_GROUP_SIZE)
        num_frames = min(max(num_frames, 1), self.max_frames)
        frame_indices = _sample_uniform_indices(num_source_frames, num_frames)
        ids = [_compute_temporal_id(index / source_fps, duration_s) for index in frame_indices]
        groups = [
            tuple(ids[start : start + group_size]) for start in range(0, len(ids), group_size)
        ]
        return SampledFrames(frame_indices, groups)


def _sample_uniform_indices(length: int, num_samples: int) -> list[int]:
    stride = length / num_samples
    return [int(index * stride + stride / 2) for index in range(num_samples)]


def _compute_temporal_id(time_s: float, duration_s: float) -> int:
    last_step = math.ceil(duration_s / TIME_STEP_S) - 1
    lower_step = min(int(time_s / TIME_STEP_S), last_step)
    upper_step = min(lower_step + 1, last_step)
    nearest_step = min(lower_step, upper_step, key=lambda step: abs(step * TIME_STEP_S - time_s))
    # Reproduces the reference's floating-point error, which subtracts 1 from 43, 81, 86 and others.
    return int(nearest_step * TIME_STEP_S / TIME_STEP_S)
