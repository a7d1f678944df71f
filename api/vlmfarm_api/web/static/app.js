// Chooses the view from the address. A view gets `main`, a signal that fires when the user leaves it, and the user.

import { call, token } from "./api.js";
import { h } from "./dom.js";
import { poll } from "./poll.js";
import { showCompare } from "./views/compare.js";
import { showJob } from "./views/job.js";
import { showNewJob } from "./views/new-job.js";
import { showQueue } from "./views/queue.js";
import { showSignIn } from "./views/sign-in.js";

const VIEWS = new Map([
  ["/", ["Queue", showQueue]],
  ["/new", ["New job", showNewJob]],
  ["/job", ["Job", showJob]],
  ["/compare", ["Compare", showCompare]],
]);

const main = document.querySelector("main");
const signOut = document.querySelector("#sign-out");
let visit = new AbortController();

function leave() {
  visit.abort();
  visit = new AbortController();
  main.replaceChildren();
  return visit.signal;
}

async function route() {
  const signal = leave();
  const [path, search] = (location.hash.slice(1) || "/").split("?");
  const [title, view] = VIEWS.get(path) ?? VIEWS.get("/");
  document.title = `${title} · vlmfarm`;
  signOut.hidden = !token.get();
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === `#${path}` ? "page" : null;
  }
  restoreScroll(signal);
  try {
    const me = await poll(signal, 2000, () => call("me", { signal }));
    document.body.classList.toggle("read-only", me.scope === "read");
    await view(main, new URLSearchParams(search), signal, me);
  } catch (error) {
    if (signal.aborted) return;
    leave();
    if (error.status === 401) showSignIn(main, route);
    else main.append(h("h1", {}, title), h("p", { class: "alert", role: "alert" }, error.message));
  }
}

/** After Back, the page reaches its old height only once its data has come. */
function restoreScroll(signal) {
  const top = history.state?.top ?? 0;
  const watcher = new ResizeObserver(() => {
    scrollTo(0, top);
    if (scrollY >= top - 1) watcher.disconnect();
  });
  watcher.observe(main);
  for (const event of ["wheel", "touchmove", "keydown"])
    addEventListener(event, () => watcher.disconnect(), { signal });
  signal.addEventListener("abort", () => watcher.disconnect());
}

history.scrollRestoration = "manual";
for (const event of ["click", "scrollend"])
  addEventListener(event, () => history.replaceState({ top: scrollY }, ""), true);
signOut.addEventListener("click", () => {
  token.clear();
  route();
});
addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  route();
});
route();
