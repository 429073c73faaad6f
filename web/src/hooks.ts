import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { getJson, ServerError, type Query } from "./api.ts";
import { isSaved } from "./session.ts";
import { showMessage, snapshot } from "./state.ts";

/** An element's width and height in CSS pixels. */
export function useSize(element: RefObject<HTMLElement | null>): [number, number] {
  const [size, setSize] = useState<[number, number]>([1, 1]);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([{ contentRect }]) =>
      setSize([contentRect.width || 1, contentRect.height || 1]),
    );
    observer.observe(element.current!);
    return () => observer.disconnect();
  }, []);
  return size;
}

/** Show `error`, unless it only says that the scan has just been closed. */
export const showLoadError = (error: unknown) =>
  (error instanceof ServerError && error.status === 409) || showMessage(error);

/**
 * The result of `load`, which runs again when `keys` change. One load runs at a time, and changes during
 * it lead to one more, so quick scrolling skips slices instead of queueing them.
 */
export function useLatest<T>(load: (last?: T) => Promise<T>, keys: unknown[]): T | undefined {
  const [value, setValue] = useState<T>();
  const state = useRef({ load, value, running: false, stale: false }).current;
  state.load = load;
  useLayoutEffect(() => {
    state.stale = true;
    if (state.running) return;
    state.running = true;
    void (async () => {
      while (state.stale) {
        state.stale = false;
        await state.load(state.value).then((loaded) => setValue((state.value = loaded)), showLoadError);
      }
      state.running = false;
    })();
  }, keys);
  useEffect(() => () => void (state.stale = false), []);
  return value;
}

/** A wheel handler that reports whole steps: one for a notch of a mouse, fewer for a touchpad's small moves. */
export function useWheelSteps(step: (steps: number) => void): (event: WheelEvent) => void {
  const remainder = useRef(0);
  return ({ deltaY, deltaMode }) => {
    remainder.current += deltaMode || Math.abs(deltaY) >= 40 ? Math.sign(deltaY) : deltaY / 20;
    const steps = Math.trunc(remainder.current);
    remainder.current -= steps;
    if (steps) step(steps);
  };
}

/** Data about the findings that is too slow to send with each edit. It is fetched once they are saved. */
export function useDetail<T>(path: string, query: Query): T | undefined {
  const key = isSaved.value && JSON.stringify([snapshot.value.revision, path, query]);
  const response = useLatest(
    async () => key && { key, value: await getJson<T>(path, query).catch(() => undefined) },
    [key],
  );
  return response && response.key === key ? response.value : undefined;
}
