/** The state that all visits share: the findings, the tool, the display and messages. */
import { computed, signal } from "@preact/signals";
import type { Axis } from "./geometry.ts";
import type { Ambiguity, Saved, Screen, Snapshot, Vector } from "./types.ts";

export type Tool = "outline" | "inside" | "outside" | "brush" | "erase" | "ruler" | "navigate";

export const screen = signal<Screen | null>(null);
export const snapshot = signal<Snapshot>({ revision: 0, findings: [] });
export const savedState = signal<Saved | null>(null);
export const course = computed(() => savedState.value?.course ?? null);
export const worklist = computed(() => (savedState.value ?? screen.value)?.worklist ?? null);

export const tool = signal<Tool>("outline");
/** The reference sphere that the next click places, if any. */
export const referenceToPlace = signal<string | null>(null);
export const brushMm = signal(5);
export const opacity = signal(0.5);
export const zoom = signal(1);
export const showOutlines = signal(true);
export const showHelp = signal(false);
export const isRotating = signal(false);
/** The plane that fills the page, if any. The projection is 3. */
export const enlargedPane = signal<number | null>(null);
/** The plane that the pointer was last in. */
export const lastAxis = signal<Axis>(0);

/** The name of the lesion being corrected. Across visits, one lesion keeps one name. */
export const selectedName = signal<string | null>(null);
/** The point of that lesion which was clicked last. Delete then removes it, and not the lesion. */
export const selectedPoint = signal<Vector | null>(null);
selectedName.subscribe(() => (selectedPoint.value = null));
/** The name of the displayed layer, if the user has selected one. */
export const selectedLayer = signal<string | null>(null);

/** The open question about an outline. Its answer is a name, "" for a new lesion, or undefined to cancel. */
export const identityQuestion = signal<(Ambiguity & { resolve(identity?: string): void }) | null>(null);

export const message = signal<string | null>(null);
let messageTimer: ReturnType<typeof setTimeout> | undefined;

/** Show `content`, a hint or an error, for 8 seconds. */
export function showMessage(content: unknown): void {
  message.value = content instanceof Error ? content.message : String(content);
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => (message.value = null), 8000);
}
