import { call } from "../api.js";
import { h, render } from "../dom.js";
import { ago, bytes, duration, number, percent } from "../format.js";
import { address, badge, card, empty, figure, jobLink, recipe, table } from "../parts.js";
import { poll } from "../poll.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

export async function showQueue(main, parameters, signal) {
  const [status, search, after, before] = ["status", "search", "after", "before"].map((name) => parameters.get(name));
  const filter = { status, search };
  const body = h("div");
  const newJob = h("a", { class: "button primary writes", href: "#/new" }, "New job");
  main.append(h("div", { class: "title" }, h("h1", {}, "Queue"), searchForm(filter), newJob), body);
  await poll(signal, 2000, async () => {
    const [summary, workers, jobs] = await Promise.all([
      call("queue", { signal }),
      call("workers", { signal }),
      call("jobs", { query: { ...filter, after, before, limit: 25 }, signal }),
    ]);
    render(
      body,
      h(
        "nav",
        { class: "counts", "aria-label": "Jobs by status" },
        STATUSES.map((each) => count(summary, each, filter)),
      ),
      card("Workers", workerList(workers.items, jobs.items)),
      card("Jobs", jobList(jobs.items, filter), pager(filter, jobs)),
    );
  });
}

function searchForm(filter) {
  const input = h("input", {
    type: "search",
    "aria-label": "Search jobs",
    placeholder: "Name, model or id",
    value: filter.search,
  });
  const form = h("form", { class: "inline", role: "search" }, input, h("button", {}, "Search"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    location.hash = address("/", { ...filter, search: input.value.trim() });
  });
  return form;
}

function count(summary, status, { status: chosen, search }) {
  const total = summary.counts[status] ?? 0;
  const note = status === "queued" && total > 0 && `oldest ${duration(summary.oldest_queued_seconds)}`;
  const href = address("/", { status: status !== chosen && status, search });
  const attributes = { class: `card ${status}`, href, "aria-current": status === chosen && "true" };
  return h("a", attributes, figure(status, total.toLocaleString(), note));
}

function workerList(workers, listed) {
  const link = (id) => h("small", {}, jobLink(listed.find((job) => job.id === id) ?? { id, name: id }));
  if (!workers.length)
    return empty("No worker is alive, so jobs wait. Start one with ", h("code", {}, "vlmfarm worker"), ".");
  return table(
    {
      Worker: (worker) => [worker.id, h("small", {}, worker.cpu)],
      Jobs: (worker) => [`${worker.jobs.length} of ${worker.slots}`, worker.jobs.map(link)],
      Cores: (worker) => worker.cores,
      Memory: (worker) => bytes(worker.memory),
      "Free disk": (worker) => bytes(worker.disk),
    },
    workers,
  );
}

function jobList(jobs, { status, search }) {
  if (!jobs.length && search) return empty(`No ${status ? `${status} ` : ""}job matches “${search}”.`);
  if (!jobs.length && status) return empty(`No job is ${status}.`);
  if (!jobs.length)
    return empty("No jobs yet. ", h("a", { class: "writes", href: "#/new" }, "Compress a first model."));
  return table(
    {
      Job: (job) => [jobLink(job), h("small", {}, job.name ? job.model : recipe(job))],
      Status: (job) => badge(job.status),
      Detail: detail,
      Sent: (job) => [
        ago(job.created_at),
        job.submitted_by && h("small", {}, job.submitted_by, job.team && `, ${job.team}`),
      ],
    },
    jobs,
  );
}

function detail(job) {
  if (job.result)
    return `${bytes(job.result.size)}, KL ${number(job.result.kl)}${job.result.shared ? ", shared" : ""}${job.held ? ", held" : ""}`;
  if (job.status === "running") {
    const bar = h("progress", { value: job.progress, "aria-label": "Progress" });
    return h("span", { class: "inline" }, bar, `${job.stage ?? "starting"} ${percent(job.progress)}`);
  }
  const reason = job.why_queued ?? job.error?.message;
  return reason && h("span", { class: "clipped", title: reason }, reason);
}

function pager(filter, { previous, next }) {
  const links = [
    previous && h("a", { class: "button", href: address("/", filter) }, "Newest"),
    previous && h("a", { class: "button", href: address("/", { ...filter, before: previous }) }, "Newer"),
    next && h("a", { class: "button", href: address("/", { ...filter, after: next }) }, "Older"),
  ];
  return (previous || next) && h("nav", { class: "actions", "aria-label": "More jobs" }, links);
}
