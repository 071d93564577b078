"""Stereo depth, and the views that are synthesized from it."""

import numpy as np
import pytest

import util
from signs_and_steering.simulation.track import Track
from signs_and_steering.steering import car
from signs_and_steering.steering.recording import read_recording
from signs_and_steering.steering.stereo import FLAT_GROUND_PARALLAX, PARALLAX_AT_ONE_METER, estimate_parallax
from signs_and_steering.steering.view_synthesis import CropRegion, StereoFrame, ViewSynthesizer

SYNTHESIZER = ViewSynthesizer(CropRegion())


def compute_mean_error(first, second, top_row=70):
    return np.abs(first[top_row : car.HOOD_ROW].astype(int) - second[top_row : car.HOOD_ROW])[:, :260].mean()


def compute_right_camera_errors(frames):
    """Predict the held-out right frame with stereo depth, with flat ground and without warping. Return the errors."""
    center, left, right = frames
    synthesizer = ViewSynthesizer(CropRegion(), is_recording=True)
    views = [
        synthesizer.synthesize_view(StereoFrame([center, None, None], parallax), car.CAMERA_OFFSETS_M[2], 0)
        for parallax in (estimate_parallax([center, left, None]), FLAT_GROUND_PARALLAX)
    ]
    expected = util.reduce_resolution(right, 0.5)
    return [compute_mean_error(util.reduce_resolution(view, 0.5), expected, top_row=40) for view in (*views, center)]


def project_ground_point(right_m, ahead_m, pixel_to_frame):
    pixel = pixel_to_frame @ car.GROUND_TO_PIXEL @ [right_m, ahead_m, 1]
    return pixel[:2] / pixel[2]


def test_stereo_depth_beats_flat_ground_on_real_frames(sample_data):
    rows = read_recording([sample_data / "lake"]).frame_paths[::12]
    errors = [compute_right_camera_errors(SYNTHESIZER.load_stereo_frame(*paths).frames) for paths in rows]
    stereo_error, flat_ground_error, unwarped_error = np.mean(errors, axis=0)
    assert stereo_error < 0.9 * flat_ground_error  # The lake is flat, so depth corrects only the scenery.
    assert flat_ground_error < 0.8 * unwarped_error


def test_estimate_parallax_measures_plane_distance():
    texture = util.generate_noise(np.random.default_rng(0), 400, 160, grid_size=70)
    frames = [texture[:, 40 + shift_px :][:, :320].copy() for shift_px in (0, -16, 16)]
    for camera_frames in (frames, [frames[0], None, frames[2]], [*frames[:2], None]):
        distance_m = PARALLAX_AT_ONE_METER / np.median(estimate_parallax(camera_frames)[10:-10])
        assert distance_m == pytest.approx(car.FOCAL_PX * 0.815 / 16, rel=0.03)
    assert estimate_parallax([frames[0], None, None]) is FLAT_GROUND_PARALLAX


@pytest.mark.parametrize("camera_count", [1, 3])
@pytest.mark.parametrize(("offset_m", "heading_rad"), [(0, 0), (0.5, 0), (0, 0.08), (-1.4, 0.05)])
def test_synthesize_view_matches_rendered_frame(offset_m, heading_rad, camera_count):
    track = Track(3)
    position, track_heading_rad = track.points[400], track.headings_rad[400]
    frames = [
        track.render_frame(position, track_heading_rad, camera, is_recording=True) if camera < camera_count else None
        for camera in range(3)
    ]
    shifted_position = (car.make_pose_matrix(*position, track_heading_rad) @ [offset_m, 0, 1])[:2]
    expected = track.render_frame(shifted_position, track_heading_rad + heading_rad)
    view = SYNTHESIZER.synthesize_view(StereoFrame(frames, estimate_parallax(frames)), offset_m, heading_rad)
    assert compute_mean_error(view, expected) < 0.5 * compute_mean_error(frames[0], expected)


@pytest.mark.parametrize(("offset_m", "heading_rad"), [(2, 0), (-2, 0), (0, 0.2)])
def test_synthesize_view_fills_border_without_streaks(offset_m, heading_rad):
    frame = util.generate_noise(np.random.default_rng(0), 320, 160, grid_size=70)
    view = SYNTHESIZER.synthesize_view(StereoFrame([frame, None, None], FLAT_GROUND_PARALLAX), offset_m, heading_rad)
    border = np.s_[100:130, -20:] if offset_m + heading_rad > 0 else np.s_[100:130, :20]
    view_gradient, frame_gradient = (np.abs(np.diff(each[border].astype(int), axis=1)).mean() for each in (view, frame))
    assert view_gradient > frame_gradient / 4  # The fill is enlarged from more distant pixels, which blurs it.


@pytest.mark.parametrize(
    ("flip", "curvature_per_m", "expected_right_m"), [(True, 0, -2), (False, 0.02, 3), (True, 0.02, -3)]
)
def test_synthesize_view_flips_and_curves_in_ground_coordinates(flip, curvature_per_m, expected_right_m):
    rows, columns = np.indices(car.FRAME_SHAPE[:2])
    x, y = project_ground_point(2, 10, car.PIXEL_TO_FRAME)
    frame = np.dstack([255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 4)] * 3).astype(np.uint8)
    source = StereoFrame([frame, None, None], FLAT_GROUND_PARALLAX)
    view = SYNTHESIZER.synthesize_view(source, 0, 0, flip, curvature_per_m)[..., 0]
    centroid = [np.average(axis, weights=view) for axis in (columns, rows)]
    assert centroid == pytest.approx(project_ground_point(expected_right_m, 10, car.PIXEL_TO_DRIVING_FRAME), abs=0.7)


def test_stereo_frame_cache_respects_cache_bytes(recording_directory):
    synthesizer = ViewSynthesizer(CropRegion(range(55, 135), pool_size=(2, 4)), cache_bytes=1_000_000)
    rows = read_recording([recording_directory]).frame_paths[:30]
    sources = [synthesizer.load_stereo_frame(*paths) for paths in rows]
    entry_bytes = sum(array.nbytes for array in (*sources[0].frames, sources[0].parallax))
    assert 800_000 < synthesizer.load_stereo_frame.cache_info().currsize * entry_bytes <= 1_000_000
