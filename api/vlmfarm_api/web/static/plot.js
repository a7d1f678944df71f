// One model's results, as size against KL.

import { svg } from "./dom.js";
import { bytes, number } from "./format.js";
import { address, recipe } from "./parts.js";

const HEIGHT = 340;
const MARGIN = { top: 32, right: 32, bottom: 48, left: 60 };
const LABEL_CHARACTERS = 22;

/** The jobs that no other beats on both size and KL, smallest first. */
export function frontier(jobs) {
  const best = new Set();
  let last;
  for (const job of jobs.toSorted((a, b) => a.result.size - b.result.size || a.result.kl - b.result.kl)) {
    const { size, kl } = job.result;
    if (!last || kl < last.kl || (kl === last.kl && size === last.size)) {
      best.add(job);
      last = job.result;
    }
  }
  return best;
}

export function plot(jobs, best, width) {
  const sizes = jobs.map((job) => job.result.size);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const x = axis(0.98 * Math.min(...sizes), 1.02 * Math.max(...sizes) || 1, left, right, width / 130);
  const y = axis(0, 1.05 * Math.max(...jobs.map((job) => job.result.kl), 1e-6), bottom, top, 5);
  const spot = (job) => [x.place(job.result.size), y.place(job.result.kl)];
  const text = (px, py, anchor, words, more) => svg("text", { x: px, y: py, "text-anchor": anchor, ...more }, words);
  const point = (job) => {
    const [cx, cy] = spot(job);
    const title = `${job.name ?? recipe(job)}: ${bytes(job.result.size)}, KL ${number(job.result.kl)}`;
    const dot = svg("circle", { cx, cy, r: 6, class: best.has(job) && "best" });
    return svg("a", { href: address("/job", { id: job.id }), "aria-label": title }, svg("title", {}, title), dot);
  };
  return svg(
    "svg",
    { class: "plot", width, height: HEIGHT, role: "group", "aria-label": "Size against KL" },
    y.ticks.map((tick) => [
      svg("line", { x1: left, x2: right, y1: y.place(tick), y2: y.place(tick) }),
      text(left - 8, y.place(tick) + 4, "end", number(tick)),
    ]),
    x.ticks.map((tick) => text(x.place(tick), bottom + 20, "middle", bytes(tick, 4))),
    text((left + right) / 2, HEIGHT - 6, "middle", "Bundle size"),
    text(0, 12, "start", "KL, nats per token"),
    svg("polyline", { points: [...best].map(spot).join(" ") }),
    jobs.map(point),
    labels([...best, ...jobs.filter((job) => !best.has(job))], spot, width),
  );
}

/** Names each point that has room beside it. */
function labels(jobs, spot, width) {
  const taken = jobs.map(spot).map(([x, y]) => ({ from: x - 6, to: x + 6, y }));
  return jobs.map((job) => {
    const name = job.name ?? recipe(job);
    const words = name.length > LABEL_CHARACTERS ? `${name.slice(0, LABEL_CHARACTERS - 1)}…` : name;
    const [[x, y], length] = [spot(job), 7 * words.length];
    const box = [
      { from: x + 10, to: x + 10 + length, y: y - 6, x: x + 10, anchor: "start" },
      { from: x - 10 - length, to: x - 10, y: y - 6, x: x - 10, anchor: "end" },
    ].find((it) => it.from > MARGIN.left && it.to < width && !taken.some((other) => overlap(it, other)));
    if (!box) return null;
    taken.push(box);
    return svg("text", { class: "label", x: box.x, y: box.y + 4, "text-anchor": box.anchor }, words);
  });
}

function overlap(a, b) {
  return a.from < b.to && b.from < a.to && Math.abs(a.y - b.y) < 13;
}

/** Round ticks that cover `low` to `high`, and the place of a value between two pixels. */
function axis(low, high, from, to, count) {
  const rough = (high - low) / Math.max(count, 2);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  return {
    ticks: Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step),
    place: (value) => from + ((to - from) * (value / step - first)) / (last - first),
  };
}
