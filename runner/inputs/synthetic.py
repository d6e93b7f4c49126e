"""The built-in images and sounds. They are made by code, so they serve for speed alone."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from runner.inputs.records import Medium
from runner.system import cache

IMAGES, SOUNDS = 128, 8
# A tune's seeds are apart from all the others.
_TUNING_SEED, _TUNING_SECONDS = 10_000, 3
_SIZES = ((500, 375), (375, 500), (640, 480), (400, 400))
_SHAPES = 400
_RATE, _SECONDS = 16_000, 10
# The first three formants of four vowels, in Hz.
_VOWELS = ((730, 1090, 2440), (530, 1840, 2480), (270, 2290, 3010), (570, 840, 2410))


def files(medium: Medium, count: int | None = None) -> list[Path]:
    count = count or (IMAGES if medium == "image" else SOUNDS)
    return _cached(medium, range(count), _SECONDS)


def for_tuning(medium: Medium, count: int) -> list[Path]:
    return _cached(medium, range(_TUNING_SEED, _TUNING_SEED + count), _TUNING_SECONDS)


def _cached(medium: Medium, seeds: range, seconds: int) -> list[Path]:
    def make(folder: Path) -> None:
        import soundfile

        for seed in seeds:
            if medium == "image":
                image(seed).save(folder / f"image-{seed:03}.jpg", quality=90)
            else:
                samples = (sound(seed, seconds) * 32767).astype(np.int16)
                soundfile.write(folder / f"sound-{seed}.wav", samples, _RATE)

    code = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    folder = cache.entry("inputs", [medium, code, seeds.start, seeds.stop], make)
    return sorted(folder.glob("*.jpg" if medium == "image" else "*.wav"))


def image(seed: int) -> Any:
    """A "dead leaves" picture: shapes of all sizes hide each other, as a photograph's do."""
    from PIL import Image, ImageDraw, ImageFilter

    random, size = np.random.default_rng(seed), _SIZES[seed % len(_SIZES)]
    palette = (random.uniform(0, 255, (6, 1)) + random.normal(0, 45, (6, 3))).clip(0, 255)
    canvas = Image.new("RGB", size, tuple(palette[0].astype(int)))
    draw = ImageDraw.Draw(canvas)
    for rank in range(1, _SHAPES + 1):
        centre, radii = random.uniform(0, size), 200 * rank**-0.7 * random.uniform(0.3, 2, 2)
        colour = (random.choice(palette) + random.normal(0, 15, 3)).clip(0, 255).astype(int)
        shape = draw.ellipse if random.random() < 0.6 else draw.rectangle
        shape([*(centre - radii), *(centre + radii)], tuple(colour))
    soft = np.asarray(canvas.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1.5))))
    grain = random.normal(0, random.uniform(1, 8), (*soft.shape[:2], 1))
    return Image.fromarray((soft + grain).clip(0, 255).astype(np.uint8))


def sound(seed: int, seconds: int = _SECONDS) -> np.ndarray:
    """Vowels at the pace of syllables. They make no words."""
    random, syllables = np.random.default_rng(seed), []
    for _ in range(4 * seconds):
        times = np.arange(_RATE // 4) / _RATE
        harmonics = random.uniform(90, 220) * np.arange(1, 30)
        gains = (1 / (1 + ((harmonics[:, None] - random.choice(_VOWELS)) / 90) ** 2)).sum(1)
        voice = gains @ np.sin(2 * np.pi * harmonics[:, None] * times)
        loudness = random.choice([0, 0.2, 0.4, 0.6]) / np.abs(voice).max()
        syllables.append(voice * np.hanning(len(times)) * loudness)
    return np.concatenate(syllables) + random.normal(0, 0.002, _RATE * seconds)
