/** The settings of a lesion's method, as `--set` takes them. A blank field goes back to the default. */
import { submitEdit } from "../session.ts";
import type { Lesion } from "../types.ts";
import type { Visit } from "../visit.ts";
import { TextField } from "./Controls.tsx";

export function Settings({ visit, lesion }: { visit: Visit; lesion: Lesion }) {
  const summary = visit.scan.methods[lesion.method];
  if (!summary) return null;
  const submitSetting = (name: string, value: string | boolean) =>
    submitEdit(visit, { kind: "setting", lesion: lesion.name, name, value });
  return (
    <details class="settings" key={lesion.method} open={lesion.method === "threshold"}>
      <summary>Settings</summary>
      <p>{summary}.</p>
      {lesion.settings.map(({ name, value, help }) => {
        const label = name.replaceAll("_", " ");
        return (
          <label key={name}>
            <span>{label}</span>
            {typeof value === "boolean" ? (
              <input
                type="checkbox"
                aria-label={label}
                checked={value}
                onClick={(event) => (event.preventDefault(), submitSetting(name, !value))}
              />
            ) : (
              <TextField
                label={label}
                value={String(value ?? "")}
                onEnter={(text) => submitSetting(name, text.trim())}
              />
            )}
            <small>{help}</small>
          </label>
        );
      })}
    </details>
  );
}
