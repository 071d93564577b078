"""Synthesize the camera's view from a new pose, by warping a recorded frame with its stereo depth."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from signs_and_steering.image_io import remap_image, resize_image
from signs_and_steering.steering import car, stereo
from signs_and_steering.steering.frames import read_frame

FLIP_MATRIX = np.diag([-1, 1, 1])
INVERSE_WARP_ITERATIONS = 3
MAX_CURVED_DISTANCE_M = 25


class CropRegion(NamedTuple):
    """The region of a frame that a model uses, and its downsampling. The default is the full frame."""

    rows: range = range(car.FRAME_HEIGHT)
    columns: range = range(car.FRAME_WIDTH)
    pool_size: tuple[int, int] = (1, 1)  # Height and width.

    @property
    def output_size(self) -> tuple[int, int]:
        """The width and height after downsampling."""
        return len(self.columns) // self.pool_size[1], len(self.rows) // self.pool_size[0]

    def crop_frame(self, frame: np.ndarray) -> np.ndarray:
        cropped = frame[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]
        return resize_image(cropped, *self.output_size)


class StereoFrame(NamedTuple):
    """The decoded frames of one row of a recording, and their parallax map."""

    frames: stereo.CameraFrames
    parallax: np.ndarray


class ViewSynthesizer:
    """Synthesizes only `crop_region`, at its downsampled size, which saves most of the computation.

    A view is that of the camera with which a model drives, or with `is_recording`, that of the recording camera.
    """

    def __init__(self, crop_region: CropRegion, cache_bytes: int = 0, is_recording: bool = False) -> None:
        self.crop_region = crop_region
        pool_height, pool_width = crop_region.pool_size
        # Source frames are stored downsampled by the same pool size.
        self.source_size = car.FRAME_WIDTH // pool_width, car.FRAME_HEIGHT // pool_height
        self.source_hood_row = car.HOOD_ROW // pool_height
        self.vanishing_point = (self.source_size[0] - 1) / 2, float(car.HORIZON_ROW) / pool_height
        self.output_hood_row = max(0, car.HOOD_ROW - crop_region.rows.start) // pool_height
        entry_bytes = 3 * len(car.CAMERAS) * math.prod(self.source_size) + stereo.FLAT_GROUND_PARALLAX.nbytes
        self.load_stereo_frame = functools.lru_cache(cache_bytes // entry_bytes)(self._read_stereo_frame)

        scale = np.divide((car.FRAME_WIDTH, car.FRAME_HEIGHT), self.source_size)
        frame_to_source = stereo.make_downsampling_matrix(*scale)
        self.map_to_source = frame_to_source @ car.PIXEL_TO_FRAME @ np.linalg.inv(stereo.PIXEL_TO_MAP)
        self.frame_to_ray = car.FRAME_TO_RAY if is_recording else car.DRIVING_FRAME_TO_RAY
        # The warp is computed at no higher resolution than the parallax map has.
        grid_size = np.minimum(crop_region.output_size, (len(crop_region.columns) // 2, len(crop_region.rows) // 2))
        self.grid = make_pixel_grid(crop_region, grid_size)

    def _read_stereo_frame(self, *paths: Path | None) -> StereoFrame:
        frames = [read_frame(path) if path else None for path in paths]
        downsampled = [None if frame is None else resize_image(frame, *self.source_size) for frame in frames]
        return StereoFrame(downsampled, stereo.estimate_parallax(frames))

    def synthesize_view(
        self, source: StereoFrame, offset_m: float, heading_rad: float, flip: bool = False, curvature_per_m: float = 0
    ) -> np.ndarray:
        """Return the center camera's view from a pose relative to the driver's, warped from the nearest camera.

        `flip` mirrors the world, where flipping the image would also mirror the camera's mounting error.
        `curvature_per_m` is added to the road ahead.
        """
        camera_offset_m = offset_m + car.CAMERA_AHEAD_M * math.sin(heading_rad)
        cameras = [camera for camera, frame in enumerate(source.frames) if frame is not None]
        nearest = min(cameras, key=lambda camera: abs(camera_offset_m - car.CAMERA_OFFSETS_M[camera]))

        # Rotation is a homography, which needs no depth.
        rotation = car.make_rotation_matrix(car.AHEAD, car.RIGHT, heading_rad) @ (FLIP_MATRIX if flip else np.eye(3))
        frame_to_map = stereo.PIXEL_TO_MAP @ car.RAY_TO_PIXEL @ rotation @ self.frame_to_ray
        x, y = cv2.split(cv2.perspectiveTransform(self.grid, frame_to_map))
        if curvature_per_m:
            min_parallax = stereo.PARALLAX_AT_ONE_METER / MAX_CURVED_DISTANCE_M
            parallax = np.maximum(remap_image(source.parallax, x, y), min_parallax)
            ahead_m = stereo.PARALLAX_AT_ONE_METER / parallax + car.CAMERA_AHEAD_M
            x = x - curvature_per_m / 2 * ahead_m**2 * parallax
        # Translation moves each point by its parallax, which is indexed by the unknown source position. So iterate.
        center_x = x
        for _ in range(INVERSE_WARP_ITERATIONS):
            parallax = remap_image(source.parallax, center_x, y)
            center_x = cv2.scaleAdd(parallax, camera_offset_m, x)
        nearest_x = cv2.scaleAdd(parallax, camera_offset_m - car.CAMERA_OFFSETS_M[nearest], x)
        x, y = cv2.split(cv2.perspectiveTransform(cv2.merge([nearest_x, y]), self.map_to_source))
        x, y = (cv2.resize(axis, self.crop_region.output_size) for axis in self._fill_out_of_bounds(x, y))
        view = remap_image(source.frames[nearest][: self.source_hood_row], x, y)

        if self.output_hood_row < len(view):  # The hood moves with the car, so it is always the center camera's.
            center = resize_image(source.frames[0], car.FRAME_WIDTH, car.FRAME_HEIGHT)
            unwarped = self.crop_region.crop_frame(cv2.flip(center, 1) if flip else center)
            view[self.output_hood_row :] = unwarped[self.output_hood_row :]
        return view

    def _fill_out_of_bounds(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move each coordinate beyond the frame's sides or the hood toward the vanishing point, along the road.

        Replicating the border would leave streaks, from which a model learns to read its pose.
        """
        vanishing_x, vanishing_y = self.vanishing_point
        delta_x, delta_y = x - vanishing_x, y - vanishing_y
        extent = cv2.max(np.abs(delta_x) / vanishing_x, delta_y / (self.source_hood_row - 0.5 - vanishing_y))
        distance_factor = np.square(cv2.max(extent, 1.0))  # This is 1 inside the frame.
        return vanishing_x + delta_x / distance_factor, vanishing_y + delta_y / distance_factor


def make_pixel_grid(crop_region: CropRegion, size: ArrayLike) -> np.ndarray:
    """Return the frame coordinates of the pixel centers of `crop_region` at `size`, with shape (height, width, 2)."""
    axes = [
        span.start + (np.arange(count) + 0.5) * len(span) / count - 0.5
        for span, count in zip((crop_region.columns, crop_region.rows), np.asarray(size), strict=True)
    ]
    return np.dstack(np.meshgrid(*axes)).astype(np.float32)
