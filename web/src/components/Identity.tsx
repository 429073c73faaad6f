/** The user's word on which lesion of a course an outline is. */
import { useLayoutEffect, useRef } from "preact/hooks";
import { submitEdit } from "../session.ts";
import { identityQuestion, snapshot } from "../state.ts";
import type { Lesion } from "../types.ts";
import type { Visit } from "../visit.ts";
import { Menu } from "./Controls.tsx";

const NEW_LESION = "";

export function IdentityDialog({ candidates, resolve }: NonNullable<typeof identityQuestion.value>) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => dialog.current!.showModal(), []);
  return (
    <dialog class="identity" aria-label="Which lesion is this?" ref={dialog} onClose={() => resolve()}>
      <h2>Which lesion is this?</h2>
      {candidates.map(({ name, distance_mm }) => (
        <button onClick={() => resolve(name)}>
          It is {name}{" "}
          <small>
            {distance_mm === null ? "site not known" : `expected ${distance_mm.toFixed(0)} mm from here`}
          </small>
        </button>
      ))}
      <button onClick={() => resolve(NEW_LESION)}>It is a new lesion</button>
      <button class="plain" autofocus onClick={() => resolve()}>
        Cancel
      </button>
    </dialog>
  );
}

export function IdentityMenu({ visit, lesion }: { visit: Visit; lesion: Lesion }) {
  const listNames = (isIncluded: (index: number) => boolean) =>
    new Set(
      snapshot.value.findings
        .flatMap(({ lesions }, index) => (isIncluded(index) ? lesions : []))
        .flatMap(({ name, numbers }) => (numbers.length ? name : [])),
    );
  const presentNames = listNames((index) => index === visit.index);
  const options = [...listNames((index) => index !== visit.index)]
    .filter((name) => name !== lesion.name)
    .map((name): [string, string] => [
      name,
      presentNames.has(name) ? `${name}, replacing its outline` : name,
    ]);
  if (listNames((index) => index < visit.index).has(lesion.name)) options.push([NEW_LESION, "a new lesion"]);
  if (!options.length) return null;
  return (
    <label class="identity">
      This outline is
      <Menu
        label="This outline is"
        value={lesion.name}
        options={[[lesion.name, lesion.name], ...options]}
        onSelect={(value) => submitEdit(visit, { kind: "identify", lesion: lesion.name, value })}
      />
    </label>
  );
}
