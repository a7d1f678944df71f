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
    h("thead", {}, h("tr", {}, entries.map(([heading]) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, items.map((item) => h("tr", { "data-key": item.id }, row(item)))),
  );
}

/** The options that the job named, in a few words. */
export function recipe(job) {
  const { weight_format = "int4", ...options } = job.spec.quantization ?? {};
  const words = Object.entries({ ...options, max_kl: job.spec.quality?.max_kl })
    .filter(([, value]) => value !== false && value != null)
    .map(([name, value]) => name.replaceAll("_", " ") + (value === true ? "" : ` ${value}`));
  return [weight_format, ...words].join(", ");
}
