/** Windowing and colour maps, on the CPU: remote desktops in hospitals often lack WebGL. */
import type { Pixels } from "./api.ts";
import type { Range } from "./types.ts";

const STORED_MAX = 65535;

/** A colour map's control points: the position, then red, green and blue, all in 0..1. */
type ControlPoints = [number, number, number, number][];

/** Interpolate `points` to 256 opaque RGBA pixels, each packed into one integer. */
function createLookupTable(points: ControlPoints): Uint32Array {
  const bytes = new Uint8ClampedArray(4 * 256).fill(255);
  for (let level = 0; level < 256; level++) {
    const index = points.findIndex(([position], i) => i > 0 && position >= level / 255);
    const [[start, ...from], [end, ...to]] = [points[index - 1], points[index]];
    const weight = (level / 255 - start) / (end - start);
    bytes.set(
      from.map((channel, i) => Math.round(255 * (channel + weight * (to[i] - channel)))),
      4 * level,
    );
  }
  return new Uint32Array(bytes.buffer);
}

const GREY_TABLE = createLookupTable([
  [0, 0, 0, 0],
  [1, 1, 1, 1],
]);
// It starts dark, so that background uptake leaves the CT grey.
const HOT_TABLE = createLookupTable([
  [0, 0, 0, 0],
  [0.07, 0.03, 0.01, 0],
  [0.25, 0.46, 0.13, 0],
  [0.5, 0.9, 0.3, 0],
  [0.8, 1, 0.68, 0],
  [1, 1, 0.95, 0.55],
]);

/** Return the RGBA bytes of `pixels` in the window `[low, high]`, in grey or in the `hot` colour map. */
export function mapToColours({ slope, intercept, stored }: Pixels, [low, high]: Range, hot: boolean) {
  const table = hot ? HOT_TABLE : GREY_TABLE;
  const [gain, offset] = [(255 * slope) / (high - low), (255 * (intercept - low)) / (high - low)];
  const colours = new Uint32Array(stored.length);
  for (let i = 0; i < stored.length; i++) {
    colours[i] = table[Math.min(Math.max(Math.round(offset + gain * stored[i]), 0), 255)];
  }
  return new Uint8ClampedArray(colours.buffer);
}

/** Resize `canvas` to one canvas pixel for each of `pixels`, and draw them. The caller positions the canvas. */
export function drawPixels(canvas: HTMLCanvasElement, pixels: Pixels, window: Range, hot: boolean): void {
  canvas.width = pixels.columns;
  canvas.height = pixels.rows;
  canvas
    .getContext("2d")!
    .putImageData(new ImageData(mapToColours(pixels, window, hot), pixels.columns), 0, 0);
}

/** The values 0 to 1 from left to right, for a colour bar. */
export const RAMP: Pixels = {
  rows: 1,
  columns: 256,
  slope: 1 / STORED_MAX,
  intercept: 0,
  coarse: false,
  stored: Uint16Array.from({ length: 256 }, (_, i) => i * 257),
};
