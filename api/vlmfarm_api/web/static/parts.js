// Small pieces that several views show.

import { h } from "./dom.js";

export function address(path, query) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return given.size ? `#${path}?${given}` : `#${path}`;
}

export function jobLink(job) {
  return h("a", { href: address("/job", { id: job.id }) }, job.name ?? job.model);
}

export function badge(status) {
  return h("span", { class: `badge ${status}` }, status);
}

export function figure(label, value, note) {
  return h("div", { class: "figure" }, h("span", {}, label), h("strong", {}, value), note && h("small", {}, note));
}

export function card(title, ...content) {
  return h("section", { class: "card", "data-key": title, "aria-label": title }, h("h2", {}, title), content);
}

export function empty(...content) {
  return h("p", { class: "empty" }, content);
}

/** `columns` maps each heading to a function that fills its cell. At phone width a row becomes a block. */
export function table(columns, items) {
  const entries = Object.entries(columns);
  const row = (item) => entries.map(([heading, cell]) => h("td", { "data-label": heading }, cell(item)));
  return h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        entries.map(([heading]) => h("th", { scope: "col" }, heading)),
      ),
    ),
    h(
      "tbody",
      {},
      items.map((item) => h("tr", { "data-key": item.id }, row(item))),
    ),
  );
}

export function facts(named) {
  const given = Object.entries(named).filter(([, value]) => value);
  return h(
    "dl",
    { class: "facts" },
    given.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

export function verdict(quality) {
  const tone = { good: "succeeded", fair: "queued", poor: "failed" }[quality.verdict] ?? "cancelled";
  return h("span", { class: `badge ${tone}` }, quality.verdict ?? "no verdict");
}

export function scoredOn({ dataset, samples }) {
  if (dataset === "builtin") return `${samples} built-in samples`;
  return dataset ? `${samples} samples of ${dataset}` : `${samples} unseen samples`;
}

/** Those that are set, in a few words. */
export function optionList(options) {
  return Object.entries(options)
    .filter(([, value]) => value !== false && value != null)
    .map(
      ([name, value]) =>
        name.replaceAll("_", " ") +
        (value === true ? "" : ` ${typeof value === "object" ? JSON.stringify(value) : value}`),
    );
}

/** The options that the job named. */
export function recipe({ spec }) {
  const { weight_format = "int4", dataset, ...options } = spec.quantization ?? {};
  const { max_kl, max_accuracy_drop, smallest } = spec.quality ?? {};
  return [weight_format, ...optionList({ ...options, max_kl, max_accuracy_drop, smallest })].join(", ");
}
