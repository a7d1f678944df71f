// A finished job's figures and quality report.

import { call, request } from "../api.js";
import { h } from "../dom.js";
import { bytes, number, percent } from "../format.js";
import { address, card, empty, figure } from "../parts.js";

export function resultCard(job) {
  const { uri, size, manifest } = job.result;
  const { quality, checks, source } = manifest;
  const passed = checks.filter((check) => check.passed);
  return card(
    "Result",
    h(
      "div",
      { class: "figures" },
      quality.verdict && figure("Verdict", quality.verdict, quality.dataset === "builtin" ? "on built-in samples" : "on your samples"),
      quality.accuracy && figure("Accuracy", percent(quality.accuracy.bundle, 1), `the float model's is ${percent(quality.accuracy.float_model, 1)}`),
      figure("Size", bytes(size), `from ${bytes(source.weights_size)} of weights`),
      figure("KL from the float model", number(quality.kl), `± ${number(quality.kl_error, 2)} nats per token`),
      figure("Top-1 agreement", percent(quality.top1, 1), `on ${quality.samples} unseen samples`),
      figure("Checks passed", `${passed.length} of ${checks.length}`, "on the saved files"),
    ),
    h("pre", {}, `vlmfarm pull ${job.id} ./bundle`),
    h("p", { class: "spread" }, h("small", {}, uri), h("a", { href: address("/compare", { model: job.model }) }, "Compare with other results")),
  );
}

export async function reportCard(path, signal) {
  const report = (await call(`${path}/artifacts`, { signal })).items.find((file) => file.path === "report.html");
  if (!report) return card("Quality report", empty("This bundle has no report."));
  const page = await (await request(`.${report.url}`, { signal })).text();
  // The sandbox runs no script. `allow-same-origin` only lets this page measure the report's height.
  const frame = h("iframe", { title: "Quality report", sandbox: "allow-same-origin", srcdoc: page });
  frame.addEventListener("load", () => {
    const root = frame.contentDocument.documentElement;
    const fit = () => (frame.style.height = `${root.offsetHeight}px`);
    addEventListener("resize", fit, { signal });
    root.addEventListener("toggle", fit, true);
    fit();
  });
  return card("Quality report", frame);
}
