/** The edits that pointer, buttons and keys submit. */
import { createBox } from "./box.ts";
import { createVector, getDistance, isInside, toPatient, type Axis } from "./geometry.ts";
import { moveCursor } from "./navigation.ts";
import { pendingCount, submitEdit } from "./session.ts";
import { brushMm, selectedLayer, selectedPoint, showMessage, tool } from "./state.ts";
import type { Box, Vector } from "./types.ts";
import type { Visit } from "./visit.ts";

/** Return whether the selected lesion is one of the course's that has no outline in `visit`. */
export const isSelectionMissing = (visit: Visit): boolean =>
  !!visit.courseCell.value && !visit.selected.value?.numbers.length;

/** Return whether the displayed layer is the selected lesion's. If it is not, switch to that layer. */
function ensureLesionLayer(visit: Visit): boolean {
  const lesionLayer = visit.selected.value?.layer;
  if (!lesionLayer || visit.getTopLayer().b === null || visit.getTopLayer().name === lesionLayer) return true;
  // Breathing moves a lesion between b-images, so a point on another one would land elsewhere.
  selectedLayer.value = lesionLayer;
  showMessage(`This lesion was outlined on ${lesionLayer}, which is now displayed. Correct it here.`);
  return false;
}

let lastClick: Vector = [NaN, NaN, NaN];

/** Outline a new lesion. On an existing one, a click selects it and a box constrains it. */
export async function outlineLesion(
  visit: Visit,
  location: Vector,
  boxFields?: { box: Box; normal: Vector },
) {
  const { frame } = visit.scan;
  const isDoubleClick = pendingCount.value > 0 && getDistance(location, lastClick) < 3;
  if (isDoubleClick || !isInside(frame, location)) return;
  lastClick = location;
  const [lesion, point] = [visit.selected.value?.name, toPatient(frame, location)];
  if (!(await submitEdit(visit, { kind: "new", lesion, point, ...boxFields }))) return;
  if (visit.selected.value?.numbers.length === 0) {
    showMessage("Undo takes this click back. If there is a lesion here, drag a box around it.");
  }
  requestAnimationFrame(() => setTimeout(() => moveCursor(visit, location)));
}

/** Add a correction point, and select it so that Delete removes it. */
export async function addPoint(visit: Visit, kind: "inside" | "outside", location: Vector): Promise<void> {
  const [lesion, point] = [visit.selected.value?.name, toPatient(visit.scan.frame, location)];
  if (!ensureLesionLayer(visit) || !(await submitEdit(visit, { kind, lesion, point }))) return;
  const added = visit.selected.value?.points.at(-1);
  if (added?.kind === kind && getDistance(added.position, point) < 0.1) selectedPoint.value = added.position;
  else showMessage(`That point is already ${kind} the outline.`);
}

export function drawBox(visit: Visit, axis: Axis, from: Vector, to: Vector): void {
  const { frame } = visit.scan;
  const box = createBox(axis, from, to).map((corner) => toPatient(frame, corner)) as Box;
  void outlineLesion(
    visit,
    createVector((i) => (from[i] + to[i]) / 2),
    { box, normal: frame.axes[axis] },
  );
}

export async function paintStroke(visit: Visit, axis: Axis, path: Vector[], erase: boolean): Promise<void> {
  const { frame } = visit.scan;
  const points = path.map((location) => toPatient(frame, location));
  const [lesion, radius_mm, normal] = [visit.selected.value?.name, brushMm.value, frame.axes[axis]];
  if (ensureLesionLayer(visit))
    await submitEdit(visit, { kind: "stroke", lesion, points, radius_mm, erase, normal });
}

/** Delete the selected point. Without one, delete the selected lesion, unless a correction tool is active. */
export function removeSelected(visit: Visit): void {
  const [lesion, from] = [visit.selected.value?.name, selectedPoint.value];
  if (!lesion || pendingCount.value) return;
  if (from) void submitEdit(visit, { kind: "point", lesion, from, to: null });
  else if (tool.value === "inside" || tool.value === "outside") {
    showMessage("Click a point to select it. To delete the whole lesion, use the button in its card.");
  } else void submitEdit(visit, { kind: "delete", lesion });
}

/** Exclude the candidate `lesion` of `find` from the totals, or include it again. */
export function toggleCandidate(visit: Visit, lesion: string): void {
  const excluded = visit.findings.value.set_aside;
  if (!excluded) return;
  void submitEdit(visit, {
    kind: excluded.some(({ name }) => name === lesion) ? "bring-back" : "set-aside",
    lesion,
  });
}

export function toggleOtherReading(visit: Visit): void {
  if (visit.selected.value)
    void submitEdit(visit, { kind: "other-reading", lesion: visit.selected.value.name });
}
