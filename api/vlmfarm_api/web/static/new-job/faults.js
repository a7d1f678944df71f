// Puts a refusal beside the field that caused it, in the form's words.

import { FIELDS } from "./fields.js";

const SOURCES = ["adapter", "quality.dataset", "quantization.dataset", "revision", "model"];
const BY_CODE = {
  model_not_found: "model",
  model_gated: "model",
  unsupported_model: "model",
  invalid_model: "model",
  source_not_allowed: "model",
  invalid_dataset: "quantization.dataset",
};
const BY_OPTION = new Map(Object.keys(FIELDS).map((name) => [name.split(".").at(-1), name]));
// These are never plain words in a message.
const OPTION_NAME =
  /\b(?:weight_format|group_size|num_samples|max_kl|max_accuracy_drop|smallest)\b|\bmethod(?= (?:fast|best|nncf))/g;

export function clearFaults(form) {
  for (const fault of form.querySelectorAll(".fault, .alert")) fault.hidden = true;
  for (const input of form.elements) input.ariaInvalid = null;
}

/** Gives the first field that is at fault. */
export function showFaults(form, error, spec) {
  const parts = error.field ? [error.message] : error.message.split(/; (?=[\w.]+: )/);
  const inputs = parts.map((part) => {
    const [, place, rest] = part.match(/^([a-z_.]+): (.*)/s) ?? [];
    const isPlaced = Object.hasOwn(FIELDS, place) || place === "quantization" || place === "body";
    const message = isPlaced ? rest : part;
    const name = error.field ?? (Object.hasOwn(FIELDS, place) ? place : culprit(message, error.code, spec));
    const node = name ? form.querySelector(`[id="${name}-fault"]`) : form.querySelector(".alert");
    Object.assign(node, {
      textContent: message.replace(OPTION_NAME, (option) => `“${FIELDS[BY_OPTION.get(option)].label}”`),
      hidden: false,
    });
    return name && Object.assign(form.elements[name], { ariaInvalid: "true" });
  });
  return inputs.find(Boolean);
}

function culprit(message, code, spec) {
  if (code === "invalid_request" && /group size/.test(message)) return "quantization.group_size";
  const quotes = (name) => message.includes(name.split(".").reduce((part, key) => part?.[key], spec) ?? "\0");
  const [option] = message.match(OPTION_NAME) ?? [];
  return (option && BY_OPTION.get(option)) ?? (code && SOURCES.find(quotes)) ?? BY_CODE[code];
}
