"""Compares encoder outputs, to catch errors too small to change a log-probability by 1e-3."""

from contextlib import closing

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from handlers.families import EndpointHandler
from tests.conformance.packs import ROOT, load_cases, locate_checkpoint, requires_packs
from tests.families.scripted import run_encoder

pytestmark = requires_packs


@pytest.mark.parametrize("pack", ["opencua", "kimi_vl"])
def test_image_features_match_reference(pack):
    paths = sorted((ROOT / pack / "steps").iterdir())
    assert paths
    settings = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 1024}
    with closing(EndpointHandler(locate_checkpoint(pack)[0], **settings)) as handler:
        options = handler.get_processor_options(handler.parameters_class())
        for path in paths:
            [message] = load_cases(pack)[path.stem]["request"]["inputs"]
            urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
            images = [Image.open(ROOT / url).convert("RGB") for url in urls]
            inputs = [handler.preprocess_image(image, options).inputs for image in images]
            embeddings, _ = run_encoder(handler.encode_media([inputs]))
            expected = load_file(path)["image_features"]
            torch.testing.assert_close(embeddings, expected, atol=1e-4, rtol=0)
