"""Box geometry, and its encoding on the detector's output grid.

A box is (left, top, right, bottom) in pixels. `boxes` has shape (..., 4).
"""

import numpy as np

CELL_PX = 8
SIZE_RANGE_PX = (13, 64)  # The detector finds larger signs at coarser levels of the image pyramid.
ANCHOR_PX = 28
FUSION_IOU, SUPPRESSION_IOU = 0.6, 0.4


def get_centers(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the width and height of each box."""
    return boxes[..., 2:] - boxes[..., :2]


def make_boxes(centers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)


def scale_boxes(boxes: np.ndarray, factor: float) -> np.ndarray:
    """Scale each box about its center."""
    return make_boxes(get_centers(boxes), get_sizes(boxes) * factor)


def compute_area(boxes: np.ndarray) -> np.ndarray:
    return get_sizes(boxes).prod(axis=-1)


def compute_intersection(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the area that `box` shares with each of `boxes`."""
    extent = np.minimum(box[2:], boxes[..., 2:]) - np.maximum(box[:2], boxes[..., :2])
    return extent.clip(0).prod(axis=-1)


def compute_iou(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the intersection over union of `box` with each of `boxes`."""
    intersection = compute_intersection(box, boxes)
    return intersection / (compute_area(box) + compute_area(boxes) - intersection)


def encode_targets(boxes: np.ndarray, image_px: int) -> np.ndarray:
    """Encode the boxes of a square image as training targets, of shape (rows, columns, 6).

    The channels are objectness; the x and y offsets to the box center, in box sizes; the logarithms of the width and
    height, in anchor sizes; and the cell's loss weight.
    """
    cell_count = image_px // CELL_PX
    cell_centers = (np.indices((cell_count, cell_count))[::-1].transpose(1, 2, 0) + 0.5) * CELL_PX
    targets = np.zeros((cell_count, cell_count, 6), np.float32)
    targets[..., 5] = 1
    for box in boxes:
        center, size = get_centers(box), get_sizes(box)
        if size.max() < 0.8 * SIZE_RANGE_PX[0]:  # A finer pyramid level localizes it better.
            continue
        distance_px = np.abs(center - cell_centers).max(axis=-1)
        # Ignore cells that are off a sign's center, and signs that are truncated or out of the size range.
        targets[(distance_px < max(0.4 * size.max(), CELL_PX)) & (targets[..., 0] == 0), 5] = 0
        is_visible = compute_intersection(box, np.array([0, 0, image_px, image_px])) > 0.8 * size.prod()
        if is_visible and SIZE_RANGE_PX[0] <= size.max() <= SIZE_RANGE_PX[1]:
            is_positive = distance_px <= max(0.18 * size.max(), 0.6 * CELL_PX)
            targets[is_positive] = [1, 0, 0, *np.log(size / ANCHOR_PX), 1]
            targets[is_positive, 1:3] = (center - cell_centers[is_positive]) / size
    return targets


def decode_outputs(grid_outputs: np.ndarray, min_score: float) -> tuple[np.ndarray, np.ndarray]:
    """Decode the cells of `grid_outputs`, of shape (rows, columns, 5), above `min_score` into boxes and scores."""
    rows, columns = np.nonzero(grid_outputs[..., 0] > np.log(min_score / (1 - min_score)))
    outputs = grid_outputs[rows, columns].astype(float)
    sizes = ANCHOR_PX * np.exp(outputs[:, 3:5].clip(-2, 2))
    centers = (np.column_stack([columns, rows]) + 0.5) * CELL_PX + outputs[:, 1:3] * sizes
    return make_boxes(centers, sizes), 1 / (1 + np.exp(-outputs[:, 0]))


def apply_weighted_nms(boxes: np.ndarray, scores: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Apply non-maximum suppression, and replace each kept box with the weighted mean of its close neighbors."""
    kept_boxes: list[np.ndarray] = []
    kept_scores: list[float] = []
    while len(scores) and len(kept_scores) < max_count:
        ious = compute_iou(boxes[scores.argmax()], boxes)
        kept_boxes.append(np.average(boxes, axis=0, weights=scores**2 * (ious > FUSION_IOU)))
        kept_scores.append(scores.max())
        boxes, scores = boxes[ious < SUPPRESSION_IOU], scores[ious < SUPPRESSION_IOU]
    return np.reshape(kept_boxes, (-1, 4)), np.array(kept_scores)
