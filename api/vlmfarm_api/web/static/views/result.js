// A finished job: what to decide by, how to take the bundle, and its report.

import { authorizeDownload, request } from "../api.js";
import { h } from "../dom.js";
import { bytes, number, percent } from "../format.js";
import { address, card, empty, facts, figure, optionList, scoredOn, verdict } from "../parts.js";
import { poll } from "../poll.js";

const REPORT = "report.html";
const SHOWN_ANSWERS = 2;

export function resultCards(job) {
  return [resultCard(job), shippingCard(job)];
}

function resultCard(job) {
  const { size, summary, manifest } = job.result;
  const { quality, source, runtimes, calibration } = manifest;
  const { accuracy } = quality;
  const speed = runtimes.find((figures) => figures.pictures) ?? runtimes[0];
  const differing = manifest.examples
    .filter((example) => example.answer !== example.float_answer)
    .slice(0, SHOWN_ANSWERS);
  return card(
    "Result",
    h("p", { class: "verdict" }, verdict(quality), " ", summary),
    h(
      "div",
      { class: "figures" },
      accuracy
        ? figure(
            "Accuracy",
            percent(accuracy.bundle, 1),
            `the float model's is ${percent(accuracy.float_model, 1)}; a drop of ${number(100 * accuracy.drop, 2)} ± ${number(100 * accuracy.drop_error, 2)} points`,
          )
        : figure("Accuracy", "–", "the samples have no labels"),
      figure("KL from the float model", number(quality.kl), `± ${number(quality.kl_error, 2)} nats per token`),
      speed &&
        figure(
          speed.pictures ? "First token, with a picture" : "First token",
          `${number(speed.first_token_seconds)} s`,
          speed.tokens_per_second && `then ${number(speed.tokens_per_second)} tokens a second`,
        ),
      figure("Size", bytes(size), `from ${bytes(source.weights_size)} of weights`),
    ),
    h("p", {}, `Scored on ${scoredOn(quality)}.`, quality.dataset === "builtin" && " They are not your traffic."),
    quality.runaways > 0 &&
      h("p", { class: "notice" }, `${quality.runaways} of its answers loop or never end where the float model's do not.`),
    differing.length > 0 && [h("h3", {}, "The answers that differ most"), differing.map(answers)],
    facts({
      Recipe: optionList(manifest.recipe).join(", "),
      Calibration: calibration ? `${calibration.samples} samples` : "none",
      Repairs: manifest.repairs.map((repair) => repair.action).join(" "),
      Revision: source.revision,
    }),
    h("a", { href: address("/compare", { model: job.model }) }, "Compare with other results"),
  );
}

function answers({ question, float_answer, answer }) {
  const column = (label, text) => h("div", {}, h("small", {}, label), h("pre", { tabindex: 0 }, text));
  return h(
    "div",
    { class: "answers" },
    column("Question", question),
    column("Float model", float_answer),
    column("This bundle", answer),
  );
}

function shippingCard(job) {
  const download = (path, name, words) =>
    h("a", { class: "button", href: `jobs/${job.id}/${path}`, download: name }, words);
  const farm = new URL(".", location).href.replace(/\/$/, "");
  const quoted = /^[\w:/.%-]+$/.test(farm) ? farm : `'${farm.replaceAll("'", "%27")}'`;
  return card(
    "Take the bundle",
    job.held &&
      h(
        "p",
        { class: "notice" },
        "It is held: you can download it, but it stays out of the feed and the registries until it is released.",
      ),
    h(
      "div",
      { class: "inline" },
      h("pre", { id: "pull" }, `vlmfarm pull ${job.id} ./bundle --url ${quoted}`),
      h("button", { type: "button", id: "copy" }, "Copy"),
    ),
    job.submitted_by && h("small", {}, "The command reads your token from VLMFARM_TOKEN."),
    h(
      "p",
      { class: "downloads" },
      download("bundle.tar", `${job.id}.tar`, "Download the bundle"),
      hasReport(job) && download(`artifacts/${REPORT}`, `${job.id}-${REPORT}`, "Download the report"),
    ),
    h("small", {}, job.result.uri),
  );
}

export function onResultClick({ target }) {
  if (target.download) authorizeDownload(target);
  if (target.id !== "copy") return;
  // navigator.clipboard exists only on HTTPS and loopback.
  getSelection().selectAllChildren(document.querySelector("#pull"));
  if (document.execCommand("copy")) target.textContent = "Copied";
}

function hasReport(job) {
  return job.result.manifest.files.some((file) => file.path === REPORT);
}

export async function showReport(place, job, signal) {
  let content = empty("This bundle has no report.");
  try {
    if (hasReport(job)) content = frame((await poll(signal, 5000, () => readReport(job, signal))).text, signal);
  } catch (error) {
    content = h("p", { class: "notice" }, error.message);
  }
  place.append(card("Quality report", content));
}

function readReport(job, signal) {
  return request(`jobs/${job.id}/artifacts/${REPORT}`, { signal, seconds: 30 }).catch((error) => {
    // A damaged file will not mend itself.
    throw error.code === "internal" ? new Error(error.message) : error;
  });
}

function frame(page, signal) {
  // The sandbox runs no script. `allow-same-origin` only lets this page measure the report's height.
  const node = h("iframe", { title: "Quality report", sandbox: "allow-same-origin", srcdoc: page });
  node.addEventListener("load", () => {
    const root = node.contentDocument.documentElement;
    const fit = () => (node.style.height = `${root.offsetHeight}px`);
    addEventListener("resize", fit, { signal });
    root.addEventListener("toggle", fit, true);
    fit();
  });
  return node;
}
