import { call, newIdempotencyKey } from "../api.js";
import { h, render } from "../dom.js";
import { bytes, duration } from "../format.js";
import { clearFaults, showFaults } from "../new-job/faults.js";
import { buildFields, readSpec, writeSpec } from "../new-job/fields.js";
import { estimate, isSending, send } from "../new-job/send.js";
import { card, empty, figure, optionList } from "../parts.js";
import { poll } from "../poll.js";

// The form lasts as long as the tab. Its files cannot be stored, so they last until a reload.
const DRAFT = "vlmfarm-draft";
let archives = [];

export async function showNewJob(main, parameters, signal, me) {
  main.append(h("h1", {}, "New job"));
  if (me.scope === "read")
    return main.append(
      h("p", { class: "notice" }, "Your token can only read. Sending a job needs one with the scope submit."),
    );
  const api = await poll(signal, 2000, () => call("openapi.json", { signal }));
  if (parameters.has("from")) await copyJob(parameters.get("from"), signal);
  const [kept, needs] = [h("p"), h("div", { "aria-live": "polite" })];
  const buttons = [h("button", { class: "primary" }, "Queue the job"), h("button", { type: "reset" }, "Clear")];
  const form = h(
    "form",
    { class: "card" },
    buildFields(api.components.schemas),
    kept,
    h("p", { class: "alert", role: "alert", hidden: true }),
    h("div", { class: "inline" }, buttons),
  );
  main.append(h("div", { class: "columns" }, form, card("Estimate", needs)));

  let others, key;
  let estimating = new AbortController();
  const refresh = () => {
    estimating.abort();
    estimating = new AbortController();
    showEstimate(needs, form, readSpec(form, others), estimating.signal);
  };
  // An unchanged form keeps its key, so sending it twice queues one job.
  const save = () => {
    key = newIdempotencyKey();
    sessionStorage.setItem(DRAFT, JSON.stringify(readSpec(form, others)));
  };
  const fill = (spec) => {
    others = writeSpec(form, spec);
    const { quantization, quality, ...rest } = others;
    const words = optionList({ ...rest, ...quantization, ...quality });
    render(kept, words.length > 0 && `Also kept from the earlier job: ${words.join(", ")}.`);
    save();
    refresh();
  };
  fill(JSON.parse(sessionStorage.getItem(DRAFT) ?? "{}"));
  for (const [name, file] of archives) choose(form.elements[name], file);
  form.elements.model.focus({ preventScroll: true });

  form.addEventListener("input", save);
  form.addEventListener("change", refresh);
  form.addEventListener("reset", () => fill({}));
  signal.addEventListener("abort", () => (archives = chosenFiles(form)));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSending()) return;
    const spec = readSpec(form, others);
    estimating.abort();
    clearFaults(form);
    buttons[0].ariaDisabled = "true";
    try {
      await send(spec, chosenFiles(form), api.paths["/datasets"].post, key, signal);
    } catch (error) {
      buttons[0].ariaDisabled = null;
      render(needs, empty("The job was not queued."));
      if (error.status === 401 && !signal.aborted) dispatchEvent(new HashChangeEvent("hashchange"));
      else showFaults(form, error, spec)?.focus();
    }
  });
}

async function copyJob(id, signal) {
  const job = await poll(signal, 2000, () => call(`jobs/${encodeURIComponent(id)}`, { signal }));
  sessionStorage.setItem(DRAFT, JSON.stringify(job.spec));
  archives = [];
  history.replaceState(null, "", "#/new"); // so that a reload keeps the edits
}

function chosenFiles(form) {
  return [...form.elements].filter((input) => input.files?.length).map((input) => [input.name, input.files[0]]);
}

function choose(input, file) {
  const chosen = new DataTransfer();
  chosen.items.add(file);
  input.files = chosen.files;
}

async function showEstimate(place, form, spec, signal) {
  if (!spec.model) {
    clearFaults(form);
    return render(place, empty("Name a model to see what the job needs."));
  }
  render(place, empty("Reading the model's config…"));
  try {
    const needs = await estimate(spec, signal);
    clearFaults(form);
    render(
      place,
      h(
        "div",
        { class: "figures" },
        figure("Memory", bytes(needs.memory)),
        figure("Disk", bytes(needs.disk)),
        figure("Time", duration(needs.seconds), `on ${needs.cores} cores, without downloads`),
      ),
      h("p", { class: needs.fits ? "good" : "notice" }, needs.fits ? "A live worker has the room." : needs.waiting),
    );
  } catch (error) {
    if (signal.aborted) return;
    clearFaults(form);
    if (error.status !== 422) return render(place, h("p", { class: "notice" }, error.message));
    render(place, empty("Correct the form to see what the job needs."));
    showFaults(form, error, spec);
  }
}
