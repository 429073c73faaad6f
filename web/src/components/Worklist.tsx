/** The cases of a cohort: the displayed case, the review progress and the verdict. */
import { Check, ChevronLeft, ChevronRight, X } from "lucide";
import { openCase, pendingCount, reviewCase, stepCase } from "../session.ts";
import { worklist } from "../state.ts";
import type { Review } from "../types.ts";
import { Icon, IconButton, Menu } from "./Controls.tsx";

export function WorklistBar() {
  const list = worklist.value;
  if (!list) return null;
  const { cases, current } = list;
  const currentCase = cases[current];
  const countVerdicts = (verdict: Review) => cases.filter((item) => item.review === verdict).length;
  const reviewedCount = countVerdicts("accepted") + countVerdicts("rejected");
  const formatLabel = ({ name, flagged, failed, review }: typeof currentCase) =>
    [name, review ?? (failed ? "failed" : flagged && "flagged")].filter(Boolean).join(" · ");

  const verdict = (value: Review, icon: typeof X, text: string, key: string) => (
    <button
      class={value}
      aria-label={text}
      aria-pressed={currentCase.review === value}
      title={
        currentCase.review === value ? "Take this verdict back" : `${text}, and go to the next case (${key})`
      }
      disabled={pendingCount.value > 0 || (currentCase.failed && value === "accepted")}
      onClick={() => reviewCase(currentCase.review === value ? null : value)}
    >
      <Icon of={icon} /> {text} <kbd>{key}</kbd>
    </button>
  );

  return (
    <section class="worklist">
      <div>
        <IconButton
          icon={ChevronLeft}
          label="Previous case"
          repeats
          disabled={!current}
          onClick={() => stepCase(-1)}
        />
        <Menu
          label="Case"
          value={currentCase.name}
          options={cases.map((item) => [item.name, formatLabel(item)])}
          onSelect={openCase}
        />
        <IconButton
          icon={ChevronRight}
          label="Next case"
          repeats
          disabled={current === cases.length - 1}
          onClick={() => stepCase(1)}
        />
      </div>
      <div>
        {verdict("accepted", Check, "Accept", "Y")}
        {verdict("rejected", X, "Reject", "R")}
      </div>
      <progress max={cases.length} value={reviewedCount} />
      <small>
        Case {current + 1} of {cases.length} · {reviewedCount === cases.length ? "all" : reviewedCount}{" "}
        reviewed
        {countVerdicts("rejected") > 0 && `, ${countVerdicts("rejected")} rejected`}
      </small>
    </section>
  );
}
