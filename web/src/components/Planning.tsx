/** Radiotherapy structures: margins, the structure set with its preview, and sending it. */
import { Download, Plus, Send, X } from "lucide";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { downloadFile, postJson } from "../api.ts";
import { useDetail } from "../hooks.ts";
import { snapshot } from "../state.ts";
import type { Lesion, Plan } from "../types.ts";
import { showStructures, structureView, StructureView, type Visit } from "../visit.ts";
import { Flags, Icon, IconButton } from "./Controls.tsx";

const DEFAULT_MARGIN_NAMES = ["CTV", "PTV"];

export function Planning({ visit }: { visit: Visit }) {
  const loadedPlan = useDetail<Plan>(`${visit.path}/planned`, {});
  const last = useRef(loadedPlan); // keeps the form in place while an edit is saved
  const plan = (last.current = loadedPlan ?? last.current);
  const lesions = visit.findings.value.lesions.filter(({ numbers }) => numbers.length);
  if (!plan || !lesions.length) return null;
  return <PlanningForm visit={visit} lesions={lesions} plan={plan} />;
}

/** The form starts from the structures that `plan` has, as after a reload. It never adopts another tab's later. */
function PlanningForm({ visit, lesions, plan }: { visit: Visit; lesions: Lesion[]; plan: Plan }) {
  const { revision } = snapshot.value;
  const numbers = lesions.map(({ number }) => number);
  const [own, setOwn] = useState(plan.made);
  const [isOpen, setOpen] = useState(!!own);
  const [margins, setMargins] = useState(own?.parameters.margins ?? []);
  const [excluded, setExcluded] = useState(
    own ? numbers.filter((n) => !own.parameters.lesions.includes(n)) : [],
  );
  const [busy, setBusy] = useState("");
  const [status, setStatus] = useState<{ lines: string[]; failed: boolean }>();
  const end = useRef<HTMLDivElement>(null);

  const parameters = { lesions: numbers.filter((number) => !excluded.includes(number)), margins };
  const made = JSON.stringify(own?.parameters) === JSON.stringify(parameters) ? own : null;
  const view = structureView.value;
  const updateMargin = (row: number, column: number, text: string) =>
    setMargins(margins.with(row, margins[row].with(column, text) as [string, string]));

  useEffect(() => void (plan.made?.id !== own?.id && setOwn(null)), [plan]);
  useEffect(() => setStatus(undefined), [revision, JSON.stringify(parameters)]);
  useLayoutEffect(() => {
    if (!made) return;
    const title = plan.onto ? "Structures on the planning CT" : "Structures";
    structureView.value = new StructureView(visit, made, title);
    const index = Math.max(made.parameters.lesions.indexOf(visit.selected.value?.number ?? 0), 0);
    structureView.value.reveal(made.rois[index].centre);
    const lesion = lesions.find(({ number }) => number === made.parameters.lesions[index]);
    if (lesion && showStructures.value) visit.reveal(lesion.centre);
    return () => void (structureView.value = null);
  }, [made]);
  useEffect(
    () => void ((status || view) && end.current!.scrollIntoView({ block: "nearest" })),
    [status, view],
  );

  async function runStep(step: string, action: () => Promise<string[] | void>) {
    setBusy(step);
    setStatus(undefined);
    try {
      setStatus({ lines: (await action()) ?? [], failed: false });
    } catch (error) {
      setStatus({ lines: (error as Error).message.split("\n"), failed: true });
    }
    setBusy("");
  }

  async function makeStructures() {
    setOwn(null);
    const { made } = await postJson<Plan>(`${visit.path}/plan`, parameters);
    if (!made) throw new Error("The outlines have changed. Make the structures again.");
    showStructures.value = true;
    setOwn(made);
  }

  return (
    <details
      class="planning"
      open={isOpen}
      onToggle={({ currentTarget }) => {
        setOpen(currentTarget.open);
        currentTarget.scrollIntoView({ block: "nearest" });
      }}
    >
      <summary>Radiotherapy structures</summary>
      <p>
        {plan.onto
          ? `Carried onto the planning CT in ${plan.onto}.`
          : "On this scan. For a planning CT, start “lesionfield view” with --onto."}{" "}
        {plan.add_to ? `Added to a copy of ${plan.add_to}.` : "To add to a structure set, give --add-to."}
      </p>
      {(lesions.length > 1 || !parameters.lesions.length) &&
        lesions.map(({ name, number }) => (
          <label key={number}>
            <input
              type="checkbox"
              checked={!excluded.includes(number)}
              onChange={({ currentTarget }) =>
                setExcluded(
                  currentTarget.checked
                    ? excluded.filter((other) => other !== number)
                    : [...excluded, number],
                )
              }
            />
            {name}
          </label>
        ))}
      {margins.map(([name, mm], row) => (
        <div class="row">
          <input
            aria-label={`Name of margin ${row + 1}`}
            maxLength={64}
            value={name}
            onInput={({ currentTarget }) => updateMargin(row, 0, currentTarget.value)}
          />
          <input
            aria-label={`Size of margin ${row + 1}`}
            title="Millimetres all round, or left-right, front-back and head-foot, as in 5,5,8"
            placeholder="5 or 5,5,8"
            value={mm}
            onInput={({ currentTarget }) => updateMargin(row, 1, currentTarget.value)}
          />
          mm
          <IconButton
            icon={X}
            label={`Remove margin ${row + 1}`}
            onClick={() => setMargins(margins.toSpliced(row, 1))}
          />
        </div>
      ))}
      <div class="row">
        <button
          class="plain"
          title="The first grows from the lesions, and each later one from the one before"
          onClick={() => setMargins([...margins, [DEFAULT_MARGIN_NAMES[margins.length] ?? "", ""]])}
        >
          <Icon of={Plus} /> Add a margin
        </button>
        <button
          disabled={!!busy || !parameters.lesions.length}
          onClick={() => runStep("make", makeStructures)}
        >
          {busy === "make" ? "Working…" : "Make structures"}
        </button>
      </div>
      {view && (
        <>
          <Outcome
            view={view}
            onDownload={(name) => runStep("download", () => downloadFile(`${view.path}/download`, name))}
          />
          {plan.to ? (
            <button
              disabled={!!busy}
              onClick={() => runStep("send", () => postJson(`${view.path}/send`, {}))}
            >
              <Icon of={Send} /> {busy === "send" ? "Sending…" : `Send to ${plan.to}`}
            </button>
          ) : (
            <p>To send them to a DICOM node, give --to.</p>
          )}
        </>
      )}
      {status?.failed ? (
        <Flags of={status.lines} />
      ) : (
        status?.lines.map((line) => <p role="status">{line}</p>)
      )}
      <div ref={end} />
    </details>
  );
}

function Outcome({ view, onDownload }: { view: StructureView; onDownload(name: string): unknown }) {
  const { rois, notes, picture, files, directory } = view.structures;
  const enlarged = useRef<HTMLDialogElement>(null);
  return (
    <>
      {rois.map(({ name, source, colour, numbers: [volume] }) => (
        <p class="row structure">
          <i class="swatch" style={{ borderColor: colour }} />
          <span>
            {name} <small>{source}</small>
          </span>
          <b>
            {volume.value} {volume.unit}
          </b>
        </p>
      ))}
      <Flags of={notes} />
      {!showStructures.value && (
        <button onClick={() => (showStructures.value = true)}>Show the structures</button>
      )}
      <button onClick={() => enlarged.current!.showModal()}>Check the picture</button>
      <dialog ref={enlarged} onClick={({ currentTarget }) => currentTarget.close()}>
        <img src={picture} alt="The match of the two CTs, and the structures" />
      </dialog>
      <div class="downloads">
        {files.map((name) => (
          <button onClick={() => onDownload(name)}>
            <Icon of={Download} />
            {name}
          </button>
        ))}
      </div>
      <p>Saved in {directory}</p>
    </>
  );
}
