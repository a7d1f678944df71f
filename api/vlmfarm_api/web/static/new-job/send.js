// Checks a job, uploads its sets and queues it. This goes on while the user is on another page.

import { ApiError, call } from "../api.js";
import { h, render } from "../dom.js";
import { bytes } from "../format.js";
import { address } from "../parts.js";
import { hasChanged, whyUnusable } from "./archive.js";
import { FIELDS } from "./fields.js";

const banner = document.querySelector("#sending");
const uploaded = new WeakMap();
let sending = false;

addEventListener("beforeunload", (event) => sending && event.preventDefault());
addEventListener("hashchange", () => sending || say());

export const isSending = () => sending;

export function say(...content) {
  render(banner, content);
  banner.hidden = !content.length;
}

/** Throws the refusal that the job is sure to meet. */
export async function estimate(spec, signal) {
  const needs = await call("jobs/estimate", { method: "POST", json: spec, signal, seconds: 60 });
  if (needs.error) throw new ApiError(422, needs.error.message, needs.error.code);
  return needs;
}

/** `archives` are the chosen files, by field. `left` tells whether the user has left the form. */
export async function send(spec, archives, limits, key, left) {
  sending = true;
  try {
    say("Checking the job…");
    await check(spec, archives, limits);
    for (const [field, file] of archives) {
      say(`Uploading ${file.name}, ${bytes(file.size)}. The job is queued when that ends, so keep this tab open.`);
      spec[sectionOf(field)].dataset = await upload(field, file);
    }
    const job = await call("jobs", { method: "POST", json: spec, headers: { "Idempotency-Key": key }, seconds: 60 });
    if (left.aborted)
      say("Your job is queued: ", h("a", { href: address("/job", { id: job.id }) }, job.name ?? job.model));
    else location.hash = address("/job", { id: job.id });
  } catch (error) {
    if (left.aborted) say(`Your job was not queued. ${error.message} `, h("a", { href: "#/new" }, "Back to the form"));
    else say();
    throw error;
  } finally {
    sending = false;
  }
}

async function check(spec, archives, limits) {
  for (const [field, file] of archives) {
    const cause = spec[sectionOf(field)].dataset
      ? "Name a set or upload one, but not both."
      : await whyUnusable(file, limits);
    if (cause) throw Object.assign(new Error(cause), { field });
  }
  // A source that is away is no reason to refuse: the queued job waits for it.
  await estimate(spec).catch((error) => {
    if (!error.mayPass) throw error;
  });
}

async function upload(field, file) {
  const request = {
    method: "POST",
    query: { name: file.name },
    body: file,
    headers: { "Content-Type": "application/octet-stream" },
    seconds: 0,
  };
  try {
    if (!uploaded.has(file)) uploaded.set(file, (await call("datasets", request)).id);
    return uploaded.get(file);
  } catch (error) {
    if (await hasChanged(file)) error.message = await whyUnusable(file);
    throw Object.assign(error, { field });
  }
}

function sectionOf(field) {
  return FIELDS[field].fills.split(".")[0];
}
