// Chooses the view from the address. A view gets `main`, and a signal that fires when the user leaves it.

import { token } from "./api.js";
import { h } from "./dom.js";
import { showTrouble } from "./poll.js";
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
  showTrouble("");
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
  try {
    await view(main, new URLSearchParams(search), signal);
  } catch (error) {
    if (signal.aborted) return;
    leave();
    if (error.status === 401) showSignIn(main, route);
    else main.append(h("h1", {}, title), h("p", { class: "alert", role: "alert" }, error.message));
  }
}

signOut.addEventListener("click", () => {
  token.clear();
  route();
});
addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  route();
});
route();
