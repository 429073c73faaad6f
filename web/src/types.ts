/** The server's JSON types. `viewer/serialisers.py` and `viewer/edits.py` produce and read them. */

export type Vector = [number, number, number];
export type Range = [number, number];
export type Box = [Vector, Vector];

/** The scan's grid, turned so that its axes run down, back and to the patient's left. Positions are LPS mm. */
export interface Frame {
  shape: Vector;
  spacing_mm: Vector;
  origin: Vector;
  axes: [Vector, Vector, Vector];
}

/** One image of a scan. Visits share the window of layers with the same `scale`. */
export interface Layer {
  name: string;
  /** Distinguishes it from a layer of the same name in another visit, such as an ADC map from other b-values. */
  caption: string;
  scale: string;
  unit: string;
  b: number | null;
  window: Range;
  presets: Record<string, Range>;
}

export interface Quantity {
  label: string;
  value: string;
  unit: string;
}

export interface Setting {
  name: string;
  value: number | boolean | string | null;
  help: string;
}

export interface Point {
  kind: "click" | "inside" | "outside";
  position: Vector;
}

/** What the list and the projection show of a lesion or of a candidate that is set aside. */
export interface Candidate {
  name: string;
  number: number;
  centre: Vector;
  /** The diameter of a sphere of the same volume. */
  diameter_mm: number;
  /** Empty where a click found nothing. */
  numbers: Quantity[];
}

export interface Lesion extends Candidate {
  colour: string;
  method: string;
  methods: string[];
  settings: Setting[];
  layer: string;
  tightness: number;
  points: Point[];
  box: Box | null;
  flags: string[];
  /** Caveats that are displayed with its numbers. */
  notes: string[];
  /** Whether the other reading of its click is taken. Null if the method has none. */
  other_reading: boolean | null;
}

/** An outline from another method or a file, shown dashed and never saved. */
export interface Comparison {
  name: string;
  /** The file, or the lesion that the method was run on. */
  source: string;
  colour: string;
  centre: Vector;
  numbers: Quantity[];
  scores: { against: string; dice: string }[];
}

/** A sphere of normal tissue, such as PERCIST's in the liver. It has no centre until it is placed. */
export interface Reference {
  name: string;
  label: string;
  centre: Vector | null;
  diameter_mm: number;
  value: string;
}

/** All that edits can change in one scan. */
export interface Findings {
  lesions: Lesion[];
  /** Null unless the lesions are the candidates of `find`. */
  set_aside: (Candidate & { reason: string })[] | null;
  /** The names of the lesions that may be normal uptake, in the order of review. */
  undecided: string[];
  reviewed: boolean;
  totals: Quantity[];
  references: Reference[];
  comparisons: Comparison[];
  /** Changes when the PET is moved onto the CT, so that its planes are fetched again. */
  alignment: string;
  can_undo: boolean;
  can_redo: boolean;
}

/** The findings in every open scan, at one moment. */
export interface Snapshot {
  revision: number;
  findings: Findings[];
}

export interface Download {
  name: string;
  label: string;
}

export interface Scan {
  /** Never used again for another scan, so a page that is out of date cannot edit the wrong one. */
  id: number;
  fingerprint: string;
  title: string;
  /** The series or file of each image, with its date. */
  sources: string[];
  frame: Frame;
  layers: Layer[];
  /** The layer that lesions are segmented on, and the background layer of a fused view. */
  primary: string;
  beneath: string | null;
  has_projection: boolean;
  /** The projection's own window, if the primary layer's is unsuitable. */
  projection_window: Range | null;
  /** The initial position and zoom. */
  start: Vector;
  zoom: number;
  methods: Record<string, string>;
  downloads: Download[];
  flags: string[];
}

/** One lesion at one visit. */
export interface CourseCell {
  numbers: (Quantity & { change: string })[];
  notes: string[];
  warnings: string[];
}

/** A later visit's verdict, and for any visit the uptake that has no outline and is not known to be normal. */
export interface Percist {
  verdict: string | null;
  note: string | null;
  new_lesions: boolean | null;
  foci: { position: Vector; is_new: boolean; value: string }[];
}

/** The change across visits. `since` is the visit that a lesion's percentages are counted from. */
export interface Course {
  lesions: { name: string; since: number; visits: CourseCell[] }[];
  totals: CourseCell[] | null;
  /** Caveats that are displayed with the numbers. */
  notes: string[];
  percist: (Percist | null)[];
  downloads: Download[];
}

/** The lesions' numbers, and each margin's name and size. */
export interface PlanParameters {
  lesions: number[];
  margins: [string, string][];
}

/** Radiotherapy structures. `id` is in the path of each request for them, and `source` is a structure's type. */
export interface StructureSet {
  id: string;
  parameters: PlanParameters;
  directory: string;
  display: Pick<Scan, "frame" | "layers" | "primary" | "beneath">;
  rois: Comparison[];
  notes: string[];
  picture: string;
  files: string[];
}

/** The options of `view`, and the latest structures if they were made from the present outlines. */
export interface Plan {
  onto: string | null;
  add_to: string | null;
  to: string | null;
  made: StructureSet | null;
}

export type Review = "accepted" | "rejected";

export interface Worklist {
  cases: { name: string; flagged: boolean; failed: boolean; review: Review | null }[];
  current: number;
}

/** A snapshot that is on disk, and the data derived from it. The lists have an entry for each scan. */
export interface Saved {
  snapshot: Snapshot;
  directories: (string | null)[];
  commands: (string | null)[];
  course: Course | null;
  worklist: Worklist | null;
}

export interface Choice {
  value: string;
  title: string;
  detail: string;
}

/** `choices` are the answers to a question or, beside open scans, the ways to open others. */
export type Screen = { choices: Choice[]; can_go_back: boolean; worklist: Worklist | null } & (
  | { kind: "question"; heading: string; text: string }
  | { kind: "scans"; scans: Scan[]; snapshot: Snapshot; active: number; selected: string | null }
);

/** An SVG path in the millimetres of a plane: of a lesion by name, or of a comparison by index. */
export type Contour = { path: string } & ({ lesion: string } | { comparison: number });

/** A drawn correction names the selected lesion, and the server gives it to the one that it was drawn at. */
export type Edit =
  | { kind: "new"; point: Vector; box?: Box; normal?: Vector; lesion?: string }
  | { kind: "new" | "inside" | "outside"; lesion?: string; point: Vector }
  | { kind: "stroke"; lesion?: string; points: Vector[]; radius_mm: number; erase: boolean; normal: Vector }
  | { kind: "point"; lesion: string; from: Vector; to: Vector | null }
  | { kind: "box"; lesion: string; box: Box | null; point?: Vector; normal?: Vector }
  | { kind: "tightness"; lesion: string; value: number; gesture: number }
  | { kind: "method" | "rename" | "compare" | "identify"; lesion: string; value: string }
  | { kind: "setting"; lesion: string; name: string; value: string | boolean }
  | { kind: "delete" | "other-reading" | "set-aside" | "bring-back"; lesion: string }
  | { kind: "normal-uptake"; point: Vector }
  | { kind: "reference"; name: string; point: Vector }
  | { kind: "new-lesions" | "reviewed"; value: boolean | null }
  | { kind: "uncompare"; index: number }
  | { kind: "undo" | "redo" };

/** The response to an edit that was not applied: its outline may be one of these lesions, or a new one. */
export interface Ambiguity {
  candidates: { name: string; distance_mm: number | null }[];
}

/** The response to an edit: the lesion to select, if that changes, and the displayed planes' contours. */
export interface EditResponse {
  snapshot: Snapshot;
  selected: string | null;
  contours?: Contour[][];
}
