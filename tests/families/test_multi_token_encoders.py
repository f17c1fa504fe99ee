"""Compares each encoder with its transformers model, and each projector with its formula."""

from contextlib import ExitStack, closing
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional

from handlers.checkpoint import Checkpoint
from handlers.errors import CheckpointError, RequestError
from handlers.families import EndpointHandler
from handlers.families.multi_token.audio_processing import WhisperProcessor
from handlers.families.multi_token.image_processing import CenterCropper
from handlers.models.multi_token.audio import WhisperEncoder
from handlers.models.multi_token.projectors import load_projector
from tests.families.scripted import run_encoder, set_cpu_batch_limits
from tests.media.builders import load_item
from tests.tiny import multi_token as tiny
from tests.tiny.common import encode_video, make_image, make_user_message, to_data_url, write_json

TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}
PARAMETERS = {"max_new_tokens": 2, "details": True}
NUM_TOKENS = 11  # above 10, the MLP names sort differently from their indices
TEXT_CONFIG = tiny.ENCODER_CONFIG | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2}
CONTENT_TASK = {"width": 2, "num_layers": 3, "use_aggregator": True, "use_time_average": True}
TASKS_CONFIG = {
    "backbone": {},
    "task_heads": {"key": {}, "lmm_projector": CONTENT_TASK},
    "task_projectors": {"key": {"width": 3, "num_layers": 2, "use_sigmoid": True}, "beats": {}},
}
MULTI_TASK_SHAPES = (
    {"lmm_projector.aggregator": (3,), "key.aggregator": (3, 1, 1)}
    | tiny.get_token_mlp_shapes("lmm_projector.layers.", 2, tiny.FEATURE_SIZE, first_index=1)
    | tiny.get_linear_shapes("backbone.hidden_layer_1", tiny.FEATURE_SIZE, 20)
    | tiny.get_linear_shapes("key.hidden_layer_1", 20, 10)
    | tiny.get_linear_shapes("key.output", 10, 5)
    | tiny.get_token_mlp_shapes("key_projector.layers.", 3, 5, first_index=1)
)


def create_reference_encoder(modality):
    """Return a randomly initialized transformers model and its preprocessor config."""
    torch.manual_seed(0)
    if modality == "vision_clip":
        return transformers.CLIPModel(
            transformers.CLIPConfig(text_config=TEXT_CONFIG, vision_config=tiny.CLIP_CONFIG)
        ), {"size": 56}
    if modality == "video_xclip":
        mit = {"mit_hidden_size": 32, "mit_intermediate_size": 8, "mit_num_attention_heads": 2}
        config = transformers.XCLIPConfig(
            text_config=TEXT_CONFIG, vision_config=tiny.CLIP_CONFIG | mit, projection_dim=32
        )
        statistics = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
        return transformers.XCLIPModel(config), {"size": 56, "resample": 2} | statistics
    if modality == "audio_whisper":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        sizes = {f"{side}_{key}": sizes[key] for key in sizes for side in ("encoder", "decoder")}
        ids = {"vocab_size": 8, "pad_token_id": 0, "decoder_start_token_id": 5}
        config = transformers.WhisperConfig(d_model=32, max_source_positions=100, **sizes, **ids)
        return transformers.WhisperForConditionalGeneration(config), {"chunk_length": 2}
    if modality == "audio_clap":
        audio = {"depths": [1] * 4, "num_attention_heads": [1] * 4, "enable_fusion": True}
        audio |= {"patch_embeds_hidden_size": 8, "hidden_size": 64}
        config = transformers.ClapConfig(
            text_config=TEXT_CONFIG, audio_config=audio, projection_dim=32
        )
        return transformers.ClapModel(config), {"truncation": "fusion", "max_length_s": 1}
    if modality == "audio_mert":
        config = transformers.HubertConfig(**tiny.ENCODER_CONFIG, conv_dim=[8] * 7)
        return transformers.HubertModel(config), {"sampling_rate": 24000}
    return transformers.BertModel(
        transformers.BertConfig(**TEXT_CONFIG, max_position_embeddings=8)
    ), {}


def write_word_tokenizer(directory):
    vocabulary = {word: index for index, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "a", "b"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    backend.add_special_tokens(["[CLS]", "[SEP]"])
    backend.save(str(directory / "tokenizer.json"))


@pytest.fixture(scope="module")
def load_handler(tmp_path_factory):
    """A function that returns a builder's CPU handler and its reference encoder model."""

    @cache
    def load_handler(builder):
        directory = tmp_path_factory.mktemp(builder)
        modality = "_".join(builder.split("_")[:2])
        model, preprocessor = create_reference_encoder(modality)
        config = model.config.to_dict()
        projector = tiny.get_token_mlp_shapes("mlps.", NUM_TOKENS, tiny.FEATURE_SIZE)
        if modality == "audio_mert":
            config["model_type"], projector = "mert_model", MULTI_TASK_SHAPES
            write_json(directory, "tasks.json", TASKS_CONFIG)
        write_json(directory / "encoder", "config.json", config)
        write_json(directory / "encoder", "preprocessor_config.json", preprocessor)
        write_word_tokenizer(directory / "encoder")
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        save_file(tensors, directory / "encoder" / "model.safetensors")
        projector = tiny.add_prefix(f"{modality}_lmm_projector.", projector)
        settings = tiny.write_adapter(directory, builder, projector)
        handler = EndpointHandler(directory, device="cpu", kv_cache_tokens=1024, **settings)
        return stack.enter_context(closing(handler)), model.eval().requires_grad_(False)

    with ExitStack() as stack:
        yield load_handler


def extract_features(handler, item):
    inputs = handler.media_processor.preprocess_item(item).values
    return run_encoder(handler.encoder.extract_features(inputs[None]))[0][0]


def send_items(handler, *items, **parameters):
    message = {"role": "user", "content": handler.modality_config.placeholder_text * len(items)}
    body = {"messages": [message], handler.modality_config.body_key: list(items)}
    return handler(body | {"parameters": PARAMETERS | parameters})


def load_reference_layers(checkpoint):
    """Return a function that applies the linear layer `name` to `x`, or returns tensor `name`."""
    tensors = torch.load(checkpoint.require_file("non_lora_trainables.bin"), weights_only=True)

    def find_tensor(name):
        [tensor] = (tensor for key, tensor in tensors.items() if key.endswith(name))
        return tensor

    return lambda name, x=None: (
        find_tensor(name)
        if x is None
        else x @ find_tensor(f"{name}.weight").T + find_tensor(f"{name}.bias")
    )


def get_pil_processor_class(name):
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


@pytest.mark.parametrize("size", [(64, 48), (57, 131), (3, 2)])
def test_pooled_clip_and_token_mlps_match_reference(load_handler, size):
    handler, model = load_handler("vision_clip_pool")
    processor = get_pil_processor_class("CLIPImageProcessor")(size=56, crop_size=56)
    image = make_image(*size)
    pixels = processor(image, return_tensors="pt")["pixel_values"]
    pooled = model.vision_model(pixels).pooler_output
    torch.testing.assert_close(extract_features(handler, image), pooled, **TOLERANCES)
    apply_layer = load_reference_layers(handler.checkpoint)
    hidden = [
        functional.gelu(apply_layer(f"mlps.{index}.0", pooled)) for index in range(NUM_TOKENS)
    ]
    tokens = torch.cat(
        [
            apply_layer(f"mlps.{index}.2", hidden_states)
            for index, hidden_states in enumerate(hidden)
        ]
    )
    torch.testing.assert_close(handler.projector(pooled[None])[0], tokens, **TOLERANCES)


def test_extreme_aspect_ratio_is_cropped_before_resizing():
    thin_image = Image.new("RGB", (1, 2_000_000))
    thin_image.paste((255, 0, 0), (0, 999_990, 1, 1_000_010))
    assert CenterCropper({}, 336).crop_image(thin_image).flatten(0, 1).unique(dim=0).tolist() == [
        [255, 0, 0]
    ]


def test_xclip_matches_reference_video_embedding(load_handler):
    handler, model = load_handler("video_xclip")
    clip = load_item("video", encode_video())
    processor = get_pil_processor_class("VideoMAEImageProcessor")(
        **create_reference_encoder("video_xclip")[1]
    )
    processor.crop_size = type(processor.crop_size)(height=56, width=56)
    pixels = processor(list(clip.open_video().sample_uniform_frames(8)), return_tensors="pt")[
        "pixel_values"
    ]
    expected = model(torch.tensor([[0, 2]]), pixels).video_embeds
    torch.testing.assert_close(extract_features(handler, clip), expected, **TOLERANCES)
    lengths = [
        send_items(handler, *[encode_video(num_frames=3)] * num_videos)["details"]["prompt_tokens"]
        for num_videos in (1, 2)
    ]
    assert lengths[1] - lengths[0] == NUM_TOKENS
    with pytest.raises(RequestError, match="num_frames: this encoder requires 8"):
        send_items(handler, encode_video(), num_frames=4)


def compute_whisper_state(model, extractor, clip):
    mel = extractor(
        clip.decode_audio(16000), sampling_rate=16000, return_tensors="pt"
    ).input_features
    start = torch.tensor([[model.config.decoder_start_token_id]])
    return model(mel, decoder_input_ids=start).last_hidden_state[0]


def test_whisper_matches_reference_decoder_state(load_handler):
    handler, model = load_handler("audio_whisper")
    clip = load_item("audio", tiny.encode_wav(1, rate=22050))
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    expected = compute_whisper_state(model.model, extractor, clip)
    torch.testing.assert_close(extract_features(handler, clip), expected, **TOLERANCES)


@pytest.mark.real_weights
def test_real_whisper_checkpoint_matches_reference():
    name, clip = "openai/whisper-tiny", load_item("audio", tiny.encode_wav(3))
    model = transformers.WhisperModel.from_pretrained(name).requires_grad_(False)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    checkpoint = Checkpoint(name)
    encoder = WhisperEncoder(checkpoint, torch.device("cpu"))
    inputs = WhisperProcessor(checkpoint, encoder.config).preprocess_item(clip).values
    actual = encoder(inputs[None])[0]
    torch.testing.assert_close(
        actual, compute_whisper_state(model, extractor, clip), atol=1e-3, rtol=1e-3
    )


def test_audio_content_parts_match_media_list(load_handler):
    handler, _ = load_handler("audio_whisper")
    url = to_data_url(tiny.encode_wav(1), "audio/wav")
    expected = send_items(handler, {"path": url})["output"]
    for part in (
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "input_audio", "input_audio": {"data": url.split(",")[1], "format": "wav"}},
    ):
        [response] = handler({"inputs": [make_user_message(part)], "parameters": PARAMETERS})
        assert response["generated_text"] == expected
    with pytest.raises(RequestError, match=r"speech_audios\[0\]: expected a URL"):
        send_items(handler, {"dataset_args": {"path": "any"}, "idx": 0})


@pytest.mark.parametrize(("builder", "limit"), [("audio_whisper", 2), ("audio_mert", 10.1)])
def test_audio_over_duration_limit_is_rejected(load_handler, builder, limit):
    handler, _ = load_handler(builder)
    assert send_items(handler, tiny.encode_wav(limit + 0.1), tiny.encode_wav(0.001))["details"][
        "generated_tokens"
    ]
    with pytest.raises(RequestError, match=rf"s\[0\]: the audio duration is .* limit is {limit} s"):
        send_items(handler, tiny.encode_wav(limit + 0.5))


def test_clap_matches_reference_embedding(load_handler):
    handler, model = load_handler("audio_clap")
    clip = load_item("audio", tiny.encode_wav(0.4))
    extractor = transformers.ClapFeatureExtractor(max_length_s=1)
    inputs = extractor(clip.decode_audio(48000), sampling_rate=48000, return_tensors="pt")
    expected = model(torch.tensor([[0, 2]]), **inputs).audio_embeds
    torch.testing.assert_close(extract_features(handler, clip), expected, **TOLERANCES)


def test_clap_crops_long_audio_at_center_of_each_random_range(load_handler, monkeypatch):
    handler, _ = load_handler("audio_clap")
    clip = load_item("audio", tiny.encode_wav(3.99))
    actual = handler.media_processor.preprocess_item(clip).values[None]
    monkeypatch.setattr(np.random, "choice", lambda starts: starts[len(starts) // 2])
    extractor = transformers.ClapFeatureExtractor(max_length_s=1)
    expected = extractor(clip.decode_audio(48000), sampling_rate=48000, return_tensors="pt")
    torch.testing.assert_close(actual, expected.input_features.float())


def test_simple_multi_task_projector_is_inferred_from_tensor_names(load_handler, tmp_path):
    encoder = load_handler("audio_clap")[0].encoder
    shapes = tiny.get_mlp_shapes("mood.backbone.layers.", tiny.FEATURE_SIZE, 24)
    shapes |= tiny.get_mlp_shapes("mood.layers.", 24, 5, first_index=1)
    shapes |= tiny.get_token_mlp_shapes("lmm_projector.layers.", 3, 24, first_index=1)
    tiny.write_adapter(tmp_path, "audio_clap", tiny.add_prefix("audio_clap_", shapes))
    adapter, x, gelu = Checkpoint(tmp_path), torch.randn(1, tiny.FEATURE_SIZE), functional.gelu
    apply_layer = load_reference_layers(adapter)
    shared = gelu(apply_layer("backbone.layers.2", gelu(apply_layer("backbone.layers.0", x))))
    tokens = [
        apply_layer(f"layers.{index}.3", gelu(apply_layer(f"layers.{index}.1", shared)))
        for index in range(3)
    ]
    projector = load_projector(adapter, "audio_clap", encoder, None)
    torch.testing.assert_close(projector(x[None])[0], torch.cat(tokens), **TOLERANCES)


def test_mert_and_multi_task_projector_match_reference(load_handler):
    handler, model = load_handler("audio_mert")
    clip = load_item("audio", tiny.encode_wav(0.5))
    samples = torch.from_numpy(clip.decode_audio(24000))
    samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
    layers = torch.cat(model(samples[None], output_hidden_states=True).hidden_states)
    x = torch.zeros(3, 760, tiny.FEATURE_SIZE)
    x[:, : layers.shape[1]] = layers
    torch.testing.assert_close(extract_features(handler, clip), x, **TOLERANCES)

    apply_layer, gelu = load_reference_layers(handler.checkpoint), functional.gelu

    def project_tokens(name, count, task_input):
        hidden = [
            gelu(apply_layer(f"{name}.layers.{index}.1", gelu(task_input)))
            for index in range(count)
        ]
        return torch.stack(
            [
                apply_layer(f"{name}.layers.{index}.3", hidden_states)
                for index, hidden_states in enumerate(hidden)
            ]
        )

    pooled = apply_layer("backbone.hidden_layer_1", x).relu().sum(1).mean(0)
    logits = apply_layer("key.output", apply_layer("key.hidden_layer_1", pooled).relu())
    content = apply_layer("lmm_projector.aggregator").softmax(0) @ x.mean(1)
    expected = [
        project_tokens("key_projector", 3, logits).sigmoid(),
        project_tokens("lmm_projector", 2, content),
    ]
    torch.testing.assert_close(handler.projector(x[None])[0], torch.cat(expected), **TOLERANCES)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"task_heads": {"lmm_projector": CONTENT_TASK}},
            "unexpected tensors .*key.*set tasks_config",
        ),
        (
            {"task_heads": {"lmm_projector": CONTENT_TASK | {"width": 3}}},
            "layers.2.1.weight is missing",
        ),
        ({"task_heads": {"lmm_projector": {}}}, "supported only with use_aggregator true"),
        ({"task_heads": []}, "tasks_config: task_heads"),
    ],
)
def test_mismatched_tasks_config_setting_is_rejected(load_handler, tmp_path, overrides, message):
    handler, _ = load_handler("audio_mert")
    write_json(tmp_path, "other.json", TASKS_CONFIG | overrides)
    path = str(tmp_path / "other.json")
    with pytest.raises(CheckpointError, match=message):
        load_projector(handler.checkpoint, "audio_mert", handler.encoder, path)


def test_default_tasks_config_matches_sonicverse(load_handler, tmp_path):
    shapes = {
        name: shape for name, shape in MULTI_TASK_SHAPES.items() if not name.startswith("key")
    }
    shapes |= tiny.get_token_mlp_shapes(
        "lmm_projector.layers.", 40, tiny.FEATURE_SIZE, first_index=1
    )
    for task in ("instrument", "mood", "genre", "key", "vocals"):
        head = {
            name[4:]: shape for name, shape in MULTI_TASK_SHAPES.items() if name.startswith("key.")
        }
        shapes |= tiny.add_prefix(f"{task}_detection.", head)
        shapes |= tiny.get_token_mlp_shapes(
            f"{task}_detection_projector.layers.", 4, 5, first_index=1
        )
    tiny.write_adapter(tmp_path, "audio_mert", tiny.add_prefix("audio_mert_lmm_projector.", shapes))
    encoder = load_handler("audio_mert")[0].encoder
    assert load_projector(Checkpoint(tmp_path), "audio_mert", encoder, None).num_tokens == 60


def test_gte_mean_pools_truncated_document(load_handler):
    handler, model = load_handler("document_gte_x16")
    expected = model(torch.tensor([[1, 3, 0, 0, 0, 4, 3, 2]])).last_hidden_state.mean(1)
    actual = extract_features(handler, load_item("document", "a [SEP] b a b b"))
    torch.testing.assert_close(actual, expected, **TOLERANCES)


def test_truncated_documents_are_reported(load_handler):
    handler, _ = load_handler("document_gte_x16")
    short_text, long_text = "a " * 6, "a " * 7
    assert "truncated_documents" not in send_items(handler, short_text, "")
    assert send_items(handler, short_text, long_text)["truncated_documents"] == [1]
    assert send_items(handler, long_text, choices=["yes", "no"])["truncated_documents"] == [0]


def make_item(modality, seed):
    """Return a media item whose size and content depend on `seed`."""
    if modality == "image":
        return make_image(64 + 20 * seed, 48, seed)
    if modality == "video":
        return load_item("video", encode_video(num_frames=4 + 4 * seed, seed=seed))
    if modality == "audio":
        return load_item("audio", tiny.encode_wav(0.4 + 0.6 * seed, seed=seed))
    return load_item("document", "a b " * seed)


@pytest.mark.parametrize(
    ("builder", "expected_passes"),
    [
        ("vision_clip", 1),
        ("vision_clip_pool", 1),
        ("video_xclip", 1),
        ("audio_whisper", 1),
        ("audio_clap", 1),
        ("audio_mert", 3),  # variable-length inputs are not batched
        ("document_gte_x16", 3),
    ],
)
def test_mixed_batch_matches_separate_items(
    load_handler, tiny_handler, monkeypatch, builder, expected_passes
):
    handler = tiny_handler("multi_token") if builder == "vision_clip" else load_handler(builder)[0]
    config = handler.modality_config
    set_cpu_batch_limits(monkeypatch, encoder_batch_patches=32_768)
    encoder = config.encoder_class(Checkpoint(handler.settings.encoder), handler.encoder.device)
    monkeypatch.setattr(handler, "encoder", encoder)
    items = [make_item(config.modality, seed) for seed in range(3)]
    batch = [[handler.media_processor.preprocess_item(item).values] for item in items]
    expected = torch.cat([run_encoder(handler.encode_media([inputs]))[0] for inputs in batch])
    with patch.object(encoder, "extract_features", wraps=encoder.extract_features) as spy:
        actual, _ = run_encoder(handler.encode_media(batch))
    torch.testing.assert_close(actual, expected, **TOLERANCES)
    assert spy.call_count == expected_passes


@pytest.mark.parametrize(("max_patches", "expected"), [(512, 1), (1024, 1), (2048, 3), (32_768, 6)])
def test_batch_size_respects_patch_and_memory_limits(
    load_handler, monkeypatch, max_patches, expected
):
    encoder = load_handler("vision_clip_pool")[0].encoder
    set_cpu_batch_limits(monkeypatch, encoder_batch_patches=max_patches)
    assert encoder.compute_max_batch_size(577, 1024, 4096, 16 * 577) == expected  # CLIP ViT-L/14
