/** The comparison outlines, and their upload from a file. */
import { FileUp, X } from "lucide";
import { useRef, useState } from "preact/hooks";
import { useDetail } from "../hooks.ts";
import { submitEdit, uploadComparison } from "../session.ts";
import type { Quantity } from "../types.ts";
import { StructureView, type Visit } from "../visit.ts";
import { Icon, IconButton, Menu, Numbers } from "./Controls.tsx";

/** The scores, over the first pane, where they stay visible however long the list of lesions is. */
export function Legend({ visit }: { visit: Visit }) {
  return (
    <ul class="legend">
      {visit.findings.value.comparisons.map(({ name, colour, scores: [first] }) => (
        <li>
          <i class="swatch dashed" style={{ borderColor: colour }} />
          {name} {!(visit instanceof StructureView) && <b>{first ? `Dice ${first.dice}` : "no overlap"}</b>}
        </li>
      ))}
    </ul>
  );
}

function Distances({ visit, index }: { visit: Visit; index: number }) {
  const numbers = useDetail<Quantity[]>(`${visit.path}/distances`, { index });
  return numbers?.length ? <Numbers of={numbers} /> : null;
}

export function Comparisons({ visit }: { visit: Visit }) {
  const fileInput = useRef<HTMLInputElement>(null);
  const [upload, setUpload] = useState<{ file: File; structures: [string, string][] }>();
  const { comparisons } = visit.findings.value;

  async function uploadFile(input: HTMLInputElement) {
    const file = input.files?.[0];
    if (file) setUpload({ file, structures: await uploadComparison(visit, file) });
    input.value = "";
  }

  return (
    <section class="comparisons">
      {comparisons.map(({ name, source, colour, centre, numbers, scores }, index) => (
        <article key={`${name} ${source}`} aria-label={`${name}, ${source}`}>
          <header>
            <button class="plain name" title="Go to this outline" onClick={() => visit.reveal(centre)}>
              <i class="swatch dashed" style={{ borderColor: colour }} />
              {name} <small>{source}</small>
            </button>
            <IconButton
              icon={X}
              label="Stop comparing"
              onClick={() => submitEdit(visit, { kind: "uncompare", index })}
            />
          </header>
          <Numbers of={numbers} />
          {scores.map(({ against, dice }) => (
            <p class="score">
              Dice with {against} <b>{dice}</b>
            </p>
          ))}
          <Distances visit={visit} index={index} />
        </article>
      ))}
      {upload?.structures.length ? (
        <div class="row">
          <Menu
            label="Structure"
            placeholder={`Choose a structure of ${upload.file.name}…`}
            options={upload.structures}
            onSelect={(roi) => uploadComparison(visit, upload.file, roi)}
          />
          <IconButton icon={X} label="Close the file" onClick={() => setUpload(undefined)} />
        </div>
      ) : null}
      <button class="plain" title="A label image, RTSTRUCT or SEG" onClick={() => fileInput.current!.click()}>
        <Icon of={FileUp} /> Compare with an outline file…
      </button>
      <input ref={fileInput} type="file" hidden onChange={(event) => uploadFile(event.currentTarget)} />
    </section>
  );
}
