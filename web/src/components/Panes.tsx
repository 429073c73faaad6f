/** The three planes and the projection of one visit. */
import { X } from "lucide";
import { AXES, getBodyExtent } from "../geometry.ts";
import { selectAndReveal } from "../navigation.ts";
import { enlargedPane, selectedName } from "../state.ts";
import {
  activeIndex,
  activeVisit,
  showStructures,
  shownViews,
  shownVisits,
  StructureView,
  visits,
  type Visit,
} from "../visit.ts";
import { IconButton, Menu } from "./Controls.tsx";
import { Plane } from "./Plane.tsx";
import { Projection } from "./Projection.tsx";

export function Panes({ visit, column }: { visit: Visit; column: number }) {
  const [height, , width] = getBodyExtent(visit.scan.frame);
  const isPaired = shownViews.value.length > 1;
  const singleLayout = visit.findings.value.set_aside ? "survey" : height > 1.3 * width ? "tall" : "wide";
  const layout = enlargedPane.value !== null ? "single" : isPaired ? "paired" : singleLayout;
  const isVisible = (pane: number) => (enlargedPane.value ?? pane) === pane;

  function replaceVisit(index: number) {
    shownVisits.value = shownVisits.value.with(column, visits.value[index]);
    activeIndex.value = index;
    if (selectedName.value) selectAndReveal(selectedName.value);
  }

  return (
    <section
      class={visit instanceof StructureView ? "visit structures" : "visit"}
      data-visit={visit.index}
      onPointerDownCapture={() => (activeIndex.value = visit.index)}
    >
      {shownViews.value !== shownVisits.value ? (
        <header>
          <b>{visit.scan.title}</b>
          {visit instanceof StructureView && (
            <IconButton icon={X} label="Hide the structures" onClick={() => (showStructures.value = false)} />
          )}
        </header>
      ) : (
        isPaired && (
          <header class={activeVisit.value === visit ? "active" : ""}>
            <Menu
              label="Visit"
              value={String(visit.index)}
              options={visits.value
                .filter((other) => other === visit || !shownVisits.value.includes(other))
                .map((other) => [String(other.index), other.scan.title])}
              onSelect={(index) => replaceVisit(+index)}
            />
            <span
              class={visit.getTopLayer().caption === activeVisit.value.getTopLayer().caption ? "" : "differs"}
            >
              {visit.getTopLayer().caption}
            </span>
          </header>
        )
      )}
      <div class={`panes ${layout}`}>
        {AXES.filter(isVisible).map((axis) => (
          <Plane key={axis} visit={visit} axis={axis} />
        ))}
        {isVisible(3) && visit.scan.has_projection && <Projection visit={visit} />}
      </div>
    </section>
  );
}
