"""Render random roads as training samples (domain randomization), for the situations that a recording lacks.

A lap of a flat, wide track has no hairpin, crest, lane line or deep shadow. These roads have all of them, and their
labels steer toward the center. A position is (east, north) in meters, and a heading is clockwise from north.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from signs_and_steering.image_io import remap_image, resize_image
from signs_and_steering.steering import car, labels
from signs_and_steering.steering.view_synthesis import CropRegion, make_pixel_grid

ROAD_LENGTH_M, POINT_SPACING_M = 4000, 0.25
MAX_CURVATURE_PER_M = 0.12  # Full lock gives 0.16.
MAX_HEADING_RAD = 1.9  # A road that never turns further from north does not cross itself.
MAP_MARGIN_M = 22  # The map has one cell per meter, and is filled to this distance from the center line.
TEXTURE_HALF_WIDTH_M, TEXTURE_PX_PER_M = 16, 12
NOISE_SIZE_PX = 512
STYLE_COUNT = 600
YELLOW = np.array([1, 0.85, 0.4])

OFFSET_SD_M, HEADING_SD_RAD = 1.3, math.radians(7)
LEAD_M, LOOKAHEAD_M, RECOVERY = 0.75, 5, 0.5  # See labels.PursuitTarget.
# The ground's height is curvature / 2 * ahead**2 + twist * right * ahead. The order is curvature, twist, pitch, roll.
TERRAIN_SD = (0.025, 0.012, 0.02, 0.02)
CENTER_LINE_PROBABILITY, EDGE_LINE_PROBABILITY, SHADOW_PROBABILITY = 0.85, 0.8, 0.5


class RoadPose(NamedTuple):
    """The pose of the car, relative to one point of the center line."""

    point_index: int
    offset_m: float
    heading_rad: float


class RoadStyle(NamedTuple):
    half_width_m: float
    cross_sections: np.ndarray  # (2, columns, 4): on a dash and between two; RGB and the strength of the grain.
    background: np.ndarray  # The uint8 RGB image behind the ground.


class SyntheticRoad:
    """One long winding road, which has a new style, terrain and lighting in every view of `crop_region`."""

    def __init__(self, crop_region: CropRegion, rng: np.random.Generator) -> None:
        self.output_size = crop_region.output_size
        render_size = len(crop_region.columns) // 2, len(crop_region.rows) // 2
        rays = cv2.perspectiveTransform(make_pixel_grid(crop_region, render_size), car.DRIVING_FRAME_TO_RAY)
        self.ray_right, self.ray_down = cv2.split(rays)  # Per meter ahead.
        self.headings_rad = _generate_headings(rng)
        points = np.cumsum([np.sin(self.headings_rad), np.cos(self.headings_rad)], axis=1).T * POINT_SPACING_M
        self.points = points - points.min(axis=0) + MAP_MARGIN_M
        self.map = self._compute_map()
        self.noise_tiles = np.array([_generate_noise_tile(rng) for _ in range(8)])
        self.styles = [self._generate_style(render_size, rng) for _ in range(STYLE_COUNT)]

    def sample_pose(self, rng: np.random.Generator) -> RoadPose:
        end_points = round(50 / POINT_SPACING_M)  # The ends of the road stay out of view.
        offset_z, heading_z = rng.normal(size=2).clip(-2.5, 2.5).tolist()
        point_index = int(rng.integers(end_points, len(self.points) - end_points))
        return RoadPose(point_index, offset_z * OFFSET_SD_M, heading_z * HEADING_SD_RAD)

    def compute_label(self, pose: RoadPose) -> float:
        """Return the pure pursuit steering toward the center line."""
        origin_index = pose.point_index + round(LEAD_M / POINT_SPACING_M)
        target_point = self.points[origin_index + round(LOOKAHEAD_M / POINT_SPACING_M)]
        right_m, ahead_m = self._convert_to_local(target_point, origin_index)
        target = labels.PursuitTarget(float(right_m), float(ahead_m), RECOVERY, 0, LEAD_M)
        return labels.compute_label(target, pose.offset_m, pose.heading_rad)

    def render_view(self, pose: RoadPose, rng: np.random.Generator, flip: bool = False) -> np.ndarray:
        """Return the driving camera's uint8 RGB view. `flip` mirrors the world."""
        right_m, ahead_m = self._intersect_ground(rng)
        center = self.points[pose.point_index]
        road_to_map = car.make_pose_matrix(center[0], center[1], self.headings_rad[pose.point_index])
        car_to_map = road_to_map @ car.make_pose_matrix(pose.offset_m, 0, pose.heading_rad)
        camera_to_map = car_to_map @ [[-1 if flip else 1, 0, 0], [0, 1, car.CAMERA_AHEAD_M], [0, 0, 1]]
        east_m, north_m = (cv2.addWeighted(right_m, x, ahead_m, y, shift) for x, y, shift in camera_to_map[:2])
        offset_m, distance_m, _ = cv2.split(remap_image(self.map, east_m, north_m))

        style = self.styles[rng.integers(len(self.styles))]
        dash_phase = np.sin(distance_m * rng.uniform(0.9, 3)) - rng.uniform(0, 1.2)
        ground = remap_image(style.cross_sections, (offset_m + TEXTURE_HALF_WIDTH_M) * TEXTURE_PX_PER_M, 4 * dash_phase)
        light = 1 + ground[..., 3] * self._sample_noise(right_m, ahead_m, rng.uniform(2, 12), rng)
        if rng.random() < SHADOW_PROBABILITY:
            shade = self._sample_noise(right_m, ahead_m, math.exp(rng.uniform(-1, 1.6)), rng)
            shade += right_m * rng.normal(0, 0.7)  # A cliff beside the road shades one side of it.
            light = np.where(shade > rng.uniform(-0.5, 1.2), light * rng.uniform(0.18, 0.5), light)
        colors = cv2.cvtColor(ground, cv2.COLOR_RGBA2RGB)
        view = cv2.multiply(colors, cv2.cvtColor(light, cv2.COLOR_GRAY2RGB), dtype=cv2.CV_8U)

        left_edge_m, right_edge_m = np.minimum(
            style.half_width_m + rng.exponential(5, 2), TEXTURE_HALF_WIDTH_M
        ).tolist()
        is_background = (ahead_m > rng.uniform(20, 60)) | (offset_m < -left_edge_m) | (offset_m > right_edge_m)
        return resize_image(cv2.copyTo(style.background, is_background.view(np.uint8), view), *self.output_size)

    def _intersect_ground(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the meters right and ahead of the camera at which each ray meets a random crest or dip."""
        curvature, twist, pitch, roll = (rng.normal(0, TERRAIN_SD) * (1 if rng.random() < 0.7 else 0.2)).tolist()
        down = cv2.addWeighted(self.ray_down, 1, self.ray_right, roll, pitch)
        # The nearer root of (curvature / 2 + twist * ray_right) * ahead**2 + down * ahead = CAMERA_HEIGHT_M.
        discriminant = down * down + 4 * car.CAMERA_HEIGHT_M * (curvature / 2 + twist * self.ray_right)
        denominator = (down + np.sqrt(np.abs(discriminant))) * (discriminant > 0)
        ahead_m = 2 * car.CAMERA_HEIGHT_M / cv2.max(denominator, 0.03)  # A ray that misses gets 80 m.
        return ahead_m * self.ray_right, ahead_m

    def _sample_noise(
        self, right_m: np.ndarray, ahead_m: np.ndarray, px_per_m: float, rng: np.random.Generator
    ) -> np.ndarray:
        x_px, y_px = (rng.uniform((0.3, 0), (0.7, 0.5)) * NOISE_SIZE_PX).tolist()
        tile = self.noise_tiles[rng.integers(len(self.noise_tiles))]
        return remap_image(tile, right_m * px_per_m + x_px, ahead_m * px_per_m + y_px)

    def _convert_to_local(self, positions: np.ndarray, point_index: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the meters right and ahead of `positions` (..., 2), seen from the center line at `point_index`."""
        east_m, north_m = (positions - self.points[point_index]).T
        cos, sin = np.cos(self.headings_rad[point_index]), np.sin(self.headings_rad[point_index])
        return east_m * cos - north_m * sin, east_m * sin + north_m * cos

    def _compute_map(self) -> np.ndarray:
        """Return each cell's offset from the center line and distance along it. Three channels remap faster."""
        from scipy.spatial import KDTree

        width, height = (self.points.max(axis=0) + MAP_MARGIN_M).astype(int)
        is_near = np.zeros((height, width), np.uint8)
        cv2.polylines(is_near, [self.points[::8].astype(np.int32)], False, (1,), 2 * MAP_MARGIN_M)
        cells = np.argwhere(is_near)[:, ::-1]
        nearest = 2 * KDTree(self.points[::2]).query(cells)[1]
        right_m, ahead_m = self._convert_to_local(cells, nearest)
        road_map = np.full((height, width, 3), 1000, np.float32)
        road_map[is_near > 0, :2] = np.column_stack([right_m, nearest * POINT_SPACING_M + ahead_m])
        return road_map

    def _generate_style(self, size: tuple[int, int], rng: np.random.Generator) -> RoadStyle:
        """Generate a cross section, and a background of two stretched noise tiles: its brightness and its tint."""
        scale_x, scale_y = np.exp(rng.uniform(-1.5, 0.7, 2))
        x_px, y_px = rng.uniform(0, NOISE_SIZE_PX, 2)
        matrix = np.array([[scale_x, rng.normal(0, 0.3) * scale_x, x_px], [0, scale_y, y_px]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        tiles = [self.noise_tiles[index] for index in rng.integers(len(self.noise_tiles), size=2)]
        noise = cv2.merge([cv2.warpAffine(each, matrix, size, None, flags, cv2.BORDER_WRAP) for each in tiles])
        color = rng.uniform(0.7, 1.2, 3) * math.exp(rng.uniform(2.7, 5.2))
        mixing = np.column_stack([color * rng.uniform(0.1, 0.6), color * rng.normal(0, 0.1, 3), color])
        half_width_m = rng.uniform(3.5, 5.2)
        background = cv2.convertScaleAbs(cv2.transform(noise, mixing))
        return RoadStyle(half_width_m, _generate_cross_sections(half_width_m, rng), background)


def _generate_headings(rng: np.random.Generator) -> np.ndarray:
    """Return the heading at each point of a chain of straights and arcs, which are 5 to 35 m long."""
    headings_rad = [0.0]
    while len(headings_rad) < ROAD_LENGTH_M / POINT_SPACING_M:
        curvature_per_m = 0 if rng.random() < 0.2 else rng.uniform(-1, 1) * MAX_CURVATURE_PER_M
        arc_rad = headings_rad[-1] + curvature_per_m * np.arange(POINT_SPACING_M, rng.uniform(5, 35), POINT_SPACING_M)
        headings_rad.extend(arc_rad[np.abs(arc_rad) < MAX_HEADING_RAD])
    return np.convolve(headings_rad, np.full(12, 1 / 12), "valid")  # The curvature changes over 3 m.


def _generate_noise_tile(rng: np.random.Generator) -> np.ndarray:
    """Return periodic float32 noise with a power-law spectrum, zero mean and unit variance."""
    frequencies = np.hypot(*np.meshgrid(np.fft.rfftfreq(NOISE_SIZE_PX), np.fft.fftfreq(NOISE_SIZE_PX)))
    spectrum = np.fft.rfft2(rng.normal(size=(NOISE_SIZE_PX, NOISE_SIZE_PX)))
    tile = np.fft.irfft2(spectrum / (frequencies + 0.008) ** rng.uniform(0.8, 2))
    return ((tile - tile.mean()) / tile.std()).astype(np.float32)


def _generate_cross_sections(half_width_m: float, rng: np.random.Generator) -> np.ndarray:
    offset_m = np.arange(-TEXTURE_HALF_WIDTH_M, TEXTURE_HALF_WIDTH_M, 1 / TEXTURE_PX_PER_M)
    road_color = rng.uniform(60, 190) * rng.uniform(0.93, 1.07, 3)
    line_color = np.minimum(road_color * rng.uniform(1.2, 2), 255) * (1 if rng.random() < 0.8 else YELLOW)
    asphalt = [*road_color, rng.uniform(0, 0.12)]
    sections = np.full((2, len(offset_m), 4), asphalt, np.float32)
    has_edge_lines, inset_m, line_width_m = rng.random() < EDGE_LINE_PROBABILITY, *rng.uniform((0, 0.1), (0.5, 0.3))
    has_center_line = rng.random() < CENTER_LINE_PROBABILITY
    for side in (-1, 1):
        beyond_edge_m = side * offset_m - half_width_m
        sections[:, beyond_edge_m > 0] = _generate_verge(rng)
        if (choice := rng.random()) < 0.15:  # Another road runs alongside.
            sections[:, beyond_edge_m > rng.uniform(0.2, 1.5)] = asphalt
        elif choice < 0.6:
            sections[:, beyond_edge_m > rng.uniform(0.2, 4)] = _generate_verge(rng)
        if has_edge_lines:
            sections[:, np.abs(beyond_edge_m + inset_m + line_width_m / 2) < line_width_m / 2, :3] = line_color
    if has_center_line:
        sections[0, np.abs(offset_m) < rng.uniform(0.06, 0.16), :3] = line_color
    return sections


def _generate_verge(rng: np.random.Generator) -> list[float]:
    """Return RGB, which is often that of grass, and the strength of the grain."""
    tint = (0.6, 0.75, 0.4) * rng.uniform(0.8, 1.2, 3) if rng.random() < 0.4 else rng.uniform(0.6, 1.3, 3)
    return [*tint * rng.uniform(15, 200), rng.uniform(0.05, 0.4)]
