/** Frames that the tests share. */
import assert from "node:assert/strict";
import type { Frame } from "../src/types.ts";

/** An axial frame of 200 × 100 × 100 mm, whose first voxel has its outer corner at the patient's origin. */
export const AXIAL: Frame = {
  shape: [50, 100, 100],
  spacing_mm: [4, 1, 1],
  origin: [0.5, 0.5, -2],
  axes: [
    [0, 0, -1],
    [0, 1, 0],
    [1, 0, 0],
  ],
};

/** The same frame, tilted about the left-right axis. */
export const OBLIQUE: Frame = {
  ...AXIAL,
  axes: [
    [0, 0.6, -0.8],
    [0, 0.8, 0.6],
    [1, 0, 0],
  ],
};

/** Assert that the nested arrays `actual` and `expected` are equal to six decimals. */
export function assertClose(actual: unknown, expected: unknown): void {
  const round = (value: unknown) =>
    JSON.stringify(value, (_, item) => (typeof item === "number" ? +item.toFixed(6) : item));
  assert.equal(round(actual), round(expected));
}
