/** The values of the voxels under the pointer, as the server reads them from the scan. */
import type { Signal } from "@preact/signals";
import { getJson } from "../api.ts";
import { isInside, toPatient, type Axis } from "../geometry.ts";
import { useLatest } from "../hooks.ts";
import type { Quantity, Vector } from "../types.ts";
import type { Visit } from "../visit.ts";

interface Props {
  visit: Visit;
  axis: Axis;
  index: number;
  hover: Signal<Vector | null>;
}

export function Readout({ visit, axis, index, hover }: Props) {
  const { frame } = visit.scan;
  const location = hover.value?.with(axis, (index + 0.5) * frame.spacing_mm[axis]) as Vector | undefined;
  const at = location && isInside(frame, location) ? toPatient(frame, location) : null;
  const layer = visit.getTopLayer().name;
  const response = useLatest(
    async () =>
      at && {
        at,
        values: await getJson<Quantity[]>(`${visit.path}/values`, { x: at[0], y: at[1], z: at[2], layer }),
      },
    [String(at), layer],
  );
  if (!at || !response) return null;
  return (
    <output class="readout">
      {response.values.map(({ label, value, unit }) => (
        <span>
          {label} <b>{value}</b> {unit}
        </span>
      ))}
      <span title="LPS millimetres">{response.at.map((mm) => mm.toFixed(1)).join(", ")} mm</span>
    </output>
  );
}
