import { call } from "../api.js";
import { h, render } from "../dom.js";
import { ago, bytes, duration, number, percent } from "../format.js";
import { address, badge, card, empty, figure, jobLink, recipe, table } from "../parts.js";
import { poll } from "../poll.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

export async function showQueue(main, parameters, signal) {
  const [status, after] = [parameters.get("status"), parameters.get("after")];
  await poll(signal, 2000, async () => {
    const [summary, workers, jobs] = await Promise.all([
      call("queue", { signal }),
      call("workers", { signal }),
      call("jobs", { query: { status, after, limit: 25 }, signal }),
    ]);
    render(
      main,
      h("div", { class: "title" }, h("h1", {}, "Queue"), h("a", { class: "button primary", href: "#/new" }, "New job")),
      h("nav", { class: "counts", "aria-label": "Jobs by status" }, STATUSES.map((each) => count(summary, each, status))),
      card("Workers", workerList(workers.items)),
      card("Jobs", jobList(jobs.items, status), pager(status, after, jobs.next)),
    );
  });
}

function count(summary, status, chosen) {
  const total = summary.counts[status] ?? 0;
  const note = status === "queued" && total > 0 && `oldest ${duration(summary.oldest_queued_seconds)}`;
  const href = address("/", { status: status !== chosen && status });
  const attributes = { class: `card ${status}`, href, "aria-current": status === chosen && "true" };
  return h("a", attributes, figure(status, total.toLocaleString(), note));
}

function workerList(workers) {
  if (!workers.length) return empty("No worker is alive, so jobs wait. Start one with ", h("code", {}, "vlmfarm worker"), ".");
  return table(
    {
      Worker: (worker) => [worker.id, h("small", {}, worker.cpu)],
      Jobs: (worker) => `${worker.jobs.length} of ${worker.slots}`,
      Cores: (worker) => worker.cores,
      Memory: (worker) => bytes(worker.memory),
      "Free disk": (worker) => bytes(worker.disk),
    },
    workers,
  );
}

function jobList(jobs, status) {
  if (!jobs.length && status) return empty(`No job is ${status}.`);
  if (!jobs.length) return empty("No jobs yet. ", h("a", { href: "#/new" }, "Compress a first model"), ".");
  return table(
    {
      Job: (job) => [jobLink(job), h("small", {}, job.name ? job.model : recipe(job))],
      Status: (job) => badge(job.status),
      Detail: detail,
      Sent: (job) => [ago(job.created_at), job.submitted_by && h("small", {}, job.submitted_by)],
    },
    jobs,
  );
}

function detail(job) {
  if (job.result) return `${bytes(job.result.size)}, KL ${number(job.result.kl)}`;
  if (job.status === "running") {
    const bar = h("progress", { value: job.progress, "aria-label": "Progress" });
    return h("span", { class: "inline" }, bar, `${job.stage ?? "starting"} ${percent(job.progress)}`);
  }
  const reason = job.waiting ?? job.error?.message;
  return reason && h("span", { class: "clipped", title: reason }, reason);
}

function pager(status, after, next) {
  const links = [
    after && h("a", { class: "button", href: address("/", { status }) }, "Newest"),
    next && h("a", { class: "button", href: address("/", { status, after: next }) }, "Older"),
  ];
  return (after || next) && h("nav", { class: "actions", "aria-label": "More jobs" }, links);
}
