"""Built-in tracks: closed roads that are generated from a seed, and their renderer.

The rendered world is flat, although grades affect the car's speed.
A position is (east, north) in meters, and a heading is clockwise from north.
"""

import cv2
import numpy as np
from scipy.spatial import KDTree

from signs_and_steering.image_io import remap_image, resize_image
from signs_and_steering.simulation import scenery
from signs_and_steering.steering import car

POINT_SPACING_M = 0.5
MAP_MARGIN_M = 40  # The map has one cell per meter, and extends this far beyond the road.
FIRST_GROUND_ROW = int(car.HORIZON_ROW) + 1
SUPERSAMPLED_ROWS = 16  # The rows of distant ground, which would otherwise alias.
GRAIN_TILES_PER_M = 1 / 36
MAX_TREE_DISTANCE_M = 130
MAX_GRADE = 0.3  # As on the simulator's jungle track.


class Track:
    def __init__(self, track_id: int) -> None:
        rng = np.random.default_rng(track_id)
        self.points = _generate_center_line(rng)
        self.length_m = len(self.points) * POINT_SPACING_M
        self.half_width_m = rng.uniform(3.3, 4.3)
        self.headings_rad = _compute_headings(self.points)
        self._point_index = KDTree(self.points)
        self._road_texture = scenery.generate_road_texture(rng, self.length_m, self.half_width_m)
        self._grain_tile = scenery.generate_grain_tile(rng)
        self._panorama = scenery.generate_panorama(rng, FIRST_GROUND_ROW)
        self._light_gains = rng.uniform(0.55, 1.25) * rng.uniform(0.92, 1.08, 3)

        # The map stores texture coordinates instead of colors, so that lines stay sharp at any distance.
        self._map_origin = self.points.min(axis=0) - MAP_MARGIN_M
        width, height = np.ceil(self.points.max(axis=0) + MAP_MARGIN_M - self._map_origin).astype(int)
        cell_positions = np.dstack(np.meshgrid(range(width), range(height))) + self._map_origin
        texture_pixels = scenery.convert_to_texture_pixels(*self.project_to_road(cell_positions))
        self._map = np.dstack([*texture_pixels, scenery.generate_shadow_map(rng, width, height)]).astype(np.float32)

        trees = rng.uniform(0, (width, height), (rng.integers(200, 900), 2)) + self._map_origin
        self._tree_positions = trees[np.abs(self.project_to_road(trees)[1]) > self.half_width_m + 5]
        self._tree_attributes = scenery.generate_tree_attributes(rng, len(self._tree_positions))
        self._hills = rng.integers(2, 7), rng.uniform(0, 2 * np.pi), rng.uniform(0.03, MAX_GRADE)

        # The ground point of each pixel, relative to the car.
        first_near_row = FIRST_GROUND_ROW + SUPERSAMPLED_ROWS
        rows = np.append(np.arange(FIRST_GROUND_ROW, first_near_row, 0.5), range(first_near_row, car.FRAME_HEIGHT))
        x, y = np.meshgrid(range(car.FRAME_WIDTH), rows)
        right, ahead, scale = np.tensordot(car.PIXEL_TO_GROUND, [x, y, np.ones_like(y)], 1)
        self._right_m, self._ahead_m = (right / scale).astype(np.float32), (ahead / scale).astype(np.float32)
        self._grain_strength = rng.uniform(0.3, 1.1) * np.minimum(1, 7 / self._ahead_m) ** 1.5

    def project_to_road(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance along the center line and the offset from it, in meters, for `positions` (..., 2)."""
        index = self._point_index.query(positions, eps=0.001)[1]
        east, north = np.moveaxis(positions - self.points[index], -1, 0)
        cos, sin = np.cos(self.headings_rad[index]), np.sin(self.headings_rad[index])
        return index * POINT_SPACING_M + east * sin + north * cos, east * cos - north * sin

    def get_point(self, distance_m: float) -> np.ndarray:
        """Return the position of the center line at `distance_m`."""
        point_distances_m = np.arange(len(self.points)) * POINT_SPACING_M
        return np.array([np.interp(distance_m % self.length_m, point_distances_m, axis) for axis in self.points.T])

    def get_grade(self, distance_m: float) -> float:
        """Return the rise over run at `distance_m`. Its mean over a lap is zero."""
        hill_count, phase_rad, max_grade = self._hills
        return float(max_grade * np.sin(2 * np.pi * hill_count * distance_m / self.length_m + phase_rad))

    def render_frame(
        self, position: np.ndarray, heading_rad: float, camera: int = 0, is_recording: bool = False
    ) -> np.ndarray:
        """Render the uint8 RGB frame (160, 320, 3) of car.CAMERAS[camera], on the recording or the driving car."""
        camera_to_car = car.make_pose_matrix(car.CAMERA_OFFSETS_M[camera], 0, 0)
        camera_to_world = car.make_pose_matrix(position[0], position[1], heading_rad) @ camera_to_car
        frame = np.concatenate([self._render_sky(heading_rad), self._render_ground(camera_to_world)])
        self._draw_trees(frame, np.linalg.inv(camera_to_world))
        pixel_to_frame = car.PIXEL_TO_FRAME if is_recording else car.PIXEL_TO_DRIVING_FRAME
        frame = cv2.warpPerspective(frame, pixel_to_frame, frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
        scenery.draw_hood(frame, car.CAMERA_OFFSETS_M[camera])
        return cv2.transform(frame, np.diag(self._light_gains))

    def _render_sky(self, heading_rad: float) -> np.ndarray:
        bearings_rad = heading_rad + np.arctan((np.arange(car.FRAME_WIDTH) - car.FRAME_WIDTH / 2) / car.FOCAL_PX)
        columns = (bearings_rad / (2 * np.pi) * self._panorama.shape[1]).astype(int)
        return self._panorama.take(columns, axis=1, mode="wrap")

    def _render_ground(self, camera_to_world: np.ndarray) -> np.ndarray:
        camera_to_map = car.make_pose_matrix(-self._map_origin[0], -self._map_origin[1], 0) @ camera_to_world
        east, north = (cv2.addWeighted(self._right_m, x, self._ahead_m, y, shift) for x, y, shift in camera_to_map[:2])
        texture_x, texture_y, shadow = cv2.split(remap_image(self._map, east, north))
        tile_axes = (axis * np.float32(GRAIN_TILES_PER_M) for axis in (east, north))
        grain = remap_image(self._grain_tile, *((axis - np.floor(axis)) * len(self._grain_tile) for axis in tile_axes))
        light = (1 + grain * self._grain_strength) * np.clip(shadow + grain, scenery.MIN_SHADOW_GAIN, 1)
        light = cv2.cvtColor(cv2.convertScaleAbs(light, alpha=128), cv2.COLOR_GRAY2RGB)
        ground = cv2.multiply(remap_image(self._road_texture, texture_x, texture_y), light, scale=1 / 128)
        far, near = np.split(ground, [2 * SUPERSAMPLED_ROWS])
        return np.concatenate([resize_image(far, car.FRAME_WIDTH, SUPERSAMPLED_ROWS), near])

    def _draw_trees(self, frame: np.ndarray, world_to_camera: np.ndarray) -> None:
        positions = np.vstack([self._tree_positions.T, np.ones(len(self._tree_positions))])
        bases = car.GROUND_TO_PIXEL @ world_to_camera @ positions
        depth_m = bases[2]
        is_visible = (
            (depth_m > 2) & (depth_m < MAX_TREE_DISTANCE_M) & (np.abs(bases[0] - 160 * depth_m) < 220 * depth_m)
        )
        indices = np.flatnonzero(is_visible)
        indices = indices[np.argsort(-depth_m[indices])]  # Back to front.
        bases_px = (bases[:2, indices] / depth_m[indices]).T
        scenery.draw_trees(frame, bases_px, car.FOCAL_PX / depth_m[indices], self._tree_attributes[indices])


def compute_curvatures(points: np.ndarray) -> np.ndarray:
    """Return the curvature per meter at each of the `points` of a closed curve. Right is positive."""
    steps = (np.roll(points, -1, axis=0) - points) @ [1j, 1]
    return np.angle(steps / np.roll(steps, 1)) / np.abs(steps)


def _generate_center_line(rng: np.random.Generator) -> np.ndarray:
    """Add harmonics to a circle's radius, which cannot make it self-intersect, and damp them to a minimum radius."""
    length_m, min_radius_m = round(rng.uniform(900, 1150)), rng.uniform(20.5, 26)
    angles = np.linspace(0, 2 * np.pi, 8000) * rng.choice([-1, 1])
    harmonics = sum(rng.uniform(0.4, 1) / order * np.sin(order * angles + rng.uniform(0, 7)) for order in range(2, 9))
    for amplitude in 0.97 ** np.arange(200):
        curve = np.exp(amplitude * harmonics + 1j * angles)
        arc_length = np.append(0, np.cumsum(np.abs(np.diff(curve))))
        resampled = np.interp(np.arange(0, length_m, POINT_SPACING_M), arc_length / arc_length[-1] * length_m, curve)
        points = np.column_stack([resampled.real, resampled.imag]) * length_m / arc_length[-1]
        if np.abs(compute_curvatures(points)).max() < 1 / min_radius_m:
            break
    return points


def _compute_headings(points: np.ndarray) -> np.ndarray:
    return np.arctan2(*(np.roll(points, -1, axis=0) - np.roll(points, 1, axis=0)).T)
