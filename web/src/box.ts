/** The geometry of a lesion's box. Corners are in frame coordinates. */
import { createVector, getExtent, getPlaneAxes, type Axis } from "./geometry.ts";
import type { Box, Frame, Vector } from "./types.ts";

/** The index of the corner that a drag moves along each of a plane's two axes, or null if neither moves. */
export type Sides = [down: number | null, right: number | null];

/** Return whether the box lies on one slice along `axis`, which leaves it unbounded along that axis. */
export const isOpenAxis = (frame: Frame, [first, second]: Box, axis: Axis) =>
  Math.abs(first[axis] - second[axis]) <= frame.spacing_mm[axis] / 2;

/** Return the corners of the region that `box` allows: an open axis spans the whole frame. */
export function getBoxRegion(frame: Frame, box: Box): Box {
  const getCorner = (index: number) =>
    createVector((axis) =>
      isOpenAxis(frame, box, axis) ? index * getExtent(frame)[axis] : box[index][axis],
    );
  return [getCorner(0), getCorner(1)];
}

/** Return the box of a drag in the plane normal to `axis`. An axial box is open across slices. */
export function createBox(axis: Axis, from: Vector, to: Vector): Box {
  const halfDepth =
    axis === 0 ? 0 : Math.max(...getPlaneAxes(axis).map((i) => Math.abs(from[i] - to[i]))) / 2;
  return [
    createVector((i) => (i === axis ? from[i] - halfDepth : Math.min(from[i], to[i]))),
    createVector((i) => (i === axis ? from[i] + halfDepth : Math.max(from[i], to[i]))),
  ];
}

/** Move the `sides` of `box` by `offset` in the plane normal to `axis`. An open axis stays open. */
export function resizeBox(frame: Frame, box: Box, axis: Axis, sides: Sides, offset: Vector): Box {
  const moveCorner = (index: number) =>
    createVector((i) => {
      const isMoved = sides[getPlaneAxes(axis).indexOf(i)] === index && !isOpenAxis(frame, box, i);
      return box[index][i] + (isMoved ? offset[i] : 0);
    });
  return [moveCorner(0), moveCorner(1)];
}
