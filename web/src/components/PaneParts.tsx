/** Components that the planes and the projection share. */
import { Maximize2, Minimize2 } from "lucide";
import { useLayoutEffect, useRef } from "preact/hooks";
import type { Pixels } from "../api.ts";
import { createVector, getOrientationLabel, type Camera } from "../geometry.ts";
import { drawPixels } from "../render.ts";
import { enlargedPane } from "../state.ts";
import type { Range, Vector } from "../types.ts";
import { IconButton } from "./Controls.tsx";

interface ImageCanvasProps {
  pixels: Pixels;
  window: Range;
  hot?: boolean;
  style?: Record<string, string | number>;
}

export function ImageCanvas({ pixels, window, hot = false, style }: ImageCanvasProps) {
  const canvas = useRef<HTMLCanvasElement>(null);
  useLayoutEffect(() => drawPixels(canvas.current!, pixels, window, hot), [pixels, ...window, hot]);
  return <canvas ref={canvas} style={style} />;
}

/** Return the transform that fits `pixels` to a plane's size in mm. Unlike a CSS width, it is not rounded. */
export function getCanvasStyle(
  { scale, left, top }: Camera,
  [width, height]: [number, number],
  pixels: Pixels,
) {
  const [scaleX, down] = [(width * scale) / pixels.columns, (height * scale) / pixels.rows];
  return { transform: `matrix(${scaleX}, 0, 0, ${down}, ${left}, ${top})` };
}

export const getMillimetreTransform = ({ scale, left, top }: Camera) =>
  `translate(${left} ${top}) scale(${scale})`;

interface CaptionProps {
  pane: number;
  title: string;
  detail: string;
  right: Vector;
  down: Vector;
}

/** A pane's title, and the patient's side at each of its edges. */
export function Captions({ pane, title, detail, right, down }: CaptionProps) {
  const sides = {
    left: createVector((i) => -right[i]),
    right,
    top: createVector((i) => -down[i]),
    bottom: down,
  };
  const isEnlarged = enlargedPane.value === pane;
  return (
    <>
      <h2>
        {title} <span>{detail}</span>
      </h2>
      {Object.entries(sides).map(([edge, direction]) => (
        <b class={`side ${edge}`}>{getOrientationLabel(direction)}</b>
      ))}
      <IconButton
        icon={isEnlarged ? Minimize2 : Maximize2}
        label={isEnlarged ? "Show all planes" : "Enlarge"}
        onClick={() => (enlargedPane.value = isEnlarged ? null : pane)}
      />
    </>
  );
}
