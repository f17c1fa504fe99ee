"""The conformance packs: tiny checkpoints in the official layouts, with reference outputs.

They are stored outside the repository, in the directory CONFORMANCE_DIR or ../shared/conformance.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from tests.tiny.common import to_data_url

REPOSITORY = Path(__file__).resolve().parents[2]
ROOT = Path(os.environ.get("CONFORMANCE_DIR") or REPOSITORY.parent / "shared" / "conformance")
PACKS = ("magma", "opencua", "kimi_vl", "minicpm_v", "multi_token")
ENCODERS = {
    "vision_clip": "clip",
    "vision_clip_pool": "clip",
    "audio_whisper": "whisper",
    "audio_clap": "clap",
    "audio_mert": "mert",
    "document_gte": "gte",
}

requires_packs = pytest.mark.skipif(
    not ROOT.is_dir(), reason=f"no conformance packs in {ROOT}; set CONFORMANCE_DIR"
)


def read_pack_json(pack, name):
    return json.loads((ROOT / pack / name).read_text())


@cache
def load_cases(pack):
    """Return the cases by name. Without packs, return a dummy so that the skip is reported."""
    if not ROOT.is_dir():
        return {"absent": None}
    return {case["name"]: case for case in read_pack_json(pack, "cases.json")}


def locate_checkpoint(pack, adapter=None):
    """Return the checkpoint directory of `pack` and its required settings."""
    directory = ROOT / pack / "model"
    if adapter is None:
        return directory, {}
    encoder = directory / "encoders" / ENCODERS[adapter]
    return directory / adapter, {"base_model": str(directory / "base"), "encoder": str(encoder)}


def build_request_body(case):
    body = _inline_media(case["request"])
    body["parameters"]["details"] = True
    return body


def _inline_media(value):
    if isinstance(value, dict):
        return {key: _inline_media(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_inline_media(item) for item in value]
    if isinstance(value, str) and value.startswith("media/"):
        return to_data_url((ROOT / value).read_bytes(), "application/octet-stream")
    return value
