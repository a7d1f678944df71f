import { call, collect, request } from "../api.js";
import { h, render } from "../dom.js";
import { clock, duration, percent, secondsBetween } from "../format.js";
import { address, badge, card, empty, facts, recipe, table } from "../parts.js";
import { poll } from "../poll.js";
import { JobActions } from "./job-actions.js";
import { onResultClick, resultCards, showReport } from "./result.js";

const STAGES = ["fetch", "export", "calibrate", "compress", "page", "verify", "publish"];
const LOG_CHARACTERS = 100_000;

export async function showJob(main, parameters, signal, me) {
  const path = `jobs/${encodeURIComponent(parameters.get("id"))}`;
  const [summary, report, record] = [h("div"), h("div"), h("div")];
  const log = new Log(path, signal);
  const events = [];
  let job;
  const draw = () =>
    render(
      summary,
      heading(job, actions.buttons(job)),
      actions.message(),
      job.result && resultCards(job),
      progressCard(job, events),
      deliveriesCard(job),
    );
  const actions = new JobActions(path, me, signal, (changed) => {
    job = changed ?? job;
    draw();
  });
  main.append(summary, report, record);
  summary.addEventListener("click", (event) => actions.onClick(event));
  summary.addEventListener("click", onResultClick);

  // Any job can change from elsewhere, by a retry or a release. One that has succeeded seldom does.
  let reportShown = false;
  let skips = 0;
  await poll(signal, 1000, async () => {
    if (skips-- > 0) return;
    job = await call(path, { signal });
    events.push(...(await collect(`${path}/events`, { query: { after: events.at(-1)?.id }, signal })));
    draw();
    if (job.result && !reportShown) {
      reportShown = true;
      showReport(report, job, signal);
    }
    await log.read();
    log.showWith(() => render(record, card("History", history(events)), card("Log", log.node())));
    skips = job.status === "succeeded" && !job.held ? 4 : 0;
  });
}

function heading(job, buttons) {
  return [
    h(
      "div",
      { class: "title" },
      h("h1", {}, job.name ?? job.model),
      h("span", { role: "status" }, badge(job.status)),
      job.held && h("span", { class: "badge queued" }, "held"),
      h("div", { class: "actions" }, buttons),
    ),
    facts({
      Model: job.model,
      Adapter: job.spec.adapter,
      Options: recipe(job),
      Id: job.id,
      Team: job.team,
      Sent: new Date(job.created_at).toLocaleString() + (job.submitted_by ? ` by ${job.submitted_by}` : ""),
      Attempt: job.attempt > 0 && job.attempt + (job.worker ? `, on ${job.worker}` : ""),
      Metadata: Object.keys(job.metadata).length > 0 && JSON.stringify(job.metadata),
    }),
  ];
}

function progressCard(job, events) {
  if (job.result?.shared) {
    const maker = h("a", { href: address("/job", { id: job.result.made_by }) }, "an earlier job");
    return card(
      "Stages",
      h(
        "p",
        {},
        "Nothing was compressed: this job shares the bundle of ",
        maker,
        " with the same model, samples and options.",
      ),
    );
  }
  const reached = job.status === "succeeded" ? STAGES.length : job.status === "queued" ? -1 : STAGES.indexOf(job.stage);
  const seconds = job.result?.manifest.timings ?? stageSeconds(job, events);
  const step = (stage, index) =>
    h(
      "li",
      {
        class: index < reached ? "done" : index === reached && job.status,
        "aria-current": index === reached && "step",
      },
      stage,
      index <= reached && stage in seconds && h("small", {}, duration(seconds[stage])),
    );
  return card(
    "Stages",
    h("ol", { class: "stages" }, STAGES.map(step)),
    job.status === "running" && [
      h("progress", { value: job.progress, "aria-label": "Progress" }),
      h(
        "p",
        { class: "spread" },
        h("span", {}, job.message),
        h("span", {}, percent(job.progress), timeLeft(job, events)),
      ),
    ],
    job.status === "queued" && h("p", { class: job.waiting && "notice" }, job.why_queued),
    job.status === "failed" && h("p", { class: "alert" }, h("strong", {}, job.error.code), " ", job.error.message),
  );
}

function stageSeconds(job, events) {
  const steps = events.filter((event) => event.attempt === job.attempt && event.kind === "progress");
  const seconds = {};
  steps.forEach((event, index) => {
    const until = steps[index + 1]?.time ?? job.finished_at;
    seconds[event.stage] = (seconds[event.stage] ?? 0) + secondsBetween(event.time, until);
  });
  return seconds;
}

function timeLeft(job, events) {
  const start = events.findLast((event) => event.kind === "started");
  if (!start || job.progress < 0.1) return "";
  return `, about ${duration((secondsBetween(start.time) * (1 - job.progress)) / job.progress)} left`;
}

function deliveriesCard({ deliveries }) {
  const columns = {
    Target: (it) => it.target,
    Event: (it) => it.event,
    Status: (it) => it.status,
    Detail: (it) => it.detail,
  };
  return deliveries?.length > 0 && card("Deliveries", table(columns, deliveries));
}

function history(events) {
  const line = (event) =>
    h("li", {}, h("time", {}, clock(event.time)), h("strong", {}, event.kind), h("span", {}, event.message));
  return h("ol", { class: "history" }, events.filter((event) => event.kind !== "progress").map(line));
}

class Log {
  text = "";
  cut = false;

  constructor(path, signal) {
    Object.assign(this, { path, signal });
  }

  async read() {
    for (;;) {
      const { text: more, headers } = await request(`${this.path}/logs`, {
        query: { after: this.cursor },
        signal: this.signal,
      });
      if (!more) return;
      this.cursor = headers.get("Log-Cursor");
      this.cut ||= this.text.length + more.length > LOG_CHARACTERS;
      this.text = (this.text + more).slice(-LOG_CHARACTERS);
    }
  }

  node() {
    if (!this.text) return empty("The engine has written nothing.");
    const note =
      this.cut && h("small", {}, "This is the end of the log. ", h("code", {}, "vlmfarm logs"), " prints it all.");
    return [h("pre", { id: "log", tabindex: 0 }, this.text), note];
  }

  /** Keeps to the end of the log, unless the user has scrolled up. */
  showWith(draw) {
    const before = document.querySelector("#log");
    const atEnd = !before || before.scrollHeight - before.scrollTop - before.clientHeight < 20;
    draw();
    const after = document.querySelector("#log");
    if (after && atEnd) after.scrollTop = after.scrollHeight;
  }
}
