// The settings' current values, by name, and their controls. All of it works without the server.

import { make, say } from "./shared.js";

export const settings = {};
const controls = new Map(); // by name: {label, show(value)}
const defaults = {};
let presets = [];
let forNewDrafts = {};
let onChange = () => {};

export const whenSettingsChange = (handler) => (onChange = handler);
export const labelOf = (name) => controls.get(name)?.label;

/** A draft from before a setting existed was written with its default. */
export const adoptSettings = (stored) => restoreSettings(stored ? { ...defaults, ...stored } : forNewDrafts);

function restoreSettings(stored) {
  for (const name in settings) settings[name] = stored[name] ?? settings[name];
  for (const [name, control] of controls) control.show(settings[name]);
  showPreset();
}

function showPreset() {
  for (const { values, radio } of presets) {
    radio.checked = Object.entries(values).every(([name, value]) => settings[name] === value);
  }
}

function set(name, value) {
  settings[name] = value;
  showPreset();
  onChange(name);
}

function numberInputs({ name, label, min, max, step }) {
  const box = make("input", { type: "number", step, ariaLabel: label });
  const slider = make("input", { type: "range", min, max, step, ariaLabel: label });
  const show = (value) => (box.value = slider.value = value);
  slider.oninput = () => set(name, show(slider.valueAsNumber));
  // The box takes more than the slider's useful range. While it is blank, the last value stays.
  box.oninput = () => box.value !== "" && set(name, (slider.value = box.valueAsNumber));
  box.onblur = () => show(settings[name]);
  return { beside: [box], below: [slider], show };
}

function switchInputs({ name, label }) {
  const box = make("input", { type: "checkbox", ariaLabel: label, oninput: () => set(name, box.checked) });
  return { beside: [box], below: [], show: (value) => (box.checked = value) };
}

function textInputs({ name, label, lines }) {
  const box = make(lines > 1 ? "textarea" : "input", { ariaLabel: label, oninput: () => set(name, box.value) });
  return { beside: [], below: [box], show: (value) => (box.value = value) };
}

const INPUTS = { number: numberInputs, switch: switchInputs, text: textInputs };

function controlOf(field) {
  const { beside, below, show } = INPUTS[field.kind](field);
  controls.set(field.name, { label: field.label, show });
  settings[field.name] = defaults[field.name] = field.value;
  const title = make("label", { className: "bar" }, make("span", { className: "spacer" }, field.label), ...beside);
  const info = make("p", { className: "quiet" }, field.info);
  return make("div", { id: `setting-${field.name}`, className: "setting" }, title, info, ...below);
}

function presetOf([name, values]) {
  const oninput = () => (restoreSettings(values), onChange());
  return { name, values, radio: make("input", { type: "radio", name: "preset", oninput }) };
}

export function mountSettings(element, fields, presetValues, fresh) {
  forNewDrafts = fresh;
  presets = Object.entries(presetValues).map(presetOf);
  const choices = presets.map(({ name, radio }) => make("label", { className: "choice" }, radio, say(name)));
  const rest = fields.filter((field) => !field.alwaysShown);
  element.replaceChildren(
    make("fieldset", { className: "setting bar" }, make("legend", {}, say("Preset")), ...choices),
    ...fields.filter((field) => field.alwaysShown).map(controlOf),
    make("details", {}, make("summary", {}, say("All settings")), ...rest.map(controlOf)),
  );
  restoreSettings(fresh);
}
