"""The vision encoders: CLIP for images and X-CLIP for videos."""

from typing import Any

import torch
from torch.nn import functional

from handlers.checkpoint import Checkpoint
from handlers.models.multi_token.encoder import (
    FeatureGenerator,
    ModalityEncoder,
    create_meta_model,
    select_submodules,
)
from handlers.models.vision.pixels import Normalizer


class _ViTEncoder(ModalityEncoder):
    def configure_inputs(self, checkpoint: Checkpoint, num_frames: int) -> None:
        """Set the pixel normalization and the batch size for inputs of `num_frames` images."""
        self._normalize = Normalizer.from_config(checkpoint.read_json("preprocessor_config.json"))
        num_positions = (self.config.image_size // self.config.patch_size) ** 2 + 1
        self.max_batch_size = self.compute_max_batch_size(
            num_frames * num_positions,
            self.config.hidden_size,
            self.config.intermediate_size,
            self.config.num_attention_heads * num_positions,
        )


class _ClipEncoder(_ViTEncoder):
    model_type = "clip"

    def load_model(self, checkpoint: Checkpoint) -> None:
        model = create_meta_model("CLIPVisionModel", checkpoint.config["vision_config"])
        vision_model = getattr(model, "vision_model", model)  # transformers 5 has no wrapper
        weights = checkpoint.open_weights().with_prefix("vision_model.")
        self.model = self.load_weights(vision_model, weights)
        self.config, self.output_size = model.config, model.config.hidden_size
        self.configure_inputs(checkpoint, num_frames=1)

    def _run_layers(self, pixels: torch.Tensor, layers: Any) -> FeatureGenerator:
        """uint8 (batch, height, width, 3) -> (batch, 1 + patches, output_size)"""
        embeddings = self.model.embeddings(self._normalize(pixels, self.device))
        hidden_states = self.model.pre_layrnorm(embeddings)
        # Call the submodules, because the layer's signature differs between transformers versions.
        for layer in layers:
            yield
            hidden_states = hidden_states + layer.self_attn(layer.layer_norm1(hidden_states))[0]
            hidden_states = hidden_states + layer.mlp(layer.layer_norm2(hidden_states))
        return hidden_states


class ClipPatchEncoder(_ClipEncoder):
    """Outputs the patch features of the penultimate layer."""

    def load_model(self, checkpoint: Checkpoint) -> None:
        super().load_model(checkpoint)
        self.num_output_patches = self.model.embeddings.num_patches

    def extract_features(self, inputs: torch.Tensor) -> FeatureGenerator:
        hidden_states = yield from self._run_layers(inputs, self.model.encoder.layers[:-1])
        return hidden_states[:, 1:]


class ClipPooledEncoder(_ClipEncoder):
    """Outputs the normalized class token of the last layer."""

    def extract_features(self, inputs: torch.Tensor) -> FeatureGenerator:
        hidden_states = yield from self._run_layers(inputs, self.model.encoder.layers)
        return self.model.post_layernorm(hidden_states[:, :1])


class XClipEncoder(_ViTEncoder):
    model_type = "xclip"

    def load_model(self, checkpoint: Checkpoint) -> None:
        model = create_meta_model("XCLIPModel", checkpoint.config)
        submodules = select_submodules(model, "vision_model", "visual_projection", "mit")
        self.model = self.load_weights(submodules, checkpoint.open_weights())
        self.config, self.output_size = model.config.vision_config, model.config.projection_dim
        self.configure_inputs(checkpoint, self.config.num_frames)

    def forward(self, videos: torch.Tensor) -> torch.Tensor:
        """uint8 (batch, frames, height, width, 3) -> (batch, 1, output_size)"""
        pixels = self._normalize(videos.flatten(0, 1), self.device)
        frame_features = self.model.visual_projection(self.model.vision_model(pixels).pooler_output)
        video_features = self.model.mit(frame_features.unflatten(0, videos.shape[:2]))[1]
        return functional.normalize(video_features, dim=-1)[:, None]
