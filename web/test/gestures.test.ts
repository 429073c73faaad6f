/** Gestures, from pointer locations to the edits that the server receives. */
import { signal } from "@preact/signals";
import assert from "node:assert/strict";
import { beforeEach, mock, test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { removeSelected } from "../src/actions.ts";
import type { Axis } from "../src/geometry.ts";
import { beginGesture, type Draft } from "../src/gestures.ts";
import { pendingCount } from "../src/session.ts";
import { message, selectedName, selectedPoint, snapshot, tool } from "../src/state.ts";
import type { Edit, Findings, Layer, Lesion, Scan, Vector } from "../src/types.ts";
import { Visit } from "../src/visit.ts";
import { AXIAL } from "./fixtures.ts";

const LAYERS = [{ name: "PET", b: null }] as Layer[];
const POINT: Vector = [60, 40, -42];

let edits: Edit[];
let lesion: Lesion;
let visit: Visit;

// The stub server records each edit. It appends the points that it receives, as the real one does.
mock.timers.enable({ apis: ["setTimeout"] });
Object.assign(globalThis, {
  location: { search: "" },
  requestAnimationFrame: () => 0,
  async fetch(url: string, { body }: { body: string }) {
    if (!url.includes("/edit")) return new Response();
    const { edit } = JSON.parse(body);
    edits.push(edit);
    if (edit.kind === "inside") lesion.points.push({ kind: edit.kind, position: edit.point });
    return Response.json({ snapshot: snapshot.value, selected: null, contours: [] });
  },
});

beforeEach(() => {
  lesion = {
    name: "tumour",
    numbers: [{}],
    box: [
      [30, 20, -42],
      [70, 60, -42],
    ],
    points: [
      { kind: "click", position: [50, 40, -42] },
      { kind: "outside", position: POINT },
    ],
  } as Lesion;
  snapshot.value = { revision: 0, findings: [{ lesions: [lesion], references: [] } as unknown as Findings] };
  visit = new Visit({ frame: AXIAL, start: POINT, layers: LAYERS, primary: "PET" } as Scan, 0);
  [edits, tool.value, selectedName.value, selectedPoint.value, message.value] = [
    [],
    "outline",
    "tumour",
    null,
    null,
  ];
});

async function waitForEdits(): Promise<void> {
  do await setImmediate();
  while (pendingCount.value);
}

/** Press at the first of `path` on an element with the attributes `dataset`, and release at the last. */
async function perform(axis: Axis, path: Vector[], dataset = {}, modifiers = {}): Promise<void> {
  const event = { button: 0, target: { dataset }, ...modifiers } as unknown as PointerEvent;
  const gesture = beginGesture(visit, axis, path[0], event, signal<Draft>(null));
  for (const location of path.slice(1)) gesture.drag?.(location, event);
  gesture.release?.(path.at(-1)!, path.length > 1);
  await waitForEdits();
}

async function pressDelete(): Promise<void> {
  removeSelected(visit);
  await waitForEdits();
}

test("a click outlines, adds with Shift and removes with Alt", async () => {
  for (const modifiers of [{}, { shiftKey: true }, { altKey: true }])
    await perform(0, [[42, 20, 30]], {}, modifiers);
  assert.deepEqual(
    edits,
    ["new", "inside", "outside"].map((kind) => ({ kind, lesion: "tumour", point: [30, 20, -42] })),
  );
});

test("a drag draws a box with the plane's normal", async () => {
  await perform(0, [
    [42, 60, 70],
    [42, 20, 30],
  ]);
  const box = [
    [30, 20, -42],
    [70, 60, -42],
  ];
  assert.deepEqual(edits, [{ kind: "new", lesion: "tumour", point: [50, 40, -42], box, normal: [0, 0, -1] }]);
});

test("vertical drift in the coronal plane leaves an axial box open", async () => {
  await perform(
    1,
    [
      [42, 40, 70],
      [47, 40, 85],
    ],
    { sides: "[null,1]", lesion: "tumour" },
  );
  const box = [
    [30, 20, -42],
    [85, 60, -42],
  ];
  assert.deepEqual(edits, [{ kind: "box", lesion: "tumour", box, point: [70, 40, -42], normal: [0, 1, 0] }]);
});

for (const name of ["outline", "inside", "outside"] as const) {
  test(`with the tool ${name}, Delete removes a clicked point`, async () => {
    tool.value = name;
    await perform(0, [[42, 40, 60]], { point: "1", lesion: "tumour" });
    await pressDelete();
    assert.deepEqual(edits, [{ kind: "point", lesion: "tumour", from: POINT, to: null }]);
  });
}

test("Delete removes the point that Add has just placed, and then never the lesion", async () => {
  tool.value = "inside";
  await perform(0, [[42, 20, 30]]);
  await pressDelete();
  await pressDelete();
  assert.deepEqual(edits.slice(1), [{ kind: "point", lesion: "tumour", from: [30, 20, -42], to: null }]);
  assert.match(message.value!, /Click a point/);
});

test("with Outline and no point selected, Delete removes the lesion", async () => {
  await pressDelete();
  assert.deepEqual(edits, [{ kind: "delete", lesion: "tumour" }]);
});

test("a dragged point moves by the pointer's offset", async () => {
  await perform(
    0,
    [
      [42, 41, 61],
      [42, 46, 71],
    ],
    { point: "1", lesion: "tumour" },
  );
  assert.deepEqual(edits, [{ kind: "point", lesion: "tumour", from: POINT, to: [70, 45, -42] }]);
});

test("a stroke skips tiny moves, and Alt makes the brush erase", async () => {
  tool.value = "brush";
  await perform(
    0,
    [
      [42, 20, 30],
      [42, 20, 30.5],
      [42, 20, 40],
    ],
    {},
    { altKey: true },
  );
  const points = [
    [30, 20, -42],
    [40, 20, -42],
  ];
  assert.deepEqual(edits, [
    { kind: "stroke", lesion: "tumour", points, radius_mm: 5, erase: true, normal: [0, 0, -1] },
  ]);
});

test("a ruler is added by a drag and removed by a click, without an edit", async () => {
  tool.value = "ruler";
  await perform(0, [
    [42, 20, 30],
    [42, 50, 70],
  ]);
  assert.equal(visit.rulers.value.length, 1);
  await perform(0, [[42, 35, 50]], { ruler: "0" });
  assert.deepEqual([visit.rulers.value, edits], [[], []]);
});
