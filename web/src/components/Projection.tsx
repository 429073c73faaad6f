/** The maximum-intensity projection. It turns about the body's long axis, and a click goes to a hot spot. */
import { Pause, RotateCw } from "lucide";
import { useEffect, useRef, useState } from "preact/hooks";
import { toggleCandidate } from "../actions.ts";
import { getJson, getPixels } from "../api.ts";
import { createVector, fitCamera, getBodyExtent, getExtent, toFrame } from "../geometry.ts";
import { useLatest, useSize, useWheelSteps } from "../hooks.ts";
import { moveCursor, selectAndReveal } from "../navigation.ts";
import { isRotating, selectedName, showMessage, showOutlines, zoom } from "../state.ts";
import type { Vector } from "../types.ts";
import { getWindow, shownViews, type Visit } from "../visit.ts";
import { IconButton } from "./Controls.tsx";
import { Captions, getCanvasStyle, getMillimetreTransform, ImageCanvas } from "./PaneParts.tsx";

const WHEEL_DEGREES = 10;
const ROTATION_STEP_DEGREES = 4;
const ROTATION_INTERVAL_MS = 80;
const BADGE_PIXELS = 9;

interface Disc {
  x: number;
  y: number;
  radius: number;
}

/** Return the nearest label position around a ring, outer side first, for which `isFree` holds. */
function findLabelPosition(
  { x, y, radius }: Disc,
  side: number,
  size: number,
  isFree: (position: Disc) => boolean,
): Disc {
  const positions = [1.4, 3.6, 5.8].flatMap((offset) =>
    [0, -45, 45, 180, -90, 90, -135, 135].map((degrees) => {
      const [angle, distance] = [(degrees * Math.PI) / 180, radius + offset * size];
      return { x: x + side * distance * Math.cos(angle), y: y + distance * Math.sin(angle), radius: size };
    }),
  );
  return positions.find(isFree) ?? positions[0];
}

export function Projection({ visit }: { visit: Visit }) {
  const { frame, primary, projection_window } = visit.scan;
  const element = useRef<HTMLDivElement>(null);
  const pressed = useRef<{ x: number; degrees: number; dragged: boolean } | null>(null);
  const [targetDegrees, setTargetDegrees] = useState(0);
  const rotateTo = (angle: number) => setTargetDegrees(((Math.round(angle) % 360) + 360) % 360);
  const onScroll = useWheelSteps((steps) => rotateTo(targetDegrees + steps * WHEEL_DEGREES));
  const image = useLatest(
    async () => ({
      degrees: targetDegrees,
      pixels: await getPixels(`${visit.path}/projection`, { degrees: targetDegrees }),
    }),
    [targetDegrees, visit.findings.value.alignment],
  );

  const degrees = image?.degrees ?? 0;
  const [sin, cos] = [Math.sin((degrees * Math.PI) / 180), Math.cos((degrees * Math.PI) / 180)];
  const [height, depth, width] = getExtent(frame);
  const size: [number, number] = [Math.max(depth, width), height];
  const pane = useSize(element);
  const view = fitCamera(
    pane,
    [Math.max(...getBodyExtent(frame).slice(1)), height],
    [size[0] / 2, height / 2],
    1,
  );
  const projectX = (location: Vector) =>
    size[0] / 2 + (location[1] - depth / 2) * sin + (location[2] - width / 2) * cos;
  const cursor = visit.cursor.value;

  // Rotation pauses while the pointer is on a number, so that the click lands on that one.
  const isHovering = useRef(false);
  useEffect(() => {
    if (!isRotating.value) return;
    const timer = setInterval(
      () =>
        isHovering.current ||
        pressed.current ||
        setTargetDegrees((angle) => (angle + ROTATION_STEP_DEGREES) % 360),
      ROTATION_INTERVAL_MS,
    );
    return () => clearInterval(timer);
  }, [isRotating.value]);

  // Numbers are placed in their own order, so that none moves when another is set aside.
  const { lesions, set_aside } = visit.findings.value;
  const rings = [...lesions, ...(set_aside ?? []).map((candidate) => ({ ...candidate, colour: undefined }))]
    .sort((a, b) => a.number - b.number)
    .map((candidate) => {
      const location = toFrame(frame, candidate.centre);
      return {
        ...candidate,
        x: projectX(location),
        y: location[0],
        radius: 0.6 * candidate.diameter_mm + 3 / view.scale,
      };
    });
  // A number never lies on a candidate, where a click is meant for what is under it.
  const occupied: Disc[] = [...rings];
  const isFree = ({ x, y, radius }: Disc) =>
    Math.abs(x - size[0] / 2) + radius < pane[0] / 2 / view.scale &&
    Math.abs(y - height / 2) + radius < pane[1] / 2 / view.scale &&
    occupied.every((other) => Math.hypot(other.x - x, other.y - y) > other.radius + radius);
  const candidates = rings.map((ring) => {
    const label = findLabelPosition(ring, ring.x < size[0] / 2 ? -1 : 1, BADGE_PIXELS / view.scale, isFree);
    occupied.push(label);
    const fraction = ring.radius / Math.hypot(label.x - ring.x, label.y - ring.y);
    const leader = `M${label.x} ${label.y}L${ring.x + fraction * (label.x - ring.x)} ${ring.y + fraction * (label.y - ring.y)}`;
    const classes = `candidate ${ring.colour ? "" : "aside"} ${ring.name === selectedName.value ? "selected" : ""}`;
    return { ...ring, label, leader, classes };
  });

  async function moveToMaximum({ clientX, clientY }: PointerEvent) {
    const pane = element.current!.getBoundingClientRect();
    const [x, y] = [
      (clientX - pane.left - view.left) / view.scale,
      (clientY - pane.top - view.top) / view.scale,
    ];
    moveCursor(visit, toFrame(frame, await getJson<Vector>(`${visit.path}/brightest`, { degrees, x, y })));
    if (zoom.value > 1) for (const other of shownViews.value) other.centre.value = other.cursor.value;
  }

  return (
    <div class="pane" ref={element} data-plane="MIP" title="Click to go to a spot. Drag to turn.">
      {image && (
        <ImageCanvas
          pixels={image.pixels}
          window={projection_window ?? getWindow(visit.getLayer(primary)!)}
          style={getCanvasStyle(view, size, image.pixels)}
        />
      )}
      <svg
        class="annotations"
        onWheel={(event) => {
          event.preventDefault();
          onScroll(event);
        }}
        onPointerDown={(event) => {
          event.currentTarget.setPointerCapture(event.pointerId);
          pressed.current = { x: event.clientX, degrees: targetDegrees, dragged: false };
        }}
        onPointerMove={({ clientX }) => {
          const press = pressed.current;
          if (press && (press.dragged ||= Math.abs(clientX - press.x) > 5)) {
            rotateTo(press.degrees + (clientX - press.x) / 2);
          }
        }}
        onPointerUp={(event) => {
          if (pressed.current?.dragged === false) moveToMaximum(event).catch(showMessage);
          pressed.current = null;
        }}
      >
        {image && showOutlines.value && (
          <g transform={getMillimetreTransform(view)}>
            <path class="crosshair" d={`M0 ${cursor[0]}H${size[0]}`} />
            {candidates.map(({ name, colour, classes, x, y, radius, leader }) => (
              <g key={name} class={classes} stroke={colour}>
                <circle class="ring" cx={x} cy={y} r={radius} />
                <path d={leader} />
              </g>
            ))}
            {candidates.map(({ name, number, colour, classes, label }) => {
              const action = set_aside ? (colour ? "Set aside" : "Bring back") : "Go to";
              return (
                <g
                  key={`number of ${name}`}
                  class={classes}
                  stroke={colour}
                  role="button"
                  aria-label={`${action} number ${number}`}
                  transform={`translate(${label.x} ${label.y}) scale(${1 / view.scale})`}
                  onPointerDown={(event) => event.stopPropagation()}
                  onPointerEnter={() => (isHovering.current = true)}
                  onPointerLeave={() => (isHovering.current = false)}
                  onClick={() => (selectAndReveal(name), toggleCandidate(visit, name))}
                >
                  <title>{`${action} ${name}`}</title>
                  <circle r={BADGE_PIXELS} />
                  <text y="3.5">{number}</text>
                </g>
              );
            })}
          </g>
        )}
      </svg>
      <Captions
        pane={3}
        title="MIP"
        detail={`${primary} · ${degrees}°`}
        right={createVector((i) => frame.axes[1][i] * sin + frame.axes[2][i] * cos)}
        down={frame.axes[0]}
      />
      <span class="turn">
        <IconButton
          icon={isRotating.value ? Pause : RotateCw}
          label={isRotating.value ? "Stop turning" : "Turn"}
          onClick={() => (isRotating.value = !isRotating.value)}
        />
      </span>
    </div>
  );
}
