"""Decoders and media encoders, as `torch.nn.Module`s."""
