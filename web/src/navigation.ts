/** Changes of the view: cursor, slice, zoom and selection. None of them edits the findings. */
import { batch } from "@preact/signals";
import { getJson } from "./api.ts";
import { clamp, createVector, type Axis } from "./geometry.ts";
import { selectedLayer, selectedName, showMessage, zoom } from "./state.ts";
import type { Box, Vector } from "./types.ts";
import { activeVisit, shownViews, StructureView, type Visit } from "./visit.ts";

/** Move the cursor of `visit` to `location`, and those of the other displayed visits by the same offset. */
export function moveCursor(visit: Visit, location: Vector): void {
  const from = visit.cursor.value;
  batch(() => {
    for (const other of shownViews.value)
      other.moveTo(createVector((i) => other.cursor.value[i] + location[i] - from[i]));
  });
}

export function scrollSlices(visit: Visit, axis: Axis, slices: number): void {
  const { shape, spacing_mm } = visit.scan.frame;
  const index = clamp(visit.getSliceIndex(axis) + slices, 0, shape[axis] - 1);
  moveCursor(visit, visit.cursor.value.with(axis, (index + 0.5) * spacing_mm[axis]) as Vector);
}

export function panView(offset: Vector): void {
  batch(() =>
    shownViews.value.forEach(
      ({ centre }) => (centre.value = createVector((i) => centre.value[i] + offset[i])),
    ),
  );
}

/** Zoom all planes by `factor`, keeping the location `anchor` fixed. */
export function zoomBy(visit: Visit, factor: number, anchor = visit.cursor.value): void {
  const next = clamp(zoom.value * factor, 1, 24);
  if (next === 1) return resetView();
  batch(() => {
    panView(createVector((i) => (anchor[i] - visit.centre.value[i]) * (1 - zoom.value / next)));
    zoom.value = next;
  });
}

export function resetView(): void {
  batch(() => {
    zoom.value = 1;
    for (const visit of shownViews.value) visit.centre.value = visit.getFrameCentre();
  });
}

/** Select the lesion or excluded candidate `name`, and move to it or its site in every displayed visit. */
export function selectAndReveal(name: string): void {
  batch(() => {
    selectedName.value = name;
    for (const visit of shownViews.value) {
      if (visit instanceof StructureView) {
        const { parameters, rois } = visit.structures;
        const roi = rois[parameters.lesions.indexOf(activeVisit.value.selected.value?.number ?? 0)];
        if (roi) visit.reveal(roi.centre);
        continue;
      }
      const candidate =
        visit.selected.value ?? visit.findings.value.set_aside?.find((candidate) => candidate.name === name);
      if (candidate) visit.reveal(candidate.centre);
      if (!candidate?.numbers.length) revealSite(visit, name).catch(showMessage);
    }
  });
}

/** Move to the registered site of the lesion `name`, unless the user has moved on meanwhile. */
async function revealSite(visit: Visit, name: string): Promise<void> {
  const cursor = visit.cursor.value;
  const site = await getJson<Vector | null>(`${visit.path}/site`, { lesion: name });
  if (site && selectedName.value === name && visit.cursor.value === cursor) visit.reveal(site);
}

/** Go to the slice on which the selected lesion's longest axial diameter is drawn. */
export async function goToDiameter(visit: Visit): Promise<void> {
  const lesion = visit.selected.value;
  if (!lesion?.numbers.length) return;
  if (visit.getTopLayer().b !== null) selectedLayer.value = lesion.layer;
  const [from, to] = await getJson<Box>(`${visit.path}/diameter`, { lesion: lesion.name });
  visit.reveal(createVector((i) => (from[i] + to[i]) / 2));
}
