/** The whole page: a question until a scan is open, then the workspace. */
import { ArrowLeft } from "lucide";
import { useState } from "preact/hooks";
import { chooseOption, goBack, pendingCount } from "../session.ts";
import { identityQuestion, message, screen } from "../state.ts";
import type { Screen } from "../types.ts";
import { shownViews } from "../visit.ts";
import { Brand, Icon } from "./Controls.tsx";
import { DisplayBar } from "./DisplayBar.tsx";
import { Help } from "./Help.tsx";
import { IdentityDialog } from "./Identity.tsx";
import { Panes } from "./Panes.tsx";
import { Sidebar } from "./Sidebar.tsx";
import { Toolbar } from "./Toolbar.tsx";
import { WorklistBar } from "./Worklist.tsx";

function Question({ heading, text, choices, can_go_back }: Screen & { kind: "question" }) {
  const [opening, setOpening] = useState<string>();
  return (
    <main class="choice">
      <Brand />
      <h1>{heading}</h1>
      <p>{text}</p>
      {choices.map(({ value, title, detail }) => (
        <button
          key={value}
          class="answer"
          disabled={pendingCount.value > 0}
          onClick={() => (setOpening(value), chooseOption(value))}
        >
          <strong>{title}</strong>
          <span>{pendingCount.value && opening === value ? "Opening…" : detail}</span>
        </button>
      ))}
      {can_go_back && (
        <button class="plain" disabled={pendingCount.value > 0} onClick={goBack}>
          <Icon of={ArrowLeft} /> Back
        </button>
      )}
      <WorklistBar />
      <small>Research software, not a medical device.</small>
    </main>
  );
}

export function App() {
  return (
    <>
      {screen.value?.kind === "question" && <Question {...screen.value} />}
      {screen.value?.kind === "scans" && (
        <div class="workspace">
          <Toolbar />
          <main>
            {shownViews.value.map((visit, column) => (
              <Panes key={visit.path} visit={visit} column={column} />
            ))}
          </main>
          <DisplayBar />
          <Sidebar />
          <Help />
          {identityQuestion.value && <IdentityDialog {...identityQuestion.value} />}
        </div>
      )}
      {message.value && (
        <div class="message" role="alert" onClick={() => (message.value = null)}>
          {message.value}
        </div>
      )}
    </>
  );
}
