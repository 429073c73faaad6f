/** Synchronises the page with the server: the open scans, the pending edits and the save state. */
import { batch, computed, signal } from "@preact/signals";
import { getJson, postJson, sendRequest, ServerError } from "./api.ts";
import { createVector } from "./geometry.ts";
import { selectAndReveal } from "./navigation.ts";
import * as state from "./state.ts";
import type { Ambiguity, Edit, EditResponse, Review, Saved, Screen, Snapshot } from "./types.ts";
import { activeIndex, activeVisit, shownVisits, Visit, visits } from "./visit.ts";

const POLL_INTERVAL_MS = 2000;
const MIN_VIEWING_MS = 500;

/** The number of mutating requests that have no response yet. */
export const pendingCount = signal(0);
export const saveError = signal<string | null>(null);
export const isSaved = computed(
  () => !pendingCount.value && state.savedState.value?.snapshot.revision === state.snapshot.value.revision,
);

let queue: Promise<unknown> = Promise.resolve();
let isPolling = false;

/** Run `send` after all earlier mutating requests of any visit. Resolves to whether it succeeded. */
function enqueue(send: () => Promise<void>): Promise<boolean> {
  pendingCount.value++;
  const done = queue
    .then(send)
    .then(
      () => true,
      (error) => recoverFromError(error).then(() => false),
    )
    .finally(() => pendingCount.value--);
  return (queue = done);
}

function applyEditResponse({ snapshot, selected }: EditResponse): void {
  batch(() => {
    applySnapshot(snapshot);
    state.selectedPoint.value = null;
    if (selected) state.selectedName.value = selected;
  });
  void pollSavedState();
}

/**
 * Send `edit`, made on the displayed layer of `visit`. Resolves to whether it was applied. If the position of
 * its outline does not decide which lesion that is, the user is asked, and it is sent again with the answer.
 */
export async function submitEdit(visit: Visit, edit: Edit, identity?: string): Promise<boolean> {
  const layer = visit.getTopLayer().name;
  let ambiguity: Ambiguity | undefined;
  const isSent = await enqueue(async () => {
    const [{ revision }, slices] = [state.snapshot.value, createVector(visit.getSliceIndex)];
    const body = { revision, edit: { ...edit, identity }, selected: state.selectedName.value, layer, slices };
    const response = await postJson<EditResponse | Ambiguity>(`${visit.path}/edit`, body);
    if ("candidates" in response) return void (ambiguity = response);
    visit.cacheContours(response, slices, layer);
    applyEditResponse(response);
  });
  if (!ambiguity) return isSent;
  const answer = await new Promise<string | undefined>((resolve) => {
    state.identityQuestion.value = { ...ambiguity!, resolve };
  });
  state.identityQuestion.value = null;
  return answer !== undefined && submitEdit(visit, edit, answer);
}

/** Let the server start on an `edit` that is about to be submitted. Errors are reported on submission. */
export function precomputeEdit(visit: Visit, edit: Edit): void {
  const body = JSON.stringify({ edit, layer: visit.getTopLayer().name });
  if (!pendingCount.value) sendRequest(`${visit.path}/prepare`, {}, body).catch(() => {});
}

/** Add the outlines of `file` as comparisons. For several structures, resolves to their `roi`s and names. */
export async function uploadComparison(visit: Visit, file: File, roi = ""): Promise<[string, string][]> {
  let structures: [string, string][] = [];
  await enqueue(async () => {
    const response = await (
      await sendRequest(`${visit.path}/compare`, { name: file.name, roi }, file)
    ).json();
    applyEditResponse(response);
    structures = response.structures;
    if (!structures.length) visit.reveal(visit.findings.value.comparisons.at(-1)!.centre);
  });
  return structures;
}

function applySnapshot(snapshot: Snapshot): void {
  if (snapshot.revision > state.snapshot.value.revision) state.snapshot.value = snapshot;
}

const isOutdated = (error: unknown) => error instanceof ServerError && error.status === 409;

async function recoverFromError(error: unknown): Promise<void> {
  state.showMessage(error);
  if (isOutdated(error)) await getJson<Screen>("screen").then(applyScreen, state.showMessage);
}

/**
 * Wait until the latest revision is on disk, and apply changes made by lesion tracking, another tab or another
 * program. One request waits at a time: a browser has few connections.
 */
export async function pollSavedState(): Promise<void> {
  if (isPolling) return;
  isPolling = true;
  let visit;
  while ((visit = visits.value[0])) {
    const response = await getJson<Saved>(`${visit.path}/saved`).catch((error: Error) => error);
    if (visit !== visits.value[0]) continue;
    if (isOutdated(response)) {
      await (pendingCount.value ? queue : recoverFromError(response));
      if (visit !== visits.value[0]) continue;
    }
    if (response instanceof Error) {
      if (!isSaved.value || (response as ServerError).status) saveError.value = response.message;
      break;
    }
    batch(() => {
      if (JSON.stringify(response) !== JSON.stringify(state.savedState.value))
        state.savedState.value = response;
      saveError.value = null;
      if (!pendingCount.value) applySnapshot(response.snapshot);
    });
    if (pendingCount.value) await queue;
    else if (isSaved.value) break;
  }
  isPolling = false;
}

/** Display the screen `next`. A scan that was already displayed keeps its column and its view state. */
function applyScreen(next: Screen): void {
  const previousVisits = visits.value;
  const scans = next.kind === "scans" ? next.scans : [];
  const nextVisits = scans.map((scan, index) =>
    previousVisits[index]?.scan.id === scan.id ? previousVisits[index] : new Visit(scan, index),
  );
  const initialIndex = next.kind === "scans" ? next.active : 0;
  const findSuccessor = (old?: Visit) =>
    nextVisits.find(({ scan }) => scan.fingerprint === old?.scan.fingerprint);
  const retained = shownVisits.value.flatMap((old) => findSuccessor(old) ?? []);
  const isSame =
    next.worklist?.current === state.worklist.value?.current &&
    retained.length > 0 &&
    retained.length === Math.min(nextVisits.length, 2);
  batch(() => {
    if (next.kind === "scans") state.snapshot.value = next.snapshot;
    if (nextVisits[0] !== previousVisits[0]) state.savedState.value = saveError.value = null;
    for (const old of isSame ? previousVisits : []) findSuccessor(old)?.copyViewState(old);
    activeIndex.value = isSame ? findSuccessor(activeVisit.value)!.index : initialIndex;
    shownVisits.value = isSame
      ? retained
      : nextVisits.length > 1
        ? [nextVisits[0], nextVisits.at(initialIndex || -1)!]
        : nextVisits;
    visits.value = nextVisits;
    state.screen.value = next;
    if (!isSame && nextVisits[0] !== previousVisits[0]) {
      state.zoom.value = Math.max(1, ...scans.map(({ zoom }) => zoom));
      for (const visit of nextVisits) visit.reveal(visit.scan.start);
      if (state.enlargedPane.value === 3) state.enlargedPane.value = null;
      state.selectedName.value = state.referenceToPlace.value = null;
      if (next.kind === "scans" && next.selected) selectAndReveal(next.selected);
    }
  });
  void pollSavedState();
}

const navigate = (path: string, body: () => object) =>
  enqueue(async () => applyScreen(await postJson<Screen>(path, body())));

/** Answer the question on the page. */
export const chooseOption = (value: string) => navigate("choose", () => ({ value }));
/** Revert the last answer. */
export const goBack = () => navigate("back", () => ({}));
/** Open a case of the worklist. */
export const openCase = (name: string) => navigate("case", () => ({ name }));

/** Open the case at `offset` from the displayed one. */
export function stepCase(offset: number): void {
  const list = state.worklist.value;
  const next = list?.cases[list.current + offset];
  if (next && !pendingCount.value) void openCase(next.name);
}

let verdictAnsweredAt = -Infinity;

/**
 * Record `verdict` for the displayed case and open the next. Null clears the verdict. A verdict is ignored
 * until the case has been visible for `MIN_VIEWING_MS`, so that a double tap cannot judge an unseen case.
 */
export async function reviewCase(verdict: Review | null): Promise<void> {
  const list = state.worklist.value;
  const shownAt = Math.max(verdictAnsweredAt, activeVisit.value?.drawnAt ?? -Infinity);
  if (!list || (verdict && performance.now() - shownAt < MIN_VIEWING_MS)) return;
  verdictAnsweredAt = Infinity;
  await navigate("review", () => ({ name: list.cases[list.current].name, verdict }));
  verdictAnsweredAt = performance.now();
}

export function startSession(): void {
  getJson<Screen>("screen").then(applyScreen, state.showMessage);
  setInterval(() => document.hidden || saveError.value || pollSavedState(), POLL_INTERVAL_MS);
  addEventListener("beforeunload", (event) => {
    if (pendingCount.value || saveError.value) event.preventDefault();
  });
}
