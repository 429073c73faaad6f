/** The open scans, each with its view state and findings. */
import { computed, signal } from "@preact/signals";
import { getJson } from "./api.ts";
import { clamp, createVector, getExtent, getSliceIndex, toFrame, type Axis } from "./geometry.ts";
import { course, selectedLayer, selectedName, snapshot, zoom } from "./state.ts";
import type {
  Contour,
  CourseCell,
  EditResponse,
  Findings,
  Layer,
  Lesion,
  Range,
  Scan,
  StructureSet,
  Vector,
} from "./types.ts";

/** A distance that the user measured, between two locations in a plane. */
export interface Ruler {
  axis: Axis;
  ends: Vector[];
}

export class Visit {
  readonly scan: Scan;
  readonly index: number;
  readonly path: string;
  /** The intersection of the planes, and the centre of the panes, in frame coordinates. */
  readonly cursor;
  readonly centre;
  /** When the first plane was drawn, on the clock of `performance.now`. */
  drawnAt = Infinity;
  readonly rulers = signal<Ruler[]>([]);
  readonly findings = computed((): Findings => snapshot.value.findings[this.index]);
  readonly selected = computed((): Lesion | undefined =>
    this.findings.value?.lesions.find(({ name }) => name === selectedName.value),
  );
  /** The selected lesion's entry in the course, if there is a course. */
  readonly courseCell = computed(
    (): CourseCell | undefined =>
      course.value?.lesions.find(({ name }) => name === selectedName.value)?.visits[this.index],
  );
  /** The contours that came with the last edit, which save the panes a request. */
  private cachedContours = new Map<string, Contour[]>();

  constructor(scan: Scan, index: number, path = `scans/${scan.id}`) {
    this.scan = scan;
    this.index = index;
    this.path = path;
    this.cursor = signal(toFrame(scan.frame, scan.start));
    this.centre = signal(this.getFrameCentre());
  }

  getFrameCentre = (): Vector => createVector((axis) => getExtent(this.scan.frame)[axis] / 2);
  getSliceIndex = (axis: Axis): number => getSliceIndex(this.scan.frame, axis, this.cursor.value);
  getLayer = (name: string | null) => this.scan.layers.find((layer) => layer.name === name);

  /** Return the displayed layers, bottom first. */
  getShownLayers(): Layer[] {
    const { primary, beneath } = this.scan;
    if (beneath) return [this.getLayer(beneath)!, this.getLayer(primary)!];
    return [this.getLayer(selectedLayer.value) ?? this.getLayer(primary)!];
  }

  getTopLayer = (): Layer => this.getShownLayers().at(-1)!;

  moveTo(location: Vector): void {
    const size = getExtent(this.scan.frame);
    this.cursor.value = createVector((axis) => clamp(location[axis], 0, size[axis]));
  }

  /** Move to a position in the patient, and bring it into view. */
  reveal(position: Vector): void {
    this.moveTo(toFrame(this.scan.frame, position));
    if (zoom.value > 1) this.centre.value = this.cursor.value;
  }

  /** Copy the view state of `old`, which is the same scan before it was reopened. */
  copyViewState(old: Visit): void {
    this.cursor.value = old.cursor.value;
    this.centre.value = old.centre.value;
    this.rulers.value = old.rulers.value;
  }

  /** Cache the contours of an edit's `response`, which are those of the planes `slices` on `layer`. */
  cacheContours({ snapshot, contours }: EditResponse, slices: Vector, layer: string): void {
    const getKey = (axis: number) => `${snapshot.revision} ${axis} ${slices[axis]} ${layer}`;
    this.cachedContours = new Map(contours!.map((plane, axis) => [getKey(axis), plane]));
  }

  async fetchContours(axis: Axis, index: number, layer: string): Promise<Contour[]> {
    const { lesions, set_aside, comparisons } = this.findings.peek();
    if (!lesions.length && !set_aside?.length && !comparisons.length) return [];
    const cached = this.cachedContours.get(`${snapshot.peek().revision} ${axis} ${index} ${layer}`);
    return cached ?? getJson(`${this.path}/contours`, { axis, index, layer });
  }
}

/** The structures of `source` on the image that they were made for. It cannot be edited. */
export class StructureView extends Visit {
  readonly structures: StructureSet;
  override readonly findings = computed((): Findings => ({
    lesions: [],
    set_aside: null,
    undecided: [],
    reviewed: false,
    totals: [],
    references: [],
    comparisons: this.structures.rois,
    alignment: "",
    can_undo: false,
    can_redo: false,
  }));

  constructor(source: Visit, structures: StructureSet, title: string) {
    const scan = { ...source.scan, ...structures.display, title, has_projection: false };
    super(scan, source.index, `${source.path}/structures/${structures.id}`);
    this.structures = structures;
  }
}

export const visits = signal<Visit[]>([]);
/** The visits on screen, and the index of the one that the side panel shows. */
export const shownVisits = signal<Visit[]>([]);
export const activeIndex = signal(0);
export const activeVisit = computed(() => visits.value[activeIndex.value]);

/** The active visit's structures, if this tab's form describes them, and whether they are displayed. */
export const structureView = signal<StructureView | null>(null);
export const showStructures = signal(true);
/** The columns of panes: the visits, or the active one beside its structures. */
export const shownViews = computed(() =>
  showStructures.value && structureView.value?.scan.id === activeVisit.value?.scan.id && structureView.value
    ? [activeVisit.value, structureView.value]
    : shownVisits.value,
);

const windows = signal<Record<string, Range>>({});

export function getWindow(layer: Layer): Range {
  const first = visits.value.flatMap((visit) => visit.scan.layers).find(({ scale }) => scale === layer.scale);
  return windows.value[layer.scale] ?? (first ?? layer).window;
}

export function setWindow(layer: Layer, window: Range): void {
  windows.value = { ...windows.value, [layer.scale]: window };
}
