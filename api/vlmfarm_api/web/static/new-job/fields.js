// The form's fields, and how they map to a request.

import { h } from "../dom.js";

const text = (attributes) => () => h("input", { autocapitalize: "off", spellcheck: "false", ...attributes });
const count = (attributes) => () => h("input", { type: "number", ...attributes });
const tick = () => h("input", { type: "checkbox" });
const file = () => h("input", { type: "file" });
const choice = (it) =>
  h(
    "select",
    {},
    [...new Set([it.default, ...it.enum])].map((value, index) => h("option", { value: index ? value : "" }, value)),
  );

/** By its place in the request. `fills` is the field that gets an upload's id, and `per` divides what is typed. */
export const SECTIONS = {
  Source: {
    model: {
      label: "Model",
      hint: "A hub id, an upload's id, or a folder or s3:// prefix that the farm may read.",
      control: text({ required: true, placeholder: "HuggingFaceTB/SmolVLM-256M-Instruct" }),
      wide: true,
    },
    revision: { label: "Revision", hint: "A branch, tag or commit.", control: text({ placeholder: "main" }) },
    adapter: { label: "Adapter", hint: "A LoRA to merge into the model.", control: text({ placeholder: "none" }) },
  },
  Samples: {
    "quantization.dataset": {
      label: "Sample set",
      hint: "builtin, textvqa, an upload's id or a path.",
      control: text({ placeholder: "builtin" }),
    },
    archive: {
      label: "Or upload your own",
      hint: "A zip or tar of pictures and questions.",
      control: file,
      fills: "quantization.dataset",
    },
    "quality.dataset": {
      label: "Labelled set",
      hint: "For the checks. Its answers give an accuracy.",
      control: text({ placeholder: "part of the sample set" }),
    },
    labelled_archive: {
      label: "Or upload a labelled set",
      hint: "A zip or tar, with a column of answers.",
      control: file,
      fills: "quality.dataset",
    },
  },
  Recipe: {
    "quantization.weight_format": { label: "Weight format", hint: "For the language model.", control: choice },
    "quantization.method": { label: "Method", hint: "Our solver at three efforts, or NNCF.", control: choice },
    "quantization.group_size": {
      label: "Group size",
      hint: "-1 is per channel.",
      control: count({ min: -1, placeholder: "chosen per layer" }),
    },
    "quantization.num_samples": {
      label: "Samples",
      hint: "The most to calibrate on.",
      control: (it) => count({ min: 1, max: it.maximum, placeholder: it.default })(),
    },
  },
  Targets: {
    "quality.max_kl": {
      label: "Most KL",
      hint: "From the float model, as served.",
      control: count({ min: 0, step: "any", placeholder: "none" }),
    },
    "quality.max_accuracy_drop": {
      label: "Most accuracy lost",
      hint: "In points. It needs labels.",
      control: count({ min: 0, max: 99, step: "any", placeholder: "none" }),
      per: 100,
    },
    "quality.smallest": { label: "Smallest bundle", hint: "Search below int4 too, within the targets.", control: tick },
    "quality.publish_samples": {
      label: "Show my samples",
      hint: "Put your pictures and answers in the report.",
      control: tick,
    },
  },
  Job: {
    name: { label: "Name", hint: "Optional.", control: text({ maxlength: 200 }) },
    priority: {
      label: "Priority",
      hint: "Higher runs first.",
      control: count({ min: -100, max: 100, placeholder: "0" }),
    },
    hold: { label: "Hold", hint: "Publish nothing until it is released.", control: tick },
  },
};
export const FIELDS = Object.assign({}, ...Object.values(SECTIONS));
const OPTIONS = Object.keys(FIELDS).filter((name) => !FIELDS[name].fills);

export function buildFields(schemas) {
  const field = ([name, { label, hint, control, wide }]) => {
    const input = Object.assign(control(schemas.Quantization.properties[name.split(".").at(-1)]), { id: name, name });
    input.setAttribute("aria-describedby", `${name}-fault ${name}-hint`);
    const fault = h("small", { id: `${name}-fault`, class: "fault", role: "alert", hidden: true });
    return h(
      "div",
      { class: wide ? "field wide" : "field" },
      h("label", { for: name }, label),
      input,
      fault,
      h("small", { id: `${name}-hint` }, hint),
    );
  };
  return Object.entries(SECTIONS).map(([title, fields]) =>
    h("fieldset", { class: "fields" }, h("legend", {}, title), Object.entries(fields).map(field)),
  );
}

function placeOf(spec, name) {
  const [first, second] = name.split(".");
  return second ? [(spec[first] ??= {}), second] : [spec, first];
}

/** `others` with what the user changed: the defaults are the farm's. */
export function readSpec(form, others) {
  const spec = structuredClone(others);
  for (const name of OPTIONS) {
    const [input, [section, key]] = [form.elements[name], placeOf(spec, name)];
    if (input.type === "checkbox" ? !input.checked : !input.value.trim()) continue;
    const read = { checkbox: () => true, number: () => rounded(input.valueAsNumber / (FIELDS[name].per ?? 1)) }[
      input.type
    ];
    section[key] = read ? read() : input.value.trim();
  }
  return spec;
}

/** Fills the form, and gives the options that it has no field for. */
export function writeSpec(form, spec) {
  const others = structuredClone(spec);
  for (const name of OPTIONS) {
    const [input, [section, key]] = [form.elements[name], placeOf(others, name)];
    const value = section[key] ?? "";
    if (input.type === "checkbox") input.checked = Boolean(value);
    else input.value = typeof value === "number" ? rounded(value * (FIELDS[name].per ?? 1)) : value;
    if (input.selectedIndex < 0) input.selectedIndex = 0;
    delete section[key];
  }
  return others;
}

function rounded(value) {
  return Number(value.toPrecision(12));
}
