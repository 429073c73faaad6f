/** Keyboard shortcuts. The help dialog is built from the same tables. */
import {
  Brush,
  CircleMinus,
  CirclePlus,
  Crosshair,
  Eraser,
  MousePointerClick,
  Ruler,
  type IconNode,
} from "lucide";
import { removeSelected, toggleCandidate, toggleOtherReading } from "./actions.ts";
import { decideSelected, isUndecidedSelected } from "./decisions.ts";
import { clamp } from "./geometry.ts";
import { goToDiameter, resetView, scrollSlices, selectAndReveal, zoomBy } from "./navigation.ts";
import { reviewCase, stepCase, submitEdit } from "./session.ts";
import * as state from "./state.ts";
import { activeVisit, getWindow, setWindow, type Visit } from "./visit.ts";

export const TOOLS: { tool: state.Tool; label: string; key: string; icon: IconNode; hint: string }[] = [
  {
    tool: "outline",
    label: "Outline",
    key: "o",
    icon: MousePointerClick,
    hint: "Click a lesion, or drag a box around it.",
  },
  { tool: "inside", label: "Add", key: "a", icon: CirclePlus, hint: "Click a part that the outline missed." },
  { tool: "outside", label: "Remove", key: "x", icon: CircleMinus, hint: "Click a part that is not lesion." },
  { tool: "brush", label: "Brush", key: "b", icon: Brush, hint: "Paint to add to this slice." },
  { tool: "erase", label: "Erase", key: "e", icon: Eraser, hint: "Paint to remove from this slice." },
  {
    tool: "ruler",
    label: "Ruler",
    key: "m",
    icon: Ruler,
    hint: "Drag to measure. Click a ruler to remove it.",
  },
  {
    tool: "navigate",
    label: "Locate",
    key: "v",
    icon: Crosshair,
    hint: "Click or drag to move the other planes.",
  },
];

/** Return the item at `offset` from `current`, wrapping around. */
const cycleItem = <T>(items: T[], current: T, offset = 1) =>
  items.at((items.indexOf(current) + offset) % items.length)!;

function selectNextLayer(visit: Visit, offset: number): void {
  if (!visit.scan.beneath)
    state.selectedLayer.value = cycleItem(visit.scan.layers, visit.getTopLayer(), offset).name;
}

function selectNextPreset(visit: Visit): void {
  const [layer] = visit.getShownLayers();
  const presets = Object.values(layer.presets);
  const current = presets.find((preset) => String(preset) === String(getWindow(layer)));
  setWindow(layer, cycleItem(presets, current!));
}

function selectNextLesion(visit: Visit): void {
  const { lesions } = visit.findings.value;
  if (lesions.length) selectAndReveal(cycleItem(lesions, visit.selected.value!).name);
}

function cancelAction(visit: Visit): void {
  state.referenceToPlace.value = state.selectedPoint.value = state.message.value = null;
  if (state.tool.value === "ruler") visit.rulers.value = [];
}

const resizeBrush = (offset: number) => (state.brushMm.value = clamp(state.brushMm.value + offset, 1, 30));

interface Shortcut {
  keys: string[];
  label: string;
  description: string;
  /** Whether it acts again while the key is held down. */
  repeats?: boolean;
  /** `keyIndex` is the index of the pressed key in `keys`. */
  run(visit: Visit, keyIndex: number): unknown;
}

export const SHORTCUTS: Shortcut[] = [
  {
    keys: ["arrowup", "arrowdown"],
    label: "↑ ↓",
    description: "Previous or next slice",
    repeats: true,
    run: (visit, down) => scrollSlices(visit, state.lastAxis.value, down ? 1 : -1),
  },
  {
    keys: ["pageup", "pagedown"],
    label: "PgUp PgDn",
    description: "Ten slices",
    repeats: true,
    run: (visit, down) => scrollSlices(visit, state.lastAxis.value, down ? 10 : -10),
  },
  {
    keys: ["arrowleft", "arrowright"],
    label: "← →",
    description: "Previous or next b-value",
    run: (visit, next) => selectNextLayer(visit, next ? 1 : -1),
  },
  {
    keys: ["-", "+", "="],
    label: "+ −",
    description: "Zoom",
    repeats: true,
    run: (visit, isZoomIn) => zoomBy(visit, isZoomIn ? 1.4 : 1 / 1.4),
  },
  { keys: ["0"], label: "0", description: "Fit the image", run: resetView },
  {
    keys: ["f"],
    label: "F",
    description: "Enlarge the plane",
    run: () => (state.enlargedPane.value = state.enlargedPane.value === null ? state.lastAxis.value : null),
  },
  { keys: ["w"], label: "W", description: "Next window preset", run: selectNextPreset },
  {
    keys: ["h"],
    label: "H",
    description: "Hide or show outlines",
    run: () => (state.showOutlines.value = !state.showOutlines.value),
  },
  {
    keys: ["[", "]"],
    label: "[ ]",
    description: "Brush size",
    repeats: true,
    run: (_, larger) => resizeBrush(larger ? 1 : -1),
  },
  { keys: ["n"], label: "N", description: "Next lesion", run: selectNextLesion },
  {
    keys: ["t"],
    label: "T",
    description: "Turn the MIP",
    run: () => (state.isRotating.value = !state.isRotating.value),
  },
  {
    keys: ["d"],
    label: "D",
    description: "Go to the longest diameter",
    run: (visit) => goToDiameter(visit).catch(state.showMessage),
  },
  { keys: ["p"], label: "P", description: "The part, or the whole", run: toggleOtherReading },
  {
    keys: ["s"],
    label: "S",
    description: "Set aside, or bring back",
    run: (visit) =>
      isUndecidedSelected(visit)
        ? decideSelected(visit, false)
        : state.selectedName.value && toggleCandidate(visit, state.selectedName.value),
  },
  {
    keys: ["l"],
    label: "L",
    description: "Keep an undecided region as a lesion",
    run: (visit) => decideSelected(visit, true),
  },
  { keys: ["delete"], label: "Delete", description: "Delete the point or lesion", run: removeSelected },
  { keys: ["escape"], label: "Esc", description: "Cancel", run: cancelAction },
  {
    keys: ["ctrl+z"],
    label: "Ctrl Z",
    description: "Undo",
    repeats: true,
    run: (visit) => submitEdit(visit, { kind: "undo" }),
  },
  {
    keys: ["ctrl+shift+z", "ctrl+y"],
    label: "Ctrl Shift Z",
    description: "Redo",
    repeats: true,
    run: (visit) => submitEdit(visit, { kind: "redo" }),
  },
  {
    keys: ["?"],
    label: "?",
    description: "This sheet",
    run: () => (state.showHelp.value = !state.showHelp.value),
  },
];

/** These also work on a case that has no scan to show. */
export const WORKLIST_SHORTCUTS: Shortcut[] = [
  { keys: ["y"], label: "Y", description: "Accept the case", run: () => reviewCase("accepted") },
  { keys: ["r"], label: "R", description: "Reject the case", run: () => reviewCase("rejected") },
  {
    keys: [",", "."],
    label: ", .",
    description: "Previous or next case",
    run: (_, next) => stepCase(next ? 1 : -1),
  },
];

/** Whether the focus was last moved with Tab. Only then does a menu or slider receive its navigation keys. */
let isTabFocus = false;

function onKey(event: KeyboardEvent): void {
  const target = event.target as HTMLElement;
  isTabFocus ||= event.key === "Tab";
  if (event.key === "Tab" || target.matches("input:not([type=range], [type=checkbox])")) return;
  if (target.closest("dialog") && event.key !== "?") return;
  if (target.matches("select, input")) {
    if (isTabFocus && /^(Arrow|Page|Home|End|Enter|Alt| )/.test(event.key)) return;
    target.blur();
    if (!event.ctrlKey && !event.metaKey) event.preventDefault();
  }
  // AltGr, which types the brackets on many keyboards, also reports Ctrl.
  const control = (event.ctrlKey && !event.altKey) || event.metaKey;
  const key = (control ? (event.shiftKey ? "ctrl+shift+" : "ctrl+") : "") + event.key.toLowerCase();
  const toolEntry = TOOLS.find((entry) => entry.key === key);
  const shortcuts = [...(activeVisit.value ? SHORTCUTS : []), ...WORKLIST_SHORTCUTS];
  const shortcut = shortcuts.find(({ keys }) => keys.includes(key));
  if (toolEntry) selectTool(toolEntry.tool);
  if (shortcut?.repeats || !event.repeat) shortcut?.run(activeVisit.value, shortcut.keys.indexOf(key));
  if (toolEntry || shortcut) event.preventDefault();
}

export function selectTool(tool: state.Tool): void {
  state.tool.value = tool;
  state.referenceToPlace.value = null;
}

const DOUBLE_CLICK_MS = 500;

/**
 * Listen to the keyboard, and drop the second half of a double click on a button: by then another button, or
 * an image, may lie under the pointer. Buttons marked `data-repeats` take every click.
 */
export function addInputListeners(): void {
  let last: MouseEvent | undefined;
  const onPress = (event: MouseEvent) => {
    const button = (event.target as Element).closest("button, [role=button]");
    const isSecond =
      last &&
      event.timeStamp - last.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(event.x - last.x, event.y - last.y) < 5;
    if (event.type === "pointerdown") isTabFocus = false;
    if (button?.hasAttribute("data-repeats")) return;
    if (button ? event.detail > 1 : isSecond) event.stopPropagation();
    else if (button && event.type === "click") last = event;
  };
  addEventListener("pointerdown", onPress, true);
  addEventListener("click", onPress, true);
  addEventListener("keydown", onKey);
}
