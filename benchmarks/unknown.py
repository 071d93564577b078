"""Measure how often a sign classifier is confident on out-of-distribution signs, which GTSRB lacks. Print JSON.

python -m benchmarks.unknown MODEL BELGIUM_DIRECTORY FONT_FILE...

BELGIUM_DIRECTORY is BelgiumTSC's Training or Testing. Pass fonts that training does not use.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import util
from signs_and_steering import cli, image_io
from signs_and_steering.signs import gtsrb, prediction
from signs_and_steering.signs.classifier import CONFIDENCE_THRESHOLD, load_classifier

# BelgiumTSC's classes with no counterpart in GTSRB, model-labelled from three images of each.
# Class 35 is excluded, since it mixes arrows that GTSRB lacks with "keep right" and "keep left".
UNKNOWN_CLASS_IDS = (1, 9, 12, 14, 15, 18, 20, 23, 24, 26, 27, 29, 30, 33, *range(38, 61))
UNKNOWN_SPEED_LIMITS = ("5", "10", "40", "90", "110", "130")
IMAGES_PER_FONT = 10


def render_speed_limit(text: str, font_path: Path, rng: np.random.Generator) -> np.ndarray:
    """Render a speed limit sign independently of the training synthesis, at a random pose, size and brightness."""
    canvas = Image.fromarray(util.generate_noise(rng, 240, 240, grid_size=3))
    draw = ImageDraw.Draw(canvas)
    draw.ellipse((20, 20, 220, 220), "white", (200, 25, 35), 24)
    font = ImageFont.truetype(font_path, 100)
    font_px = min(100, 13_000 / font.getlength(text))
    draw.text((120, 120), text, "black", font.font_variant(size=font_px), anchor="mm")
    image = util.warp_affine(np.asarray(canvas), rng.uniform(-6, 6), rng.uniform(-8, 8, 2))
    size_px = int(rng.integers(32, 160))
    return util.adjust_brightness(image_io.resize_image(image, size_px, size_px), rng.uniform(0.4, 1))


def summarize_confidence(confidences_by_class: dict) -> dict:
    """Count the images whose confidence reaches CONFIDENCE_THRESHOLD, in total and for each class."""
    masks = {key: confidences >= CONFIDENCE_THRESHOLD for key, confidences in confidences_by_class.items()}
    is_confident = np.concatenate(list(masks.values()))
    counts = {key: f"{mask.sum()} of {len(mask)}" for key, mask in masks.items()}
    return {"pictures": len(is_confident), "share": float(is_confident.mean()), "kinds": counts}


def main() -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("belgium", type=Path)
    parser.add_argument("fonts", type=Path, nargs="+")
    args = parser.parse_args()
    classifier, rng = load_classifier(args.model), np.random.default_rng(0)

    def predict_images(images: list[np.ndarray]) -> np.ndarray:
        return prediction.classify_images(classifier, images, [None] * len(images)).probabilities

    def predict_speed_limit(text: str) -> np.ndarray:
        return predict_images([render_speed_limit(text, font_path, rng) for font_path in args.fonts * IMAGES_PER_FONT])

    real_signs = {}
    for class_id in UNKNOWN_CLASS_IDS:
        if paths := sorted(args.belgium.glob(f"{class_id:05}/*.ppm")):
            real_signs[class_id] = predict_images([image_io.read_image(path) for path in paths]).max(axis=1)
    unknown_limits = {text: predict_speed_limit(text).max(axis=1) for text in UNKNOWN_SPEED_LIMITS}
    known_limits = {text: predict_speed_limit(text)[:, label] for text, label in gtsrb.SPEED_LIMITS.items()}
    scores = {
        "real_unknown_sure": summarize_confidence(real_signs),
        "other_limits_sure": summarize_confidence(unknown_limits),
        "known_limits_right": summarize_confidence(known_limits),
    }
    print(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
