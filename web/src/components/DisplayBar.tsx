/** The display controls: layer, windows, colour bars and PET opacity. */
import { RAMP } from "../render.ts";
import { opacity, selectedLayer } from "../state.ts";
import type { Layer, Range } from "../types.ts";
import { activeVisit, getWindow, setWindow } from "../visit.ts";
import { Menu, TextField } from "./Controls.tsx";
import { ImageCanvas } from "./PaneParts.tsx";

function Scale({ layer, hot }: { layer: Layer; hot: boolean }) {
  const window = getWindow(layer);
  const preset = Object.keys(layer.presets).find((name) => String(layer.presets[name]) === String(window));

  const renderLimit = (end: number, label: string) => (
    <TextField
      label={`${layer.name} ${label}`}
      value={String(Number(window[end].toPrecision(window[1] - window[0] < 100 ? 3 : 4)))}
      onEnter={(text) => {
        const nextWindow = window.with(end, parseFloat(text.replace(",", "."))) as Range;
        if (nextWindow[0] < nextWindow[1] && nextWindow.every(isFinite)) setWindow(layer, nextWindow);
      }}
    />
  );

  return (
    <div class="scale">
      <Menu
        label={`${layer.name} window`}
        value={preset}
        placeholder="Custom"
        options={Object.keys(layer.presets).map((name) => [name, name])}
        onSelect={(name) => setWindow(layer, layer.presets[name])}
      />
      {renderLimit(0, "lower limit")}
      <ImageCanvas pixels={RAMP} window={[0, 1]} hot={hot} />
      {renderLimit(1, "upper limit")}
      <span>{layer.unit}</span>
    </div>
  );
}

export function DisplayBar() {
  const visit = activeVisit.value;
  const [bottom, top] = visit.getShownLayers();
  return (
    <footer class="display">
      {!top && visit.scan.layers.length > 1 && (
        <div class="segments" role="group" aria-label="Image">
          {visit.scan.layers.map(({ name }) => (
            <button aria-pressed={name === bottom.name} onClick={() => (selectedLayer.value = name)}>
              {name}
            </button>
          ))}
        </div>
      )}
      <Scale layer={bottom} hot={false} />
      {top && (
        <>
          <label>
            {bottom.name}
            <input
              type="range"
              aria-label="PET opacity"
              min="0"
              max="1"
              step="0.05"
              value={opacity.value}
              onInput={(event) => (opacity.value = event.currentTarget.valueAsNumber)}
            />
            {top.name}
          </label>
          <Scale layer={top} hot />
        </>
      )}
    </footer>
  );
}
