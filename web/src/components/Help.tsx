/** The dialog that lists mouse gestures and keyboard shortcuts. */
import { useEffect, useRef } from "preact/hooks";
import { SHORTCUTS, TOOLS, WORKLIST_SHORTCUTS } from "../shortcuts.ts";
import { showHelp } from "../state.ts";

const SECTIONS = {
  Mouse: [
    ["Click", "Outline a lesion"],
    ["Drag", "Draw a box around it"],
    ["Drag a point", "Move it, or the edge of a box"],
    ["Shift click", "Add a part"],
    ["Alt click", "Remove a part"],
    ["Right click", "Move the other planes here"],
    ["Right drag", "Window and level"],
    ["Wheel", "Scroll slices"],
    ["Ctrl wheel", "Zoom"],
    ["Ctrl drag", "Pan, as with the middle button"],
  ],
  Tools: TOOLS.map(({ key, label }) => [key.toUpperCase(), label]),
  Worklist: WORKLIST_SHORTCUTS.map(({ label: shown, description: does }) => [shown, does]),
  Keys: SHORTCUTS.map(({ label: shown, description: does }) => [shown, does]),
};

export function Help() {
  const dialog = useRef<HTMLDialogElement>(null);
  const close = () => (showHelp.value = false);
  useEffect(() => (showHelp.value ? dialog.current!.showModal() : dialog.current!.close()), [showHelp.value]);
  return (
    <dialog class="help" ref={dialog} onClose={close} onClick={close}>
      {Object.entries(SECTIONS).map(([heading, rows]) => (
        <section>
          <h3>{heading}</h3>
          {rows.map(([keys, does]) => (
            <p>
              <kbd>{keys}</kbd> {does}
            </p>
          ))}
        </section>
      ))}
    </dialog>
  );
}
