/** The save state, the downloads and the equivalent command. */
import { Check, Copy, Download } from "lucide";
import { useState } from "preact/hooks";
import { downloadFile } from "../api.ts";
import { isSaved, pendingCount, pollSavedState, saveError } from "../session.ts";
import { course, savedState, showMessage } from "../state.ts";
import { structureView, type Visit } from "../visit.ts";
import { Flags, Icon, IconButton } from "./Controls.tsx";

export function SaveState({ visit }: { visit: Visit }) {
  const [kind, text] = saveError.value
    ? ["failed", "Not saved"]
    : pendingCount.value
      ? ["busy", "Working…"]
      : isSaved.value
        ? ["saved", savedState.value?.directories[visit.index] ? "Saved" : ""]
        : ["busy", savedState.value ? "Saving…" : ""];
  return (
    <span class={`save-state ${kind}`} role="status">
      {text === "Saved" && <Icon of={Check} />}
      {text}
    </span>
  );
}

export function Downloads({ visit }: { visit: Visit }) {
  const [busy, setBusy] = useState<string | null>(null);
  const [directory, command] = [
    savedState.value?.directories[visit.index],
    savedState.value?.commands[visit.index],
  ];
  const { lesions } = visit.findings.value;
  // A DICOM export needs an outline, which a click that found no lesion does not have.
  const isAvailable = (name: string) =>
    !name.endsWith(".dcm") || lesions.some(({ numbers }) => numbers.length);
  // Once structures are made, the page offers no RTSTRUCT but theirs.
  const getPath = (name: string) =>
    structureView.value?.structures.files.includes(name) ? structureView.value.path : visit.path;

  async function fetchFile(name: string) {
    setBusy(name);
    await downloadFile(`${getPath(name)}/download`, name).catch(showMessage);
    setBusy(null);
    void pollSavedState();
  }

  const renderButtons = (files: { name: string; label: string }[], isEnabled: (name: string) => boolean) => (
    <div class="downloads">
      {files.map(({ name, label }) => (
        <button
          class={busy === name ? "busy" : ""}
          title={`Download ${name}`}
          disabled={!isEnabled(name) || busy !== null || pendingCount.value > 0}
          onClick={() => fetchFile(name)}
        >
          <Icon of={Download} />
          {label}
        </button>
      ))}
    </div>
  );

  const copyCommand = () =>
    navigator.clipboard.writeText(command!).then(() => showMessage(`Copied: ${command}`), showMessage);

  return (
    <footer class="files">
      {saveError.value && (
        <>
          <Flags of={[saveError.value]} />
          <button onClick={pollSavedState}>Try saving again</button>
        </>
      )}
      {course.value && renderButtons(course.value.downloads, () => true)}
      {renderButtons(visit.scan.downloads, isAvailable)}
      <div class="row">
        <small title={directory ?? ""}>
          <bdi>{directory ? `Saved in ${directory}` : "Each edit is saved as you make it."}</bdi>
        </small>
        <IconButton
          icon={Copy}
          label="Copy the command"
          disabled={!command || !isSaved.value}
          onClick={copyCommand}
        />
      </div>
    </footer>
  );
}
