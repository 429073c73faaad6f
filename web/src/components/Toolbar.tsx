/** The tools, undo and redo, and what the chosen tool does. */
import { Eye, EyeOff, Keyboard, Redo2, Scan, Undo2 } from "lucide";
import { resetView } from "../navigation.ts";
import { submitEdit } from "../session.ts";
import { selectTool, TOOLS } from "../shortcuts.ts";
import { brushMm, showHelp, showOutlines, tool } from "../state.ts";
import { activeVisit } from "../visit.ts";
import { Brand, Icon, IconButton } from "./Controls.tsx";

export function Toolbar() {
  const visit = activeVisit.value;
  const { can_undo, can_redo } = visit.findings.value;
  return (
    <header class="toolbar">
      <Brand />
      <div class="segments" role="group" aria-label="Tool">
        {TOOLS.map((entry) => (
          <button
            aria-label={entry.label}
            aria-pressed={tool.value === entry.tool}
            title={`${entry.hint} (${entry.key.toUpperCase()})`}
            onClick={() => selectTool(entry.tool)}
          >
            <Icon of={entry.icon} />
            <span>{entry.label}</span>
          </button>
        ))}
      </div>
      {tool.value === "brush" || tool.value === "erase" ? (
        <label class="hint">
          <input
            type="range"
            aria-label="Brush radius"
            min="1"
            max="30"
            value={brushMm.value}
            onInput={(event) => (brushMm.value = event.currentTarget.valueAsNumber)}
          />
          {2 * brushMm.value} mm wide
        </label>
      ) : (
        <span class="hint">{TOOLS.find((entry) => entry.tool === tool.value)!.hint}</span>
      )}
      <div class="buttons">
        <IconButton
          icon={Undo2}
          label="Undo"
          repeats
          disabled={!can_undo}
          onClick={() => submitEdit(visit, { kind: "undo" })}
        />
        <IconButton
          icon={Redo2}
          label="Redo"
          repeats
          disabled={!can_redo}
          onClick={() => submitEdit(visit, { kind: "redo" })}
        />
        <IconButton
          icon={showOutlines.value ? Eye : EyeOff}
          label={showOutlines.value ? "Hide outlines" : "Show outlines"}
          onClick={() => (showOutlines.value = !showOutlines.value)}
        />
        <IconButton icon={Scan} label="Fit the image" onClick={resetView} />
        <IconButton icon={Keyboard} label="Mouse and keys" onClick={() => (showHelp.value = true)} />
      </div>
    </header>
  );
}
