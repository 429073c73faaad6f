/** Deciding the regions that `find` could not classify. Each decision selects the next such region. */
import { selectAndReveal } from "./navigation.ts";
import { pendingCount, submitEdit } from "./session.ts";
import { selectedName } from "./state.ts";
import type { Visit } from "./visit.ts";

/** Return whether the selected region of `visit` is undecided. */
export const isUndecidedSelected = (visit: Visit): boolean =>
  visit.findings.value.undecided.includes(selectedName.value!);

/** Decide the selected region of `visit` as a lesion or as normal uptake, if it is undecided. */
export async function decideSelected(visit: Visit, isLesion: boolean): Promise<void> {
  if (!isUndecidedSelected(visit) || pendingCount.value) return;
  const kind = isLesion ? "bring-back" : "set-aside";
  if (!(await submitEdit(visit, { kind, lesion: selectedName.value! }))) return;
  const [next] = visit.findings.value.undecided;
  if (next) selectAndReveal(next);
}
