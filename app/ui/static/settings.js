// The settings' current values, kept in step with Gradio's widgets through `window.solotron`.

import { byId } from "./shared.js";

export const settings = {};

export function restoreSettings(stored) {
  for (const name in settings) settings[name] = stored[name] ?? settings[name];
  byId("refresh-settings")?.click();
}

export function linkSettings(defaults, presets, onChange) {
  Object.assign(settings, defaults);
  const values = () => Object.values(settings);
  const matches = (preset) => Object.entries(preset).every(([name, value]) => settings[name] === value);
  window.solotron = {
    values,
    /** Returns the preset that the settings now equal, if any. */
    set(name, value) {
      if (settings[name] !== value) {
        settings[name] = value;
        onChange();
      }
      return [Object.keys(presets).find((key) => matches(presets[key])) ?? null];
    },
    applyPreset(name) {
      Object.assign(settings, presets[name]);
      onChange();
      return values();
    },
  };
}
