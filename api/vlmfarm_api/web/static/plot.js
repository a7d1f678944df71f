// One model's results, as size against KL.

import { svg } from "./dom.js";
import { bytes, number } from "./format.js";
import { address, recipe } from "./parts.js";

const HEIGHT = 340;
const MARGIN = { top: 32, right: 32, bottom: 48, left: 60 };
const LABEL_CHARACTERS = 22;

/** The results that no other beats on both size and KL, smallest first. Only weights count: a report's bytes are no cost. */
export function frontier(results) {
  const best = new Set();
  let last;
  for (const result of results.toSorted((a, b) => a.weights_size - b.weights_size || a.quality.kl - b.quality.kl)) {
    const ties = result.quality.kl === last?.quality.kl && result.weights_size === last.weights_size;
    if (!last || ties || result.quality.kl < last.quality.kl) best.add((last = result));
  }
  return best;
}

export function plot(results, best, width) {
  const sizes = results.map((result) => result.size);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const x = axis(0.98 * Math.min(...sizes), 1.02 * Math.max(...sizes) || 1, left, right, width / 130);
  const y = axis(
    0,
    1.05 * Math.max(...results.map(({ quality }) => quality.kl + quality.kl_error), 1e-6),
    bottom,
    top,
    5,
  );
  const spot = (result) => [x.place(result.size), y.place(result.quality.kl)];
  const text = (px, py, anchor, words, more) => svg("text", { x: px, y: py, "text-anchor": anchor, ...more }, words);
  const point = (result) => {
    const [cx, cy] = spot(result);
    const title = `${result.name ?? recipe(result)}: ${bytes(result.size)}, KL ${number(result.quality.kl)}`;
    const dot = svg("circle", { cx, cy, r: 6, class: best.has(result) && "best" });
    return svg("a", { href: address("/job", { id: result.id }), "aria-label": title }, svg("title", {}, title), dot);
  };
  const interval = ({ size, quality: { kl, kl_error } }) =>
    svg("line", {
      class: "interval",
      x1: x.place(size),
      x2: x.place(size),
      y1: y.place(Math.max(0, kl - kl_error)),
      y2: y.place(kl + kl_error),
    });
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
    results.map(interval),
    results.map(point),
    labels([...best, ...results.filter((result) => !best.has(result))], spot, width),
  );
}

/** Names each point that has room beside it. */
function labels(results, spot, width) {
  const taken = results.map(spot).map(([x, y]) => ({ from: x - 6, to: x + 6, y }));
  return results.map((result) => {
    const name = result.name ?? recipe(result);
    const words = name.length > LABEL_CHARACTERS ? `${name.slice(0, LABEL_CHARACTERS - 1)}…` : name;
    const [[x, y], length] = [spot(result), 7 * words.length];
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
