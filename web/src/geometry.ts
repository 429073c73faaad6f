/**
 * Conversions between patient, frame and screen coordinates.
 *
 * A "position" is in LPS millimetres. A "location" is in frame coordinates: millimetres along
 * the frame's three axes from the outer corner of its first voxel.
 * A plane normal to one axis shows the other two in order, as down and right.
 */
import type { Frame, Vector } from "./types.ts";

export type Axis = 0 | 1 | 2;
export const AXES: Axis[] = [0, 1, 2];
export const PLANE_NAMES = ["Axial", "Coronal", "Sagittal"];

export const createVector = (value: (axis: Axis) => number): Vector => [value(0), value(1), value(2)];
export const clamp = (value: number, low: number, high: number) => Math.min(Math.max(value, low), high);
export const getDistance = (a: Vector, b: Vector) => Math.hypot(...createVector((i) => a[i] - b[i]));
const dot = (a: Vector, b: Vector) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

/** Return the axes that run down and right in the plane normal to `axis`. */
export const getPlaneAxes = (axis: Axis) => AXES.filter((other) => other !== axis) as [Axis, Axis];

export const getExtent = (frame: Frame) => createVector((axis) => frame.shape[axis] * frame.spacing_mm[axis]);

/** Return the extent of `frame` that is fitted into the panes. A PET's very wide field of view is mostly air. */
export function getBodyExtent(frame: Frame): Vector {
  const fullExtent = getExtent(frame);
  return createVector((axis) => (axis && fullExtent[axis] > 560 ? [0, 420, 500][axis] : fullExtent[axis]));
}

export function toFrame(frame: Frame, position: Vector): Vector {
  const offset = createVector((i) => position[i] - frame.origin[i]);
  return createVector((axis) => dot(offset, frame.axes[axis]) + frame.spacing_mm[axis] / 2);
}

export function toPatient(frame: Frame, location: Vector): Vector {
  const offset = createVector((axis) => location[axis] - frame.spacing_mm[axis] / 2);
  const getColumn = (i: Axis) => createVector((axis) => frame.axes[axis][i]);
  return createVector((i) => frame.origin[i] + dot(offset, getColumn(i)));
}

export const getSliceIndex = (frame: Frame, axis: Axis, location: Vector) =>
  clamp(Math.floor(location[axis] / frame.spacing_mm[axis]), 0, frame.shape[axis] - 1);

export const isInside = (frame: Frame, location: Vector) =>
  AXES.every((axis) => location[axis] >= 0 && location[axis] <= getExtent(frame)[axis]);

/** Return the side of the patient that `direction` points to, with a second letter if it is oblique. */
export function getOrientationLabel(direction: Vector): string {
  return AXES.filter((i) => Math.abs(direction[i]) > 0.25)
    .sort((a, b) => Math.abs(direction[b]) - Math.abs(direction[a]))
    .map((i) => (direction[i] > 0 ? "LPS" : "RAI")[i])
    .join("");
}

/** Maps a plane to its pane: a point at (x, y) mm is at `left + x * scale`, `top + y * scale` pixels. */
export interface Camera {
  scale: number;
  left: number;
  top: number;
}

type Pair = [number, number];

/** Fit a plane of `size` mm into a pane, then zoom about `centre`. All pairs are (x, y). */
export function fitCamera(pane: Pair, size: Pair, centre: Pair, zoom: number): Camera {
  const scale = Math.min(pane[0] / size[0], pane[1] / size[1]) * zoom;
  return { scale, left: pane[0] / 2 - centre[0] * scale, top: pane[1] / 2 - centre[1] * scale };
}
