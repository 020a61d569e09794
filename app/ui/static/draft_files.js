// Opening a file as a draft, and downloading a draft as a file.

import { upload } from "./server.js";
import { button, byId, download, encodingChoice, say, whenFileChosen } from "./shared.js";

/** `notice` is the line that says how a file was read. It stays until it is dismissed. */
export function mountDraftFiles(drafts, history, writer, message, notice) {
  /** `ticket` is that of the draft which an earlier reading of the file began. */
  async function read(file, chosen = "", ticket = null) {
    const again = (encoding) => read(file, encoding, ticket);
    try {
      const { text, encoding, notes } = await upload("decode", file, { encoding: chosen });
      await writer.stop();
      if (ticket === drafts.ticket) history.type(text, text.length);
      else drafts.startNew(file.name.replace(/\.\w+$/, "").slice(0, 180).toWellFormed() || undefined, { text });
      ticket = drafts.ticket;
      const note = say("{name} was read as {encoding}. If the text looks wrong, choose another.", { name: file.name, encoding });
      const dismiss = button(say("Dismiss"), () => notice.clear());
      message.clear();
      if (encoding) notice.tell([note, ...notes].join(" "), encodingChoice(encoding, again), dismiss);
      else if (notes.length) notice.tell(notes.join(" "), dismiss);
    } catch (error) {
      message.fail(error, ...(error.away ? [] : [encodingChoice(chosen || null, again)]));
    }
  }

  byId("open").onclick = () => byId("text-file").click();
  byId("download").onclick = () => download(`${drafts.name}.txt`, history.state.text);
  whenFileChosen("text-file", read);
}
