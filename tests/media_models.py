"""Tiny models of images and of speech, files for them, and the answers of their pipelines."""

import json
import string
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from conftest import make_wordpiece, save_image_model, trained
from PIL import Image

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2, "initializer_range": 0.3}
PIXELS = {"image_size": 32, "patch_size": 8}
RATE = 16_000


def images():
    paths = [Path(f"image-{seed}.png").absolute() for seed in range(5)]
    for seed, path in enumerate(paths):
        blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
        Image.fromarray(blocks).resize((40 + 9 * seed, 40), Image.Resampling.NEAREST).save(path)
    return list(map(str, paths))


def recordings(folder="."):
    """Two have one length, and a third has as many frames but one sample more."""
    Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder, f"sound-{seed}.wav").absolute() for seed in range(5)]
    for seed, samples in enumerate((9000, 30_000, 9000, 9001, 400)):
        noise = np.random.default_rng(seed).normal(0.1, 0.1, samples)
        soundfile.write(paths[seed], noise, RATE)
    return list(map(str, paths))


def make_dinov2():
    torch.manual_seed(0)
    # As with the real one, the processor's size is not the one that the positions were saved for.
    config = transformers.Dinov2Config(**LAYERS, image_size=56, patch_size=8)
    return trained(transformers.Dinov2Model(config))


def make_dual_encoder(kind):
    """`kind` is CLIP or Siglip."""
    torch.manual_seed(0)
    ids = {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = getattr(transformers, f"{kind}Config")(
        text_config=LAYERS | ids, vision_config=LAYERS | PIXELS
    )
    model = getattr(transformers, f"{kind}Model")(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data = 0.3 * torch.randn(weight.shape)
    model.logit_scale.data.fill_(2)
    return trained(model)


def save_dual_encoder(folder, model):
    tokenizer = make_wordpiece()
    # SigLIP's own tokenizer gives no mask, so the length of its padding bears on the scores.
    names = ["input_ids", "attention_mask"] if model.config.model_type == "clip" else ["input_ids"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.save_pretrained(folder)
    return save_image_model(folder, model)


def make_wav2vec2(**changes):
    torch.manual_seed(0)
    convolutions = {"conv_dim": [16] * 3, "conv_kernel": [20, 8, 4], "conv_stride": [10, 8, 4]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(**LAYERS | convolutions | positions | changes)
    config.vocab_size = 31
    model = trained(transformers.Wav2Vec2ForCTC(config))
    model.lm_head.bias.data[[0, 4]] += 2  # so that blanks and spaces are common
    return model


def save_wav2vec2(folder, model):
    model.save_pretrained(folder)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    vocabulary = Path(folder, "vocab.json")
    vocabulary.write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary)).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return Path(folder).absolute()


def pooled_vectors(folder):
    embed = transformers.pipeline("image-feature-extraction", str(folder), device="cpu")
    return [np.array(embed(path, pool=True), np.float32).ravel() for path in images()]


def image_topics(folder, labels, **options):
    classify = transformers.pipeline("zero-shot-image-classification", str(folder), device="cpu")
    rows = [classify(path, candidate_labels=labels, **options) for path in images()]
    return [row[0] | {"scores": {one["label"]: one["score"] for one in row}} for row in rows]


def transcripts(folder):
    hear = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    return [hear(soundfile.read(path, dtype="float32")[0])["text"] for path in recordings()]
