"""The modality encoders and projectors of multi_token and SonicVerse."""
