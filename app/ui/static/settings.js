// The settings' controls. The values belong to the history.

import { byId, make, say } from "./shared.js";
import { lorebookInputs } from "./world_info.js";

function numberInputs({ label, min, max, step }, set, value) {
  const box = make("input", { type: "number", step, ariaLabel: label });
  const slider = make("input", { type: "range", min, max, step, ariaLabel: label });
  slider.oninput = () => set(slider.valueAsNumber);
  // The box takes more than the slider's useful range. While it is blank, the last value stays.
  box.oninput = () => box.value !== "" && set(box.valueAsNumber);
  box.onblur = () => (box.value = value());
  const show = () => {
    slider.value = value();
    if (box.valueAsNumber !== value()) box.value = value();
  };
  return { beside: [box], below: [slider], show };
}

function switchInputs({ label }, set, value) {
  const box = make("input", { type: "checkbox", ariaLabel: label, oninput: () => set(box.checked) });
  return { beside: [box], below: [], show: () => (box.checked = value()) };
}

function textInputs({ label, lines }, set, value) {
  const box = make(lines > 1 ? "textarea" : "input", { rows: lines, ariaLabel: label, oninput: () => set(box.value) });
  return { beside: [], below: [box], show: () => box.value !== value() && (box.value = value()) };
}

const INPUTS = { number: numberInputs, switch: switchInputs, text: textInputs, lorebook: lorebookInputs };

/** `owner` has `settings` and `set(changes)`. `show` brings the control up to date. */
export function controlOf(field, owner, prefix = "") {
  const set = (value) => owner.set({ [field.name]: value });
  const { beside, below, show } = INPUTS[field.kind](field, set, () => owner.settings[field.name]);
  const title = make("label", { className: "bar" }, make("span", { className: "spacer" }, field.label), ...beside);
  const info = make("p", { className: "quiet" }, field.info);
  return { show, element: make("div", { id: `${prefix}setting-${field.name}`, className: "setting" }, title, info, ...below) };
}

export class SettingsPanel {
  #history;
  #fields;
  #fresh;
  #presets;
  #shows = [];
  #shown = null;
  #overruled = make("p", { className: "note" });

  constructor(history, { fields, presets, fresh }) {
    [this.#history, this.#fields, this.#fresh] = [history, fields, fresh];
    this.#presets = Object.entries(presets).map(([name, values]) => {
      const radio = make("input", { type: "radio", name: "preset", oninput: () => history.set(values) });
      return { values, radio, label: make("label", { className: "choice" }, radio, say(name)) };
    });
    const controls = (always) => fields.filter(({ alwaysShown }) => alwaysShown === always).map((field) => this.#controlOf(field));
    byId("settings").replaceChildren(
      make("fieldset", { className: "setting bar" }, make("legend", {}, say("Preset")), ...this.#presets.map(({ label }) => label)),
      ...controls(true),
      make("details", {}, make("summary", {}, say("All settings")), ...controls(false)),
    );
    byId("setting-temperature").append(this.#overruled);
  }

  /** A value for every control. A draft from before a setting existed was written with its default. */
  complete(stored = this.#fresh) {
    const values = Object.fromEntries(this.#fields.map(({ name, value }) => [name, stored[name] ?? value]));
    return stored.greedy ? { ...values, temperature: 0 } : values; // format 1 has that switch
  }

  draw() {
    const { settings } = this.#history;
    if (settings === this.#shown) return;
    this.#shown = settings;
    for (const show of this.#shows) show();
    for (const { values, radio } of this.#presets) {
      radio.checked = Object.entries(values).every(([name, value]) => settings[name] === value);
    }
    Object.assign(this.#overruled, { hidden: settings.top_k !== 1, textContent: say("This has no effect while Top-k is 1.") });
    this.blame(null);
  }

  /** Mark the control that an error names. */
  blame(name) {
    document.querySelector("#settings .blamed")?.classList.remove("blamed");
    const control = byId(`setting-${name}`);
    control?.classList.add("blamed");
    control?.closest("details")?.setAttribute("open", "");
  }

  #controlOf(field) {
    const { element, show } = controlOf(field, this.#history);
    this.#shows.push(show);
    return element;
  }
}
