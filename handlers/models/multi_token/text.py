"""The document encoder: GTE, a BERT model with mean pooling."""

import torch

from handlers.checkpoint import Checkpoint
from handlers.models.multi_token.encoder import ModalityEncoder, create_meta_model


class GteEncoder(ModalityEncoder):
    model_type = "bert"

    def load_model(self, checkpoint: Checkpoint) -> None:
        model = create_meta_model("BertModel", checkpoint.config, add_pooling_layer=False)
        self.model = self.load_weights(model, checkpoint.open_weights())
        self.config, self.output_size = model.config, model.config.hidden_size

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.model(token_ids).last_hidden_state.mean(dim=1, keepdim=True)
