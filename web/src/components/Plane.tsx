/** One plane through a scan, with its outlines. */
import { useSignal } from "@preact/signals";
import { useEffect, useRef, useState } from "preact/hooks";
import { getPixels, sendRequest, type Pixels } from "../api.ts";
import { fitCamera, getBodyExtent, getExtent, getPlaneAxes, PLANE_NAMES, type Axis } from "../geometry.ts";
import { beginGesture, type Draft, type Gesture } from "../gestures.ts";
import { useLatest, useSize, useWheelSteps } from "../hooks.ts";
import { scrollSlices, zoomBy } from "../navigation.ts";
import { enlargedPane, lastAxis, opacity, referenceToPlace, showOutlines, tool, zoom } from "../state.ts";
import type { Contour, Layer, Vector } from "../types.ts";
import { getWindow, StructureView, type Visit } from "../visit.ts";
import { Contours, Crosshair, Diameter, Drawing, Prompt, Rulers, Spheres } from "./Annotations.tsx";
import { Legend } from "./Comparisons.tsx";
import { Captions, getCanvasStyle, getMillimetreTransform, ImageCanvas } from "./PaneParts.tsx";
import { Readout } from "./Readout.tsx";

const DRAG_PIXELS = 5;
const PREFETCH_STEP = 32;

/** Images and contours arrive together, so that an outline is never drawn on another slice. */
interface Slice {
  key: string;
  index: number;
  layers: Layer[];
  images: Pixels[];
  contours: Contour[];
}

function useSlice(visit: Visit, axis: Axis): Slice | undefined {
  const [decodeCount, setDecodeCount] = useState(0);
  const [index, layers, top] = [visit.getSliceIndex(axis), visit.getShownLayers(), visit.getTopLayer().name];
  // A large image has full resolution only near the axial slice, so the other planes reload in steps.
  const near =
    visit.getSliceIndex(0) - (axis && (visit.getSliceIndex(0) % PREFETCH_STEP) - PREFETCH_STEP / 2);
  const key = `${index} ${top} ${near} ${decodeCount} ${visit.findings.value.alignment}`;
  const slice = useLatest<Slice>(
    async (last) => {
      const image = ({ name }: Layer) => getPixels(`${visit.path}/plane`, { axis, index, near, layer: name });
      const [images, contours] = await Promise.all([
        last?.key === key ? last.images : Promise.all(layers.map(image)),
        visit.fetchContours(axis, index, top),
      ]);
      visit.drawnAt = Math.min(visit.drawnAt, performance.now());
      return { key, index, layers, images, contours };
    },
    [key, visit.findings.value],
  );
  const coarse = slice?.images.some((image) => image.coarse);
  useLatest(async () => {
    if (!coarse) return;
    await sendRequest(`${visit.path}/decoded`, { near });
    setDecodeCount((count) => count + 1);
  }, [coarse, near]);
  return slice;
}

export function Plane({ visit, axis }: { visit: Visit; axis: Axis }) {
  const { frame } = visit.scan;
  const [down, right] = getPlaneAxes(axis);
  const element = useRef<HTMLDivElement>(null);
  const pressed = useRef<{ gesture: Gesture; at: PointerEvent; dragged: boolean } | null>(null);
  const draft = useSignal<Draft>(null);
  const hover = useSignal<Vector | null>(null);
  const slice = useSlice(visit, axis);
  const index = slice?.index ?? visit.getSliceIndex(axis);
  const size: [number, number] = [getExtent(frame)[right], getExtent(frame)[down]];
  const view = fitCamera(
    useSize(element),
    [getBodyExtent(frame)[right], getBodyExtent(frame)[down]],
    [visit.centre.value[right], visit.centre.value[down]],
    zoom.value,
  );
  // The PET is blended additively with the CT. The slider runs from the CT alone to the PET alone.
  const opacities = visit.scan.beneath ? [Math.min(1.3 * (1 - opacity.value), 1), 2 * opacity.value] : [1];
  const onScroll = useWheelSteps((steps) => scrollSlices(visit, axis, steps));

  const sliceProps = { visit, axis, index, scale: view.scale };
  // In another b-image the lesion lies elsewhere, so its points and diameter would mislead.
  const top = slice?.layers.at(-1);
  const lesion =
    top?.b === null || top?.name === visit.selected.value?.layer ? visit.selected.value : undefined;
  const cancelGesture = () => (pressed.current = draft.value = null);

  useEffect(() => {
    const onKey = ({ key }: KeyboardEvent) => key === "Escape" && cancelGesture();
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);

  function getPointerLocation({ clientX, clientY }: MouseEvent): Vector {
    const pane = element.current!.getBoundingClientRect();
    const location: Vector = [0, 0, 0];
    location[axis] = (index + 0.5) * frame.spacing_mm[axis];
    location[right] = (clientX - pane.left - view.left) / view.scale;
    location[down] = (clientY - pane.top - view.top) / view.scale;
    return location;
  }

  function onPointerDown(event: PointerEvent) {
    if (!slice || pressed.current) return;
    (document.activeElement as HTMLElement | null)?.blur();
    event.preventDefault();
    (event.currentTarget as Element).setPointerCapture(event.pointerId);
    pressed.current = {
      gesture: beginGesture(visit, axis, getPointerLocation(event), event, draft),
      at: event,
      dragged: false,
    };
  }

  function onPointerMove(event: PointerEvent) {
    const press = pressed.current;
    lastAxis.value = axis;
    hover.value = getPointerLocation(event);
    if (!press) return;
    press.dragged ||=
      Math.hypot(event.clientX - press.at.clientX, event.clientY - press.at.clientY) > DRAG_PIXELS;
    if (press.dragged) press.gesture.drag?.(hover.value, event);
  }

  function onPointerUp(event: PointerEvent) {
    pressed.current?.gesture.release?.(getPointerLocation(event), pressed.current.dragged);
    pressed.current = null;
  }

  function onWheel(event: WheelEvent) {
    event.preventDefault();
    if (pressed.current) return;
    if (!event.ctrlKey && !event.metaKey) return onScroll(event);
    zoomBy(
      visit,
      Math.exp(-Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY), 20) * 0.01),
      getPointerLocation(event),
    );
  }

  return (
    <div
      class="pane"
      ref={element}
      data-plane={PLANE_NAMES[axis]}
      data-tool={visit instanceof StructureView ? "navigate" : referenceToPlace.value ? "place" : tool.value}
    >
      {slice?.images.map((pixels, level) => (
        <ImageCanvas
          key={level}
          pixels={pixels}
          window={getWindow(slice.layers[level])}
          hot={level > 0}
          style={{ ...getCanvasStyle(view, size, pixels), opacity: opacities[level] }}
        />
      ))}
      <svg
        class="annotations"
        {...{ onPointerDown, onPointerMove, onPointerUp, onWheel }}
        onPointerCancel={cancelGesture}
        onPointerLeave={() => (hover.value = null)}
        onContextMenu={(event) => event.preventDefault()}
      >
        <g transform={getMillimetreTransform(view)}>
          {showOutlines.value && slice && (
            <>
              <Crosshair {...sliceProps} location={visit.cursor.value} />
              <Contours visit={visit} contours={slice.contours} />
              <Spheres {...sliceProps} />
              {lesion && axis === 0 && lesion.numbers.length > 0 && (
                <Diameter {...sliceProps} lesion={lesion} />
              )}
              {lesion && <Prompt {...sliceProps} lesion={lesion} />}
            </>
          )}
          <Rulers {...sliceProps} />
          <Drawing axis={axis} scale={view.scale} draft={draft} hover={hover} />
        </g>
      </svg>
      <Captions
        pane={axis}
        title={PLANE_NAMES[axis]}
        detail={`${index + 1} / ${frame.shape[axis]}`}
        right={frame.axes[right]}
        down={frame.axes[down]}
      />
      {axis === (enlargedPane.value ?? 0) && <Legend visit={visit} />}
      <Readout visit={visit} axis={axis} index={index} hover={hover} />
    </div>
  );
}
