/** Pointer gestures in a plane: press, drag and release. */
import type { Signal } from "@preact/signals";
import { addPoint, drawBox, outlineLesion, paintStroke } from "./actions.ts";
import { getBoxRegion, resizeBox, type Sides } from "./box.ts";
import { createVector, getDistance, toFrame, toPatient, type Axis } from "./geometry.ts";
import { moveCursor, panView } from "./navigation.ts";
import { precomputeEdit, submitEdit } from "./session.ts";
import { brushMm, opacity, referenceToPlace, selectedName, selectedPoint, tool } from "./state.ts";
import type { Box, Edit, Vector } from "./types.ts";
import { getWindow, setWindow, StructureView, type Visit } from "./visit.ts";

/** The shape being drawn or dragged, in frame coordinates. */
export type Draft = {
  kind: "box" | "brush" | "erase" | "ruler" | "circle";
  points: Vector[];
  radius_mm?: number;
} | null;

export interface Gesture {
  /** Called on each move, once the pointer has passed the drag threshold. */
  drag?(location: Vector, event: PointerEvent): void;
  release?(location: Vector, dragged: boolean): void;
}

export function beginGesture(
  visit: Visit,
  axis: Axis,
  start: Vector,
  press: PointerEvent,
  draft: Signal<Draft>,
): Gesture {
  const navigate = (location: Vector) => moveCursor(visit, location);

  const startPan = (): Gesture => ({
    drag: (location) => panView(createVector((i) => (i === axis ? 0 : start[i] - location[i]))),
    release: (location, dragged) => dragged || navigate(location),
  });

  const startWindowing = (): Gesture => {
    const layer = opacity.value > 0.5 ? visit.getTopLayer() : visit.getShownLayers()[0];
    const [low, high] = getWindow(layer);
    return {
      drag(_, { clientX, clientY }) {
        const half = ((high - low) / 2) * Math.exp((clientX - press.clientX) / 200);
        const level = (low + high) / 2 + ((clientY - press.clientY) / 300) * (high - low);
        setWindow(layer, [level - half, level + half]);
      },
      release: (location, dragged) => dragged || navigate(location),
    };
  };

  const startPainting = (kind: "brush" | "erase"): Gesture => {
    const points = [start];
    draft.value = { kind, points };
    return {
      drag(location) {
        if (getDistance(location, points.at(-1)!) < brushMm.value / 4) return;
        points.push(location);
        draft.value = { kind, points };
      },
      async release() {
        await paintStroke(visit, axis, points, kind === "erase");
        if (draft.value?.points === points) draft.value = null;
      },
    };
  };

  const target = (press.target as SVGElement).dataset;

  const startOutline = (): Gesture => ({
    drag: (location) => (draft.value = { kind: "box", points: [start, location] }),
    release(location, dragged) {
      draft.value = null;
      if (dragged) return drawBox(visit, axis, start, location);
      if (target.lesion === undefined) return void outlineLesion(visit, start);
      selectedName.value = target.lesion;
      selectedPoint.value = null;
      navigate(start);
    },
  });

  const startPoint = (kind: "inside" | "outside"): Gesture => ({
    release: () => addPoint(visit, kind, start),
  });

  const startRuler = (): Gesture => ({
    drag: (location) => (draft.value = { kind: "ruler", points: [start, location] }),
    release(location, dragged) {
      draft.value = null;
      const rulers = visit.rulers.value;
      visit.rulers.value = dragged
        ? [...rulers, { axis, ends: [start, location] }]
        : rulers.filter((_, index) => String(index) !== target.ruler);
    },
  });

  /** A drag moves the point, box or sphere under the pointer, and a click selects a point. The rest goes to `click`. */
  function withDragHandle(click: Gesture): Gesture {
    const dragHandler = getDragHandler(visit, axis, start, target);
    if (!dragHandler) return click;
    const dragTo = (location: Vector) => dragHandler(createVector((i) => location[i] - start[i]));
    return {
      drag: (location) => (draft.value = dragTo(location).draft),
      async release(location, dragged) {
        const point = target.point && visit.selected.value?.points[+target.point];
        if (!dragged && point && point.kind !== "click") return void (selectedPoint.value = point.position);
        if (!dragged) return click.release?.(location, false);
        await submitEdit(visit, dragTo(location).edit);
        draft.value = null;
      },
    };
  }

  if (press.button === 2) return startWindowing();
  if (press.button === 1 || press.ctrlKey || press.metaKey) return startPan();
  if (visit instanceof StructureView && tool.value === "ruler") return startRuler();
  if (visit instanceof StructureView) return (navigate(start), { drag: navigate });
  if (referenceToPlace.value) {
    const edit: Edit = {
      kind: "reference",
      name: referenceToPlace.value,
      point: toPatient(visit.scan.frame, start),
    };
    return { release: async () => (await submitEdit(visit, edit)) && (referenceToPlace.value = null) };
  }
  switch (tool.value) {
    case "navigate":
      navigate(start);
      return { drag: navigate };
    case "ruler":
      return startRuler();
    case "brush":
    case "erase":
      return startPainting(press.altKey ? "erase" : tool.value);
  }
  const modified = press.shiftKey ? "inside" : press.altKey ? "outside" : "new";
  const kind = tool.value === "outline" ? modified : tool.value;
  // The button is down for about as long as a segmentation takes.
  const [lesion, point] = [visit.selected.value?.name, toPatient(visit.scan.frame, start)];
  precomputeEdit(visit, { kind, lesion, point });
  return withDragHandle(kind === "new" ? startOutline() : startPoint(kind));
}

type DragHandler = (offset: Vector) => { draft: Draft; edit: Edit };

/** Return the handler that maps a drag of the annotation with the data attributes `target` to an edit. */
function getDragHandler(
  visit: Visit,
  axis: Axis,
  start: Vector,
  target: DOMStringMap,
): DragHandler | undefined {
  const { frame } = visit.scan;
  const shiftPosition = (position: Vector, offset: Vector) =>
    createVector((i) => toFrame(frame, position)[i] + offset[i]);
  const lesion = visit.selected.value;
  const sphere = visit.findings.value.references.find(({ name }) => name === target.reference);
  if (sphere?.centre) {
    return (offset) => ({
      draft: {
        kind: "circle",
        points: [shiftPosition(sphere.centre!, offset)],
        radius_mm: sphere.diameter_mm / 2,
      },
      edit: {
        kind: "reference",
        name: sphere.name,
        point: toPatient(frame, shiftPosition(sphere.centre!, offset)),
      },
    });
  }
  if (lesion && target.point) {
    const from = lesion.points[+target.point].position;
    return (offset) => ({
      draft: { kind: "circle", points: [shiftPosition(from, offset)] },
      edit: { kind: "point", lesion: lesion.name, from, to: toPatient(frame, shiftPosition(from, offset)) },
    });
  }
  if (lesion?.box && target.sides) {
    const sides: Sides = JSON.parse(target.sides);
    const original = lesion.box.map((corner) => toFrame(frame, corner)) as Box;
    const plane = { point: toPatient(frame, start), normal: frame.axes[axis] };
    return (offset) => {
      const corners = resizeBox(frame, original, axis, sides, offset);
      const box = corners.map((corner) => toPatient(frame, corner)) as Box;
      return {
        draft: { kind: "box", points: getBoxRegion(frame, corners) },
        edit: { kind: "box", lesion: lesion.name, box, ...plane },
      };
    };
  }
}
