/** What is drawn over a plane, in its millimetres. `scale` is screen pixels per millimetre. */
import type { Signal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { getBoxRegion, isOpenAxis, type Sides } from "../box.ts";
import { getDistance, getPlaneAxes, getSliceIndex, toFrame, type Axis } from "../geometry.ts";
import type { Draft } from "../gestures.ts";
import { useDetail } from "../hooks.ts";
import { brushMm, selectedName, selectedPoint, tool } from "../state.ts";
import type { Box, Contour, Lesion, Vector } from "../types.ts";
import type { Visit } from "../visit.ts";

interface View {
  axis: Axis;
  scale: number;
}

interface Slice extends View {
  visit: Visit;
  index: number;
}

const SIGNS = { click: "", inside: "M-3 0H3M0 -3V3", outside: "M-3 0H3" };

const toXy = (axis: Axis, location: Vector) =>
  getPlaneAxes(axis)
    .map((i) => location[i])
    .reverse();

/** Draws its children at `location`, in screen pixels. */
function Anchor({
  axis,
  scale,
  location,
  children,
}: View & { location: Vector; children: ComponentChildren }) {
  return <g transform={`translate(${toXy(axis, location)}) scale(${1 / scale})`}>{children}</g>;
}

function getBoxPath(axis: Axis, corners: Vector[]): string {
  const [[x0, y0], [x1, y1]] = corners.map((corner) => toXy(axis, corner));
  return `M${x0} ${y0}H${x1}V${y1}H${x0}Z`;
}

/** A line between two locations, with its length beyond its right-hand end. */
function Length({ ends, kind, id, ...view }: View & { ends: Vector[]; kind: string; id?: number }) {
  const d = `M${ends.map((end) => toXy(view.axis, end)).join("L")}`;
  const [left, right] = ends.toSorted((a, b) => toXy(view.axis, a)[0] - toXy(view.axis, b)[0]);
  return (
    <g class={kind}>
      <OutlinedPath d={d} />
      {id !== undefined && <path class="grip" d={d} data-ruler={id} />}
      <Anchor {...view} location={left}>
        <circle r="2" />
      </Anchor>
      <Anchor {...view} location={right}>
        <circle r="2" />
        <text x="8" y="4">
          {getDistance(left, right).toFixed(1)} mm
        </text>
      </Anchor>
    </g>
  );
}

/** Four short lines that leave the middle free. */
export function Crosshair({ location, ...view }: View & { location: Vector }) {
  return (
    <Anchor {...view} location={location}>
      <path class="crosshair" d="M-9999 0H-36M36 0H9999M0 -9999V-36M0 36V9999" />
    </Anchor>
  );
}

export function Contours({ visit, contours }: { visit: Visit; contours: Contour[] }) {
  const { lesions, comparisons } = visit.findings.value;
  const colours = new Map(lesions.map(({ name, colour }) => [name, colour]));
  return (
    <>
      <path class="halo" d={contours.map(({ path }) => path).join("")} />
      {contours.map((contour) =>
        "comparison" in contour ? (
          <path class="comparison" stroke={comparisons[contour.comparison]?.colour} d={contour.path} />
        ) : (
          <path
            class={`${colours.has(contour.lesion) ? "contour" : "set-aside"} ${contour.lesion === selectedName.value ? "selected" : ""}`}
            data-lesion={contour.lesion}
            stroke={colours.get(contour.lesion)}
            d={contour.path}
          />
        ),
      )}
    </>
  );
}

/** A path over a dark copy of itself, so that it is visible on any background. */
function OutlinedPath({ kind, d }: { kind?: string; d: string }) {
  return (
    <>
      <path class="casing" d={d} />
      <path class={kind} d={d} />
    </>
  );
}

/** A lesion's box in every plane that cuts it, with draggable edges and corners. */
function PromptBox({ visit, index, lesion, ...view }: Slice & { lesion: Lesion }) {
  const [{ frame }, { axis }] = [visit.scan, view];
  const [down, right] = getPlaneAxes(axis);
  const box = lesion.box!.map((corner) => toFrame(frame, corner)) as Box;
  const region = getBoxRegion(frame, box);
  const [first, second] = region.map((corner) => getSliceIndex(frame, axis, corner) - index);
  if (first * second > 0) return null;
  const getCorner = (row: number, column: number) =>
    region[0].with(down, region[row][down]).with(right, region[column][right]) as Vector;
  const [rows, columns] = [down, right].map((i) => (isOpenAxis(frame, box, i) ? [] : [0, 1]));
  const getTarget = (...sides: Sides) => ({
    "data-sides": JSON.stringify(sides),
    "data-lesion": lesion.name,
  });
  const renderEdge = (ends: Vector[], ...sides: Sides) => {
    const d = `M${ends.map((end) => toXy(axis, end)).join("L")}`;
    return (
      <>
        <OutlinedPath kind="box" d={d} />
        <path
          class={`grip ${sides[0] === null ? "vertical" : "horizontal"}`}
          d={d}
          {...getTarget(...sides)}
        />
      </>
    );
  };
  return (
    <>
      {rows.map((row) => renderEdge([getCorner(row, 0), getCorner(row, 1)], row, null))}
      {columns.map((column) => renderEdge([getCorner(0, column), getCorner(1, column)], null, column))}
      {rows.flatMap((row) =>
        columns.map((column) => (
          <Anchor {...view} location={getCorner(row, column)}>
            <path class="corner" d="M-3 -3h6v6h-6z" />
            <path class="handle" d="M-7 -7h14v14h-14z" {...getTarget(row, column)} />
          </Anchor>
        )),
      )}
    </>
  );
}

/** A lesion's points and box, which can be dragged. */
export function Prompt({ visit, index, lesion, ...view }: Slice & { lesion: Lesion }) {
  const [{ frame }, { axis }] = [visit.scan, view];
  return (
    <>
      {lesion.box && <PromptBox {...{ visit, index, lesion, ...view }} />}
      {lesion.points.map(({ kind, position }, pointIndex) => {
        const location = toFrame(frame, position);
        const selected = String(position) === String(selectedPoint.value) ? "selected" : "";
        return (
          getSliceIndex(frame, axis, location) === index && (
            <Anchor {...view} location={location}>
              <g class={`point ${kind} ${selected}`}>
                <circle r={kind === "click" ? 3 : 5.5} />
                <circle class="handle" r="7" data-point={pointIndex} data-lesion={lesion.name} />
                <path d={SIGNS[kind]} />
              </g>
            </Anchor>
          )
        );
      })}
    </>
  );
}

/** A lesion's longest axial diameter, on the slice that contains it. */
export function Diameter({ visit, index, lesion, ...view }: Slice & { lesion: Lesion }) {
  const diameter = useDetail<Box>(`${visit.path}/diameter`, { lesion: lesion.name });
  const ends = diameter?.map((end) => toFrame(visit.scan.frame, end)) ?? [];
  if (!ends.length || getSliceIndex(visit.scan.frame, view.axis, ends[0]) !== index) return null;
  return <Length {...view} ends={ends} kind="diameter" />;
}

/** Where the reference spheres cut this plane. They can be dragged. */
export function Spheres({ visit, index, ...view }: Slice) {
  const [{ frame }, { axis }] = [visit.scan, view];
  return visit.findings.value.references.map(({ name, label, centre, diameter_mm }) => {
    if (!centre) return null;
    const location = toFrame(frame, centre);
    const squared = (diameter_mm / 2) ** 2 - (location[axis] - (index + 0.5) * frame.spacing_mm[axis]) ** 2;
    if (squared <= 0) return null;
    const r = Math.sqrt(squared) * view.scale;
    return (
      <Anchor {...view} location={location}>
        <g class="sphere">
          <circle class="casing" r={r} />
          <circle r={r} data-reference={name} />
          <text y={-r - 4}>{label}</text>
        </g>
      </Anchor>
    );
  });
}

export function Rulers({ visit, index, ...view }: Slice) {
  return visit.rulers.value.map(
    ({ axis, ends }, id) =>
      axis === view.axis &&
      getSliceIndex(visit.scan.frame, axis, ends[0]) === index && (
        <Length {...view} ends={ends} kind="ruler" id={id} />
      ),
  );
}

/** The shape being drawn or dragged, and the brush cursor. */
export function Drawing({
  draft,
  hover,
  ...view
}: View & { draft: Signal<Draft>; hover: Signal<Vector | null> }) {
  const { kind, points = [], radius_mm = 0 } = draft.value ?? {};
  if (kind === "box") return <OutlinedPath kind="box drawing" d={getBoxPath(view.axis, points)} />;
  if (kind === "ruler") return <Length {...view} ends={points} kind="ruler" />;
  const isPainting = tool.value === "brush" || tool.value === "erase";
  const cursor = kind === "circle" ? points[0] : isPainting && hover.value;
  return (
    <>
      {(kind === "brush" || kind === "erase") && (
        <path
          class={`stroke ${kind}`}
          stroke-width={2 * brushMm.value}
          d={`M${points.map((location) => toXy(view.axis, location)).join("L")}h0`}
        />
      )}
      {cursor && (
        <Anchor {...view} location={cursor}>
          {["casing", "rim"].map((kind) => (
            <circle class={kind} r={(isPainting ? brushMm.value : radius_mm) * view.scale || 5.5} />
          ))}
        </Anchor>
      )}
    </>
  );
}
