import { render } from "preact";
import { App } from "./components/App.tsx";
import { startSession } from "./session.ts";
import { addInputListeners } from "./shortcuts.ts";

addInputListeners();
startSession();
render(<App />, document.body);
