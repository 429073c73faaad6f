/** The side panel: the active visit's sources, findings and downloads. */
import { MapPin, MousePointerClick } from "lucide";
import { isSelectionMissing } from "../actions.ts";
import { chooseOption, goBack, submitEdit } from "../session.ts";
import { course, referenceToPlace, screen, showMessage } from "../state.ts";
import { activeVisit, type Visit } from "../visit.ts";
import { Comparisons } from "./Comparisons.tsx";
import { Flags, Icon, IconButton, Numbers } from "./Controls.tsx";
import { CourseTable, CourseTotals, Percist } from "./CourseTable.tsx";
import { Downloads, SaveState } from "./Files.tsx";
import { LesionCard, SetAside } from "./LesionCard.tsx";
import { Planning } from "./Planning.tsx";
import { Undecided } from "./Undecided.tsx";
import { WorklistBar } from "./Worklist.tsx";

function Sources({ visit }: { visit: Visit }) {
  const { can_go_back, choices } = screen.value!;
  return (
    <section class="sources">
      {visit.scan.sources.map((source) => (
        <p>{source}</p>
      ))}
      {can_go_back && (
        <button class="link" onClick={goBack}>
          Choose again
        </button>
      )}
      <Flags of={visit.scan.flags} />
      {choices.map(({ value, title, detail }) => (
        <button class="link" title={detail} onClick={() => chooseOption(value)}>
          {title}
        </button>
      ))}
    </section>
  );
}

function Totals({ visit }: { visit: Visit }) {
  const { lesions, totals, set_aside, reviewed, undecided } = visit.findings.value;
  const count = lesions.filter(({ numbers }) => numbers.length).length - undecided.length;
  if (count < 2 && !set_aside) return null;
  return (
    <section class="totals">
      <div class="row">
        <h3>{count === 1 ? "1 lesion" : count ? `All ${count} lesions` : "No lesions"}</h3>
        {set_aside && !screen.value!.worklist && (
          <label title="The totals then say that a person has looked at every candidate">
            <input
              type="checkbox"
              checked={reviewed}
              onClick={(event) => (
                event.preventDefault(),
                submitEdit(visit, { kind: "reviewed", value: !reviewed })
              )}
            />
            Reviewed
          </label>
        )}
      </div>
      {totals.length > 0 && <Numbers of={totals} />}
      {!visit.selected.value?.notes.length &&
        [...new Set(lesions.flatMap(({ notes }) => notes))].map((note) => <small>{note}</small>)}
    </section>
  );
}

function References({ visit }: { visit: Visit }) {
  const { references } = visit.findings.value;
  if (!references.length) return null;
  return (
    <section class="references">
      <h3>References</h3>
      {references.map(({ name, label, centre, value }) => (
        <div class="entry" key={name}>
          <button
            disabled={!centre}
            title="Go to it. Drag it on the image to move it."
            onClick={() => visit.reveal(centre!)}
          >
            <span class="name">{label}</span>
            {referenceToPlace.value === name ? "click on the image" : value}
          </button>
          <IconButton
            icon={MapPin}
            label={`Place the ${label.toLowerCase()} sphere`}
            onClick={() => (
              (referenceToPlace.value = name),
              showMessage(`Click where the middle of the ${label.toLowerCase()} sphere should be.`)
            )}
          />
        </div>
      ))}
    </section>
  );
}

export function Sidebar() {
  const visit = activeVisit.value;
  const { lesions, set_aside, undecided } = visit.findings.value;
  return (
    <aside class="sidebar">
      <header>
        <h1>{visit.scan.title}</h1>
        <SaveState visit={visit} />
      </header>
      <WorklistBar />
      <div class="scrolls">
        <Sources visit={visit} />
        {course.value && <Percist course={course.value} visit={visit} />}
        {course.value && <CourseTable course={course.value} visit={visit} />}
        {course.value && <CourseTotals course={course.value} visit={visit} />}
        {set_aside && <Totals visit={visit} />}
        {lesions.length === 0 && !set_aside && !isSelectionMissing(visit) && (
          <div class="empty">
            <Icon of={MousePointerClick} />
            <strong>Click a lesion to outline it</strong>
            Scroll with the wheel to find one
            {visit.scan.has_projection && ", or click a bright spot in the MIP"}.
          </div>
        )}
        <Undecided visit={visit} />
        {lesions
          .filter(({ name }) => !undecided.includes(name))
          .map((lesion) => (
            <LesionCard key={`${visit.scan.id} ${lesion.name}`} visit={visit} lesion={lesion} />
          ))}
        {!set_aside && <Totals visit={visit} />}
        <SetAside visit={visit} />
        <References visit={visit} />
        <Comparisons key={visit.scan.id} visit={visit} />
        <Planning key={`planning ${visit.scan.id}`} visit={visit} />
      </div>
      <Downloads visit={visit} />
    </aside>
  );
}
