// A dialog to choose a file or a folder of the computer that runs the server.

import { Message } from "./message.js";
import { get } from "./server.js";
import { button, byId, make, say } from "./shared.js";

const message = new Message("folder-fault");

async function list(path, choose) {
  const folder = await get("folder", { path });
  const enter = message.handling((next) => list(next, choose));
  const item = (entry) =>
    button(entry.name, () => (entry.folder ? enter : choose)(entry.path), entry.folder ? "entry folder" : "entry file");
  const more = folder.more ? [make("p", { className: "quiet" }, say("{more} more are not shown.", folder))] : [];
  byId("folder-starts").replaceChildren(...folder.starts.map((start) => button(start, () => enter(start))));
  byId("folder-path").textContent = folder.path;
  byId("folder-entries").replaceChildren(...folder.entries.map(item), ...more);
  byId("folder-entries").scrollTop = 0;
  Object.assign(byId("folder-up"), { disabled: !folder.parent, onclick: () => enter(folder.parent) });
  byId("folder-choose").onclick = () => choose(folder.path);
  (byId("folder-entries").querySelector("button") ?? byId("folder-choose")).focus();
}

/** It opens near the path `typed`. `onChosen` is not called if it is cancelled. */
export async function browse(typed, onChosen) {
  const dialog = byId("folders");
  const choose = (path) => (dialog.close(), onChosen(path));
  byId("folder-cancel").onclick = () => dialog.close();
  dialog.showModal();
  await message.handling(() => list(typed, choose).catch(() => list("", choose)))();
}
