"""Helpers for the tests of sign detection and video decoding."""

import json
import subprocess

import imageio_ffmpeg
import numpy as np
from conftest import ROOT

import sign_finder
import util
from signs_and_steering import image_io


def render_signs(*signs, size=(640, 400)):
    """Paste signs from new_images/ on a smooth background. Each is (class_id, left, top, size_px)."""
    image = util.generate_noise(np.random.default_rng(1), *size, grid_size=3) // 4 + 110
    for class_id, left, top, size_px in signs:
        (path,) = (ROOT / "new_images").glob(f"{class_id:02}-*")
        sign = image_io.resize_image(image_io.read_image(path), size_px, size_px)
        image[top : top + size_px, left : left + size_px] = sign
    return image


def run_with_json(capsys, *arguments):
    sign_finder.main([*arguments, "--json"])
    return json.loads(capsys.readouterr().out)


def run_ffmpeg(arguments):
    """Run ffmpeg with `arguments`, which are separated by spaces."""
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", *arguments.split()], check=True)
