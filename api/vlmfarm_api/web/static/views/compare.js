import { call, collect } from "../api.js";
import { h, render } from "../dom.js";
import { bytes, number, percent } from "../format.js";
import { address, card, empty, recipe, scoredOn, table, verdict } from "../parts.js";
import { frontier, plot } from "../plot.js";
import { poll } from "../poll.js";

const MOST = 500;

export async function showCompare(main, parameters, signal) {
  let [model, results, succeeded] = [parameters.get("model")?.replace(/\/$/, ""), [], null];
  const select = h("select", { "aria-label": "Model" });
  const chooser = h("form", { class: "inline" }, select, h("button", {}, "Show"));
  const body = h("div");
  const draw = () => render(body, cards(results, body.clientWidth - (innerWidth > 700 ? 42 : 30)));
  main.append(h("div", { class: "title" }, h("h1", {}, "Compare"), chooser), body);
  chooser.addEventListener("submit", (event) => {
    event.preventDefault();
    location.hash = address("/compare", { model: select.value });
  });
  addEventListener("resize", draw, { signal });

  await poll(signal, 2000, async () => {
    // Results are costly to read, and change only with this count.
    const { counts } = await call("queue", { signal });
    if (counts.succeeded === succeeded) return;
    const models = (await call("results/models", { signal })).items;
    model ||= models[0];
    results = model ? await collect("results", { query: { model, limit: 100 }, most: MOST, signal }) : [];
    const names = [...new Set([model, ...models])].filter(Boolean).sort();
    render(
      select,
      names.map((name) => h("option", { value: name, "data-key": name, selected: name === model }, name)),
    );
    chooser.hidden = !names.length;
    draw();
    succeeded = counts.succeeded;
  });
}

function cards(results, width) {
  if (!results.length) return card("Results", empty("Results appear here once a job has succeeded."));
  const groups = Map.groupBy(
    results,
    ({ source, quality }) => quality.digest && [source.revision, source.adapter?.revision, quality.digest].join(),
  );
  const unknown = groups.get(null);
  groups.delete(null);
  return [
    groups.size > 1 &&
      h(
        "p",
        { class: "notice" },
        "These results differ in their samples or their revision of the model. Each group is ranked by itself.",
      ),
    [...groups.values()].map((group, index) =>
      rankedCard(distinct(group), groups.size > 1 ? `Group ${index + 1}` : "Results", width),
    ),
    unknown &&
      card(
        "Not ranked",
        h("small", {}, "These do not record which samples they were scored on."),
        resultTable(distinct(unknown)),
      ),
    results.length >= MOST && h("small", {}, `These are the newest ${results.length} results.`),
  ];
}

/** Jobs with different options can still make the same weights. */
function distinct(results) {
  return [...new Map(results.map((result) => [result.weights_digest, result])).values()];
}

function rankedCard(results, title, width) {
  const [{ source, quality }] = results;
  const about = h(
    "p",
    {},
    `Scored on ${scoredOn(quality)}, at revision ${(source.adapter ?? source).revision.slice(0, 12)}.`,
  );
  if (results.length === 1) return card(title, about, resultTable(results));
  const best = frontier(results);
  const note =
    "Lower and further left is better. No other result is both smaller and closer to the float model than a filled point. Lines are 95% intervals: where they overlap, the order may be chance.";
  return card(
    title,
    about,
    plot(results, best, width),
    h("small", {}, note),
    resultTable(
      results.toSorted((a, b) => a.quality.kl - b.quality.kl),
      best,
    ),
  );
}

function resultTable(results, best) {
  const columns = {
    Job: (it) => [
      h("a", { href: address("/job", { id: it.id }) }, it.name ?? it.id),
      " ",
      best?.has(it) && h("span", { class: "badge running" }, "unbeaten"),
      h("small", {}, recipe(it)),
    ],
    Verdict: (it) => verdict(it.quality),
    Size: (it) => bytes(it.size),
    KL: ({ quality }) => [number(quality.kl), h("small", {}, `± ${number(quality.kl_error, 2)}`)],
    Accuracy: ({ quality: { accuracy } }) =>
      accuracy && [
        percent(accuracy.bundle, 1),
        h("small", {}, `± ${number(100 * accuracy.drop_error, 2)}, float ${percent(accuracy.float_model, 1)}`),
      ],
    Speed: ({ speed }) =>
      speed && [
        speed.tokens_per_second && `${number(speed.tokens_per_second)} tokens/s`,
        h("small", {}, `first in ${number(speed.first_token_seconds)} s`),
      ],
  };
  return table(columns, results);
}
