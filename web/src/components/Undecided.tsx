/** The list of undecided regions, with the buttons that decide the selected one. */
import { Check, EyeOff } from "lucide";
import { decideSelected, isUndecidedSelected } from "../decisions.ts";
import { pendingCount } from "../session.ts";
import type { Visit } from "../visit.ts";
import { Icon } from "./Controls.tsx";
import { LesionCard } from "./LesionCard.tsx";

export function Undecided({ visit }: { visit: Visit }) {
  const { lesions, undecided } = visit.findings.value;
  if (!undecided.length) return null;
  const isDisabled = !isUndecidedSelected(visit) || pendingCount.value > 0;
  return (
    <>
      <section class="undecided">
        <h3>{undecided.length} undecided</h3>
        <div class="row">
          <button aria-label="Lesion" disabled={isDisabled} onClick={() => decideSelected(visit, true)}>
            <Icon of={Check} /> Lesion <kbd>L</kbd>
          </button>
          <button
            aria-label="Normal uptake"
            disabled={isDisabled}
            onClick={() => decideSelected(visit, false)}
          >
            <Icon of={EyeOff} /> Normal uptake <kbd>S</kbd>
          </button>
        </div>
      </section>
      {lesions
        .filter(({ name }) => undecided.includes(name))
        .map((lesion) => (
          <LesionCard key={`${visit.scan.id} ${lesion.name}`} visit={visit} lesion={lesion} />
        ))}
      {lesions.length > undecided.length && <h3>Lesions</h3>}
    </>
  );
}
