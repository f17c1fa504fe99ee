"""The audio encoders: Whisper for speech, CLAP for general audio and MERT for music."""

import re

import torch
from torch.nn import functional

from handlers.checkpoint import Checkpoint
from handlers.errors import CheckpointError
from handlers.models.multi_token.encoder import (
    ModalityEncoder,
    create_meta_model,
    select_submodules,
)

MERT_NUM_FRAMES = 760
WEIGHT_NORM_NAMES = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


class WhisperEncoder(ModalityEncoder):
    model_type = "whisper"

    def load_model(self, checkpoint: Checkpoint) -> None:
        weights = checkpoint.open_weights().with_renamed_keys(
            lambda name: name.removeprefix("model.")
        )
        model = create_meta_model("WhisperModel", checkpoint.config)
        self.model = self.load_weights(model, weights)
        self.config, self.output_size = model.config, model.config.d_model
        num_positions = self.config.max_source_positions
        self.max_batch_size = self.compute_max_batch_size(
            num_positions,
            self.config.d_model,
            self.config.encoder_ffn_dim,
            self.config.encoder_attention_heads * num_positions,
        )

    def forward(self, spectrograms: torch.Tensor) -> torch.Tensor:
        """Return the Whisper decoder's hidden state for its start token."""
        start_token_ids = torch.full(
            (len(spectrograms), 1), self.config.decoder_start_token_id, device=self.device
        )
        output = self.model(spectrograms, decoder_input_ids=start_token_ids, use_cache=False)
        return output.last_hidden_state


class ClapEncoder(ModalityEncoder):
    model_type = "clap"

    def load_model(self, checkpoint: Checkpoint) -> None:
        model = create_meta_model("ClapModel", checkpoint.config)
        submodules = select_submodules(model, "audio_model", "audio_projection")
        self.model = self.load_weights(submodules, checkpoint.open_weights())
        self.config, self.output_size = model.config.audio_config, model.config.projection_dim
        hidden_size = self.config.patch_embeds_hidden_size  # of the first Swin stage
        self.max_batch_size = self.compute_max_batch_size(
            self.model.audio_model.audio_encoder.patch_embed.num_patches,
            hidden_size,
            int(self.config.mlp_ratio * hidden_size),
            self.config.num_attention_heads[0] * self.config.window_size**2,
        )

    def forward(self, spectrograms: torch.Tensor) -> torch.Tensor:
        # transformers' feature extractor sets `is_longer` for at least one clip per call, and the
        # reference implementation passes one clip per call, so it is always true.
        is_longer = torch.ones((len(spectrograms), 1), dtype=torch.bool, device=self.device)
        pooled = self.model.audio_model(spectrograms, is_longer=is_longer).pooler_output
        return functional.normalize(self.model.audio_projection(pooled), dim=-1)[:, None]


class MertEncoder(ModalityEncoder):
    """MERT equals HuBERT unless its config enables `feature_extractor_cqt` or `deepnorm`."""

    model_type = "mert_model"

    def load_model(self, checkpoint: Checkpoint) -> None:
        for option in ("feature_extractor_cqt", "deepnorm"):
            if checkpoint.config.get(option):
                raise CheckpointError(f"encoder: MERT with {option} is not supported")
        model = create_meta_model("HubertModel", checkpoint.config)
        self.model = self.load_weights(
            model, checkpoint.open_weights().with_renamed_keys(_rename_weight_norm)
        )
        self.config, self.output_size = model.config, model.config.hidden_size
        self.num_output_layers = model.config.num_hidden_layers + 1

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        hidden_states = torch.stack(self.model(samples, output_hidden_states=True).hidden_states, 1)
        return functional.pad(hidden_states, (0, 0, 0, MERT_NUM_FRAMES - hidden_states.shape[2]))


def _rename_weight_norm(name: str) -> str:
    """Map the legacy `weight_norm` parameter names to those of `torch.nn.utils.parametrize`."""
    return re.sub(r"weight_[gv]$", lambda match: WEIGHT_NORM_NAMES[match[0]], name)
