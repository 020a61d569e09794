// The editor of a draft's world info. The setting holds a SillyTavern lorebook as JSON text, so the
// fields that are not shown here survive an import and an export.

import { on, upload } from "./server.js";
import { alertOf, button, download, make, notesOf, say } from "./shared.js";

const FRESH = { key: [], keysecondary: [], comment: "", content: "", constant: false, selective: true, order: 100, position: 0, disable: false };

function bookIn(text) {
  try {
    const book = JSON.parse(text);
    return { ...book, entries: { ...book.entries } };
  } catch {
    return { entries: {} };
  }
}

/** A regular expression between slashes may hold commas. */
const keysIn = (text) => (text.match(/\s*\/.+?\/[a-z]*\s*(?=,|$)|[^,]+/g) ?? []).map((key) => key.trim()).filter(Boolean);

const titleOf = ({ comment, key, content }) => comment || key.join(", ") || [...content].slice(0, 30).join("") || say("New entry");

class Editor {
  list = make("div", { id: "world-entries" });
  status = make("div", { className: "stack" });
  budget = make("input", { id: "world-budget", type: "number", min: 1, step: 1, placeholder: say("auto") });
  #book = bookIn("");
  #shown = null; // the setting's value that `#book` stands for
  #set;
  #value;

  constructor(set, value) {
    [this.#set, this.#value] = [set, value];
    on("draftchange", () => (this.#shown = null)); // even if the other draft has the same entries
    this.budget.oninput = () => {
      this.#book.token_budget = Math.floor(this.budget.valueAsNumber) > 0 ? Math.floor(this.budget.valueAsNumber) : undefined;
      this.#save();
    };
  }

  /** Draws the entries anew only if something else has changed them, so that typing is not disturbed. */
  show() {
    if (this.#value() === this.#shown) return;
    this.#shown = this.#value();
    this.#book = bookIn(this.#shown);
    this.budget.value = this.#book.token_budget ?? "";
    this.list.replaceChildren(...Object.values(this.#book.entries).map((entry) => this.#row(entry)));
    this.status.replaceChildren();
  }

  /** Returns the entries' rows. */
  add(...entries) {
    let uid = Math.max(-1, ...Object.keys(this.#book.entries).map(Number));
    const rows = entries.map((entry) => {
      uid += 1;
      this.#book.entries[uid] = { ...FRESH, ...entry, uid };
      return this.#row(this.#book.entries[uid]);
    });
    this.list.append(...rows);
    this.#save();
    return rows;
  }

  /** Adds the file's entries to those that are there, leaving out the ones that are there already. */
  async importFile(file) {
    const before = this.#book;
    try {
      const { book, notice } = await upload("world-info", file);
      if (before !== this.#book) return; // another draft was opened meanwhile
      const identity = ({ key, content }) => JSON.stringify([key, content]);
      const known = new Set(Object.values(before.entries).map(identity));
      for (const [name, value] of Object.entries(book)) before[name] ??= value;
      this.budget.value = this.#book.token_budget ?? "";
      const { length: count } = this.add(...Object.values(book.entries).filter((entry) => !known.has(identity(entry))));
      this.status.replaceChildren(...notesOf([say("Entries added: {count}.", { count }), notice].filter(Boolean)));
    } catch (error) {
      this.status.replaceChildren(...alertOf(error.message));
    }
  }

  exportFile() {
    download("world-info.json", JSON.stringify(this.#book, null, 2));
  }

  #save() {
    const isEmpty = !Object.keys(this.#book.entries).length && !this.#book.token_budget;
    this.#shown = isEmpty ? "" : JSON.stringify(this.#book);
    this.#set(this.#shown);
  }

  #row(entry) {
    const summary = make("summary", { className: entry.disable ? "slid" : "" }, titleOf(entry));
    const row = make("details", { className: "world-entry" }, summary);
    // A large lorebook has thousands of entries, so the fields are made when one is first opened.
    row.fill = () => row.children.length > 1 || row.append(this.#fields(entry, row));
    row.ontoggle = row.fill;
    return row;
  }

  #fields(entry, row) {
    const bound = (tag, properties, read) => {
      const input = make(tag, properties);
      input.oninput = () => {
        Object.assign(entry, read(input));
        Object.assign(row.firstChild, { textContent: titleOf(entry), className: entry.disable ? "slid" : "" });
        this.#save();
      };
      return input;
    };
    const keys = bound("input", { name: "keys", value: entry.key.join(", ") }, ({ value }) => ({ key: keysIn(value) }));
    const content = bound("textarea", { name: "content", rows: 3, value: entry.content }, ({ value }) => ({ content: value }));
    const tick = (name, label) => {
      const box = bound("input", { name, type: "checkbox", checked: entry[name] }, ({ checked }) => ({ [name]: checked }));
      return make("label", { className: "choice" }, box, label);
    };
    const further = entry.selective && entry.keysecondary.length ? [make("p", { className: "quiet" }, say("Secondary keys: {keys}", { keys: entry.keysecondary.join(", ") }))] : [];
    return make(
      "div",
      { className: "stack" },
      make("label", { className: "stack" }, say("Keys, separated by commas"), keys),
      ...further,
      make("label", { className: "stack" }, say("What the model should know"), content),
      make("div", { className: "bar" }, tick("constant", say("Always read")), tick("disable", say("Off")), button(say("Delete"), () => this.#remove(entry, row))),
    );
  }

  #remove(entry, row) {
    delete this.#book.entries[entry.uid];
    row.remove();
    this.#save();
    const restore = () => {
      this.add(entry);
      this.status.replaceChildren();
    };
    this.status.replaceChildren(make("p", { className: "note bar" }, say("{name} is deleted.", { name: titleOf(entry) }), button(say("Restore"), restore)));
  }
}

/** The inputs of the setting's control, as `settings.js` takes them. */
export function lorebookInputs(_, set, value) {
  const editor = new Editor(set, value);
  const file = make("input", { id: "world-file", type: "file", accept: ".json", hidden: true });
  file.onchange = async () => {
    if (file.files[0]) await editor.importFile(file.files[0]);
    file.value = "";
  };
  const addEntry = () => {
    const [row] = editor.add({});
    row.fill();
    row.open = true;
    row.querySelector("input").focus();
  };
  const buttons = [
    Object.assign(button(say("Add an entry"), addEntry), { id: "world-add" }),
    button(say("Import…"), () => file.click()),
    Object.assign(button(say("Download"), () => editor.exportFile()), { id: "world-export" }),
  ];
  const budget = make("label", { className: "bar quiet" }, make("span", { className: "spacer" }, say("Token budget")), editor.budget);
  return { beside: [], below: [make("div", { className: "stack" }, editor.list, editor.status, make("div", { className: "bar" }, ...buttons, file), budget)], show: () => editor.show() };
}
