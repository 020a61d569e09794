// Brings each pane to life. Gradio puts a tab's markup in only when the tab is first opened, but
// every script comes with the page: the server may be away by then, and a failed import is final.

import * as batches from "./batches.js";
import * as chat from "./chat.js";
import * as editor from "./editor.js";
import * as header from "./header.js";
import * as model from "./model.js";
import { byId, setUp } from "./shared.js";
import * as training from "./training.js";

const SCRIPTS = { batches, chat, editor, header, model, training };

/** A pane is inert until its script is ready, so that nothing is typed or chosen in vain. */
export async function mount(name, common, setup) {
  setUp(common);
  await SCRIPTS[name].mount(setup);
  byId(`${name}-pane`).inert = false;
}
