import { collect } from "../api.js";
import { h, render } from "../dom.js";
import { bytes, number, percent } from "../format.js";
import { address, card, empty, jobLink, recipe, table } from "../parts.js";
import { frontier, plot } from "../plot.js";
import { poll } from "../poll.js";

const MOST = 500;

export async function showCompare(main, parameters, signal) {
  const succeeded = (model, most) => collect("jobs", { query: { status: "succeeded", model, limit: 100 }, most, signal });
  await poll(signal, 2000, async () => {
    const recent = await succeeded(null, 200);
    const model = parameters.get("model") ?? recent[0]?.model;
    const jobs = model ? await succeeded(model, MOST) : [];
    main.append(h("div", { class: "title" }, h("h1", {}, "Compare"), model && chooser(model, recent)));
    if (jobs.length) showResults(main, jobs, signal);
    else main.append(card("Results", empty("Results appear here once a job has succeeded.")));
    return true;
  });
}

function chooser(model, recent) {
  const models = [...new Set([model, ...recent.map((job) => job.model)])].sort();
  const options = models.map((name) => h("option", { value: name, selected: name === model }, name));
  const select = h("select", { "aria-label": "Model" }, options);
  const form = h("form", { class: "inline" }, select, h("button", {}, "Show"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    location.hash = address("/compare", { model: select.value });
  });
  return form;
}

function showResults(main, jobs, signal) {
  const best = frontier(jobs);
  const place = h("div");
  const columns = {
    Job: (job) => [jobLink(job), h("small", {}, recipe(job))],
    Size: (job) => bytes(job.result.size),
    KL: (job) => number(job.result.kl),
    "Top-1": (job) => percent(job.result.top1, 1),
    Frontier: (job) => best.has(job) && h("span", { class: "badge succeeded" }, "unbeaten"),
  };
  const note = "Lower and further left is better. No other result is both smaller and closer to the float model than a filled point. KL is comparable only between jobs checked on the same samples.";
  main.append(
    card("Size against KL", place, h("small", {}, note, jobs.length >= MOST && ` These are the newest ${jobs.length} results.`)),
    card("Results", table(columns, jobs.toSorted((a, b) => a.result.kl - b.result.kl))),
  );
  const draw = () => render(place, plot(jobs, best, place.clientWidth));
  addEventListener("resize", draw, { signal });
  draw();
}
