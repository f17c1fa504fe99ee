"""Deployment settings: `HANDLERS_<NAME>` variables, or keywords of `EndpointHandler`."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 2**20


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="HANDLERS_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    # Model
    model: str | None = None
    revision: str | None = None
    device: str = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    load_bits: int = 16
    base_model: str | None = None
    encoder: str | None = None
    tasks_config: str | None = None
    default_parameters: dict[str, Any] = Field(default_factory=dict)

    # Engine
    max_running_sequences: PositiveInt = 256
    max_step_tokens: PositiveInt | None = None  # None uses the default of the device type
    kv_cache_tokens: PositiveInt | None = None  # None sizes the cache from free memory
    vector_cache_bytes: PositiveInt = 512 * MIB
    cuda_graphs: bool = True
    triton: bool = True
    speculation: bool = True
    overlap: bool | None = None  # None overlaps steps on a GPU only

    # Serving
    api_key: SecretStr | None = None
    allow_private_urls: bool = False
    mount_routes: bool = True
    max_concurrent_requests: PositiveInt = 256
    memory_budget_bytes: PositiveInt | None = None  # None derives it from the memory limit
    memory_timeout_s: PositiveFloat = 30  # time that a request waits for a memory reservation
    # In the next two, every 64 KiB that is transferred restores one second.
    upload_timeout_s: PositiveFloat = 120  # total time to receive a request body
    response_timeout_s: PositiveFloat = 60  # total time blocked on a client that does not read
    shutdown_timeout_s: PositiveFloat = 25  # Kubernetes sends SIGKILL after 30 s by default

    # Per-request limits
    max_body_bytes: PositiveInt = 256 * MIB
    max_json_depth: PositiveInt = 64
    max_text_chars: PositiveInt = 2_000_000
    max_batch_size: PositiveInt = 256
    max_media_items: PositiveInt = 600
    max_media_bytes: PositiveInt = 128 * MIB
    max_image_pixels: PositiveInt = 120_000_000
    max_video_frames: PositiveInt = 540
    max_video_pixels: PositiveInt = 100_000_000_000  # decoded to reach the requested frames
    max_audio_s: PositiveFloat = 600
    fetch_timeout_s: PositiveFloat = 30
    max_stop_strings: PositiveInt = 32
    max_choices: PositiveInt = 10_000
    max_vocab_words: PositiveInt = 200_000
    max_beams: PositiveInt = 16  # also bounds `n` and `best_of`
    max_grammar_bytes: PositiveInt = MIB
