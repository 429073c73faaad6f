import assert from "node:assert/strict";
import { test } from "node:test";
import { createBox, getBoxRegion, resizeBox } from "../src/box.ts";
import {
  fitCamera,
  getOrientationLabel,
  getSliceIndex,
  isInside,
  toFrame,
  toPatient,
} from "../src/geometry.ts";
import { mapToColours, RAMP } from "../src/render.ts";
import type { Box } from "../src/types.ts";
import { assertClose, AXIAL, OBLIQUE } from "./fixtures.ts";

const FLAT_BOX: Box = [
  [42, 20, 30],
  [42, 60, 70],
];

test("the origin is the centre of the first voxel", () => {
  for (const frame of [AXIAL, OBLIQUE]) assertClose(toFrame(frame, frame.origin), [2, 0.5, 0.5]);
});

test("frame and patient coordinates convert both ways", () => {
  assertClose(toPatient(AXIAL, [42, 20, 30]), [30, 20, -42]);
  assertClose(toPatient(OBLIQUE, [12, 0.5, 30]), [30, 6.5, -10]);
  assertClose(toFrame(OBLIQUE, [30, 6.5, -10]), [12, 0.5, 30]);
});

test("a slice spans its voxels' faces, and indices are clamped to the frame", () => {
  const indices = [-1, 3.9, 4, 500].map((mm) => getSliceIndex(AXIAL, 0, [mm, 0, 0]));
  assert.deepEqual(indices, [0, 0, 1, 49]);
  assert.deepEqual([isInside(AXIAL, [200, 0, 100]), isInside(AXIAL, [10, -0.1, 10])], [true, false]);
});

test("an oblique direction has two letters, the dominant first", () => {
  assert.deepEqual(AXIAL.axes.map(getOrientationLabel), ["I", "P", "L"]);
  assert.deepEqual(OBLIQUE.axes.map(getOrientationLabel), ["IP", "PS", "L"]);
});

test("the camera fits the tighter side and zooms about the centre", () => {
  assert.deepEqual(fitCamera([800, 400], [100, 100], [50, 50], 1), { scale: 4, left: 200, top: 0 });
  assert.deepEqual(fitCamera([800, 400], [100, 100], [25, 50], 2), { scale: 8, left: 200, top: -200 });
});

test("an axial box is open across slices, and a coronal one is as deep as it is long", () => {
  assertClose(createBox(0, [42, 60, 30], [42, 20, 70]), FLAT_BOX);
  assertClose(getBoxRegion(AXIAL, FLAT_BOX), [
    [0, 20, 30],
    [200, 60, 70],
  ]);
  assertClose(createBox(1, [40, 50, 30], [100, 50, 50]), [
    [40, 20, 30],
    [100, 80, 50],
  ]);
});

test("resizing moves only the dragged sides, and never closes an open axis", () => {
  assertClose(resizeBox(AXIAL, FLAT_BOX, 0, [null, 1], [0, 3, 10]), [
    [42, 20, 30],
    [42, 60, 80],
  ]);
  assertClose(resizeBox(AXIAL, FLAT_BOX, 0, [0, 1], [0, 3, 10]), [
    [42, 23, 30],
    [42, 60, 80],
  ]);
  assertClose(resizeBox(AXIAL, FLAT_BOX, 1, [1, 1], [5, 0, 10]), [
    [42, 20, 30],
    [42, 60, 80],
  ]);
});

test("the window maps its limits to the ends of the colour map", () => {
  const getPixel = (index: number, hot: boolean) => [
    ...mapToColours(RAMP, [0.2, 0.6], hot).slice(4 * index, 4 * index + 4),
  ];
  const greys = [0, 51, 85, 153, 255].map((index) => getPixel(index, false)[0]);
  assert.deepEqual(greys, [0, 0, 85, 255, 255]);
  assert.deepEqual(
    [getPixel(0, true), getPixel(255, true)],
    [
      [0, 0, 0, 255],
      [255, 242, 140, 255],
    ],
  );
});
