/** The selected lesion in the displayed visits, the notes on its change, and PERCIST's verdict. */
import { isSelectionMissing } from "../actions.ts";
import { selectAndReveal } from "../navigation.ts";
import { isSaved, submitEdit } from "../session.ts";
import { selectedName } from "../state.ts";
import type { Course, CourseCell } from "../types.ts";
import { shownVisits, visits, type Visit } from "../visit.ts";
import { Flags, Menu } from "./Controls.tsx";

interface Props {
  course: Course;
  visit: Visit;
}

const ANSWERS: Record<string, boolean | null> = { "Not known": null, No: false, Yes: true };
const getShortTitle = (index: number) => visits.value[index].scan.title.split(",")[0];

/** The visit that percentages are counted from has a column even when it is not displayed. */
const getColumnIndices = (since: number) =>
  [...new Set([since, ...shownVisits.value.map(({ index }) => index)])].sort((a, b) => a - b);

function Table({ visits, columns }: { visits: CourseCell[]; columns: number[] }) {
  const cells = columns.map((index) => visits[index]);
  const units = new Map(cells.flatMap(({ numbers }) => numbers).map(({ label, unit }) => [label, unit]));
  return (
    <table>
      <tr>
        <th />
        {columns.map((index) => (
          <th>{getShortTitle(index)}</th>
        ))}
      </tr>
      {[...units].map(([label, unit]) => (
        <tr>
          <th>
            {label} <small>{unit}</small>
          </th>
          {cells
            .map(({ numbers }) => numbers.find((number) => number.label === label))
            .map((number) => (
              <td>
                {number?.value ?? "–"} <b class="change">{number?.change.split(" ")[0]}</b>
                <small title="95% interval">{number?.change.replace(/^\S*/, "")}</small>
              </td>
            ))}
        </tr>
      ))}
    </table>
  );
}

export function CourseTotals({ course, visit }: Props) {
  if (!course.totals) return null;
  return (
    <section class={`course ${isSaved.value ? "" : "stale"}`}>
      <h3>All lesions: change since {getShortTitle(0)}</h3>
      <Table visits={course.totals} columns={getColumnIndices(0)} />
      {course.totals[visit.index].notes.map((note) => (
        <p>{note}</p>
      ))}
    </section>
  );
}

export function CourseTable({ course, visit }: Props) {
  const lesion = course.lesions.find(({ name }) => name === selectedName.value);
  const presentNames = visit.findings.value.lesions.map(({ name }) => name);
  const absent = course.lesions.filter((entry) => !presentNames.includes(entry.name) && entry !== lesion);
  const columns = lesion ? getColumnIndices(lesion.since) : [];
  return (
    <section class={`course ${isSaved.value ? "" : "stale"}`}>
      <h3>
        {lesion
          ? `${lesion.name}: change since ${getShortTitle(lesion.since)}`
          : "Select a lesion to see its change"}
      </h3>
      {lesion && <Table visits={lesion.visits} columns={columns} />}
      {lesion && !visit.selected.value?.notes.length && course.notes.map((note) => <small>{note}</small>)}
      {visit.courseCell.value?.notes.map((note) => (
        <p>{note}</p>
      ))}
      <Flags
        of={columns.flatMap((index) =>
          lesion!.visits[index].warnings
            .filter((text) => index !== visit.index || !visit.selected.value?.flags.includes(text))
            .map((text) => `${getShortTitle(index)}: ${text}`),
        )}
      />
      {isSelectionMissing(visit) && <p class="offer">If you can see it here, click it to outline it.</p>}
      {absent.map(({ name }) => (
        <button onClick={() => selectAndReveal(name)}>{name}: no outline here</button>
      ))}
    </section>
  );
}

export function Percist({ course, visit }: Props) {
  const percist = course.percist[visit.index];
  if (!percist?.verdict && !percist?.foci.length) return null;
  return (
    <section class={`course percist ${isSaved.value ? "" : "stale"}`}>
      <h3>PERCIST</h3>
      {percist.verdict && (
        <>
          <strong>{percist.verdict}</strong>
          <p>{percist.note}</p>
          <label class="row">
            Are there new lesions?
            <Menu
              label="New lesions"
              value={Object.keys(ANSWERS).find((word) => ANSWERS[word] === percist.new_lesions)}
              options={Object.keys(ANSWERS).map((word) => [word, word])}
              onSelect={(word) => submitEdit(visit, { kind: "new-lesions", value: ANSWERS[word] })}
            />
          </label>
        </>
      )}
      {percist.foci.length > 0 && (
        <p>This uptake has no outline. Go to it, and click it if it is a lesion.</p>
      )}
      {percist.foci.map(({ position, is_new, value }) => (
        <div class="row" key={String(position)}>
          <button class="link" onClick={() => ((selectedName.value = null), visit.reveal(position))}>
            {is_new ? "New uptake" : "Uptake"}, {value}
          </button>
          <button onClick={() => submitEdit(visit, { kind: "normal-uptake", point: position })}>
            It is normal
          </button>
        </div>
      ))}
    </section>
  );
}
