/** The list of lesions. The selected one shows its numbers and controls. */
import { EyeOff, Ruler, Shapes, Trash2, TriangleAlert, Undo2, X } from "lucide";
import { useEffect, useRef, useState } from "preact/hooks";
import { toggleCandidate, toggleOtherReading } from "../actions.ts";
import { goToDiameter, selectAndReveal } from "../navigation.ts";
import { pendingCount, submitEdit } from "../session.ts";
import { course, selectedName, selectedPoint, showMessage } from "../state.ts";
import type { Candidate, Edit, Lesion, Vector } from "../types.ts";
import type { Visit } from "../visit.ts";
import { Flags, Icon, IconButton, Menu, Numbers, TextField } from "./Controls.tsx";
import { IdentityMenu } from "./Identity.tsx";
import { Settings } from "./Settings.tsx";

interface Props {
  visit: Visit;
  lesion: Lesion;
}

const POINT_NAMES = { click: "Click", inside: "Add", outside: "Remove" };

const formatSummary = ({ numbers: [first] }: Candidate) =>
  first ? `${first.value} ${first.unit}` : "no lesion";

/** The outline follows the slider as fast as the server answers. Each drag of it is one step to undo. */
function Tightness({ visit, lesion }: Props) {
  const [draggedValue, setDraggedValue] = useState<number | null>(null);
  const gesture = useRef(Math.random());
  const submitTightness = (value: number) =>
    submitEdit(visit, { kind: "tightness", lesion: lesion.name, value, gesture: gesture.current });
  return (
    <label class="tightness">
      Looser
      <input
        type="range"
        aria-label="Tightness"
        min="-1"
        max="1"
        step="0.05"
        value={draggedValue ?? lesion.tightness}
        onInput={({ currentTarget: { valueAsNumber } }) => {
          setDraggedValue(valueAsNumber);
          if (!pendingCount.value) void submitTightness(valueAsNumber);
        }}
        onChange={async ({ currentTarget: { valueAsNumber } }) => {
          const sent = submitTightness(valueAsNumber);
          gesture.current = Math.random();
          await sent;
          setDraggedValue((latest) => (latest === valueAsNumber ? null : latest));
        }}
      />
      Tighter
    </label>
  );
}

/** The lesion's points and box, wherever they lie: one click goes to each, and another removes it. */
function PromptChips({ visit, lesion: { name: lesion, points, box } }: Props) {
  const renderChip = (label: string, kind: string, position: Vector, removal: Edit | null) => (
    <span class={`chip ${kind}`}>
      <button
        aria-label={`Go to ${label}`}
        title="Go to it. Drag it on the image to move it."
        onClick={() => (
          visit.reveal(position),
          (selectedPoint.value = removal && kind !== "box" ? position : null)
        )}
      >
        {label}
      </button>
      {removal && (
        <IconButton icon={X} label={`Delete ${label}`} onClick={() => submitEdit(visit, removal)} />
      )}
    </span>
  );
  if (points.length < 2 && !box) return null;
  return (
    <div class="chips">
      {points.map(({ kind, position: from }, index) =>
        kind === "click"
          ? renderChip("Click", kind, from, null)
          : renderChip(`${POINT_NAMES[kind]} ${index}`, kind, from, {
              kind: "point",
              lesion,
              from,
              to: null,
            }),
      )}
      {box &&
        renderChip("Box", "box", box[0].map((mm, i) => (mm + box[1][i]) / 2) as Vector, {
          kind: "box",
          lesion,
          box: null,
        })}
    </div>
  );
}

function Badge({ number, colour }: { number: number; colour?: string }) {
  return (
    <i class="badge" style={{ borderColor: colour }}>
      {number}
    </i>
  );
}

let lastShownName: string | undefined;

function Card({ visit, lesion }: Props) {
  const { name, numbers, flags, method, methods, other_reading } = lesion;
  const element = useRef<HTMLElement>(null);
  useEffect(() => {
    // Switching visits leaves the response at the top of the panel in view.
    if (!course.value || name !== lastShownName) element.current!.scrollIntoView({ block: "nearest" });
    lastShownName = name;
  }, []);
  const createHandler = (kind: "method" | "compare" | "rename") => (value: string) =>
    submitEdit(visit, { kind, lesion: name, value });
  const toOptions = (names: string[]) => names.map((item): [string, string] => [item, item]);
  // Among the many candidates of `find`, the card stays small so that the list stays visible.
  const isCandidate = visit.findings.value.set_aside !== null;
  const mainNumbers = isCandidate ? numbers.slice(0, 6) : numbers;
  const controls = (
    <>
      {" "}
      <Tightness visit={visit} lesion={lesion} />
      <PromptChips visit={visit} lesion={lesion} />
      <div class="methods">
        <label>
          Method
          <Menu
            label="Method"
            value={method}
            options={toOptions(methods)}
            onSelect={createHandler("method")}
          />
        </label>
        <label>
          Compare
          <Menu
            label="Compare with"
            placeholder="with…"
            options={toOptions(Object.keys(visit.scan.methods).filter((other) => other !== method))}
            onSelect={createHandler("compare")}
          />
        </label>
      </div>
      <Settings visit={visit} lesion={lesion} />
    </>
  );
  return (
    <article class="lesion" aria-label={name} ref={element}>
      <header>
        <button
          class="plain"
          title="Go to this lesion"
          aria-label="Go to this lesion"
          onClick={() => selectAndReveal(name)}
        >
          <Badge {...lesion} />
        </button>
        <TextField class="name" label="Name" value={name} onEnter={createHandler("rename")} />
        {numbers.length > 0 && (
          <IconButton
            icon={Ruler}
            label="Go to the longest diameter"
            onClick={() => goToDiameter(visit).catch(showMessage)}
          />
        )}
        {other_reading !== null && (
          <IconButton
            icon={Shapes}
            label="The part, or the whole"
            pressed={other_reading}
            onClick={() => toggleOtherReading(visit)}
          />
        )}
        {visit.findings.value.set_aside && (
          <IconButton
            icon={EyeOff}
            label={`Set aside ${name}`}
            onClick={() => toggleCandidate(visit, name)}
          />
        )}
        <IconButton
          icon={Trash2}
          label="Delete"
          onClick={() => submitEdit(visit, { kind: "delete", lesion: name })}
        />
      </header>
      {numbers.length > 0 && <IdentityMenu visit={visit} lesion={lesion} />}
      {mainNumbers.length > 0 && <Numbers of={mainNumbers} />}
      {lesion.notes.map((note) => (
        <small>{note}</small>
      ))}
      <Flags of={flags} />
      {isCandidate ? (
        <details class="more">
          <summary>More numbers, and corrections</summary>
          <Numbers of={numbers.slice(mainNumbers.length)} />
          {controls}
        </details>
      ) : (
        controls
      )}
    </article>
  );
}

export function LesionCard({ visit, lesion }: Props) {
  const { name, flags } = lesion;
  if (visit.selected.value === lesion) return <Card visit={visit} lesion={lesion} />;
  return (
    <div class="entry">
      <button class="lesion" onClick={() => selectAndReveal(name)}>
        <Badge {...lesion} />
        <span class="name">{name}</span>
        {flags.length > 0 && <Icon of={TriangleAlert} />}
        {formatSummary(lesion)}
      </button>
      {visit.findings.value.set_aside && (
        <IconButton icon={EyeOff} label={`Set aside ${name}`} onClick={() => toggleCandidate(visit, name)} />
      )}
    </div>
  );
}

/** The candidates of `find` that are in no total, each with its reason. */
export function SetAside({ visit }: { visit: Visit }) {
  const candidates = visit.findings.value.set_aside;
  if (!candidates?.length) return null;
  return (
    <>
      <h3>Set aside, and in no total</h3>
      {candidates.map((item) => (
        <div class={`entry aside ${item.name === selectedName.value ? "selected" : ""}`} key={item.name}>
          <button title={item.reason} onClick={() => selectAndReveal(item.name)}>
            <Badge {...item} />
            <span class="name">{item.reason}</span>
            {formatSummary(item)}
          </button>
          <IconButton
            icon={Undo2}
            label={`Bring back ${item.name}`}
            onClick={() => toggleCandidate(visit, item.name)}
          />
        </div>
      ))}
    </>
  );
}
