"""Synthetic roads: their geometry, and the agreement of each view with its label."""

import numpy as np
import pytest

import model
from signs_and_steering.steering import car, synthetic_roads
from signs_and_steering.steering.synthetic_roads import POINT_SPACING_M, RoadPose, RoadStyle, SyntheticRoad
from signs_and_steering.steering.view_synthesis import CropRegion

CROP_REGION = CropRegion(range(48, 128), range(16, 304), (2, 2))


@pytest.fixture(scope="module")
def road():
    return SyntheticRoad(CROP_REGION, np.random.default_rng(0))


def get_curvatures(road):
    return np.gradient(road.headings_rad, POINT_SPACING_M)


def test_road_has_tight_curves_that_the_car_can_take(road):
    curvatures_per_m = get_curvatures(road)
    assert np.abs(curvatures_per_m).max() < car.compute_curvature(1)
    assert min(np.mean(curvatures_per_m > 1 / 12), np.mean(curvatures_per_m < -1 / 12)) > 0.05


def test_following_labels_returns_to_center_line(road):
    curvatures_per_m, offset_m, heading_rad, offsets_m = get_curvatures(road), 2.5, 0.0, []
    for point_index in range(200, 6000):
        steering = road.compute_label(RoadPose(point_index, offset_m, heading_rad))
        road_turn_rad = curvatures_per_m[point_index] * POINT_SPACING_M
        step_m = (POINT_SPACING_M - road_turn_rad * offset_m) / np.cos(heading_rad)
        offset_m += step_m * np.sin(heading_rad)
        heading_rad += car.compute_curvature(steering) * step_m - road_turn_rad
        offsets_m.append(abs(offset_m))
    assert np.mean(offsets_m[100:]) < 0.4
    assert max(offsets_m[100:]) < 1.5


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("pose", [RoadPose(900, 1.5, 0), RoadPose(3000, -1, 0.1), RoadPose(7000, 0.5, -0.1)])
def test_render_view_projects_center_line_through_driving_camera(road, monkeypatch, pose, flip):
    cross_sections = np.zeros_like(road.styles[0].cross_sections)
    center_column = cross_sections.shape[1] // 2
    cross_sections[:, center_column - 1 : center_column + 2, :3] = 255
    monkeypatch.setattr(road, "styles", [RoadStyle(5, cross_sections, np.zeros_like(road.styles[0].background))])
    monkeypatch.setattr(synthetic_roads, "TERRAIN_SD", np.zeros(4))
    monkeypatch.setattr(synthetic_roads, "SHADOW_PROBABILITY", 0)
    view = road.render_view(pose, np.random.default_rng(0), flip)[..., 0]

    road_to_world = car.make_pose_matrix(*road.points[pose.point_index], road.headings_rad[pose.point_index])
    car_to_world = road_to_world @ car.make_pose_matrix(pose.offset_m, 0, pose.heading_rad)
    ground = np.linalg.solve(car_to_world, [*road.points[pose.point_index + 28], 1]) * [-1 if flip else 1, 1, 1]
    pixel = car.PIXEL_TO_DRIVING_FRAME @ car.GROUND_TO_PIXEL @ ground
    column, row = (pixel[:2] / pixel[2] - (16.5, 48.5)) / 2
    assert np.average(np.arange(view.shape[1]), weights=view[round(row)]) == pytest.approx(column, abs=1.5)


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_mix_synthetic_roads(road, probability):
    recorded_sample, rng = model.Sample(0, None), np.random.default_rng(0)
    sampler = model.mix_synthetic_roads(lambda *_: recorded_sample, road, probability)
    synthetic = [sample for _ in range(400) if (sample := sampler(0, rng)) is not recorded_sample]
    assert len(synthetic) / 400 == pytest.approx(probability, abs=0.06)
    for sample in synthetic[:20]:
        image = sample.render_image(False)
        assert (image.shape, image.dtype) == ((40, 144, 3), np.uint8)
