import { token } from "../api.js";
import { h } from "../dom.js";

export function showSignIn(main, then) {
  const input = h("input", {
    id: "token",
    type: "password",
    autocomplete: "current-password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
  });
  const form = h(
    "form",
    { class: "card narrow" },
    h("h1", {}, "Sign in"),
    h("p", {}, "This farm needs a token. Its operator makes one with ", h("code", {}, "vlmfarm token create"), "."),
    token.get() && h("p", { class: "alert", role: "alert" }, "That token is unknown or revoked."),
    h("div", { class: "field" }, h("label", { for: "token" }, "Token"), input),
    h("button", { class: "primary" }, "Sign in"),
  );
  token.clear();
  document.querySelector("#sign-out").hidden = true;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    then();
  });
  main.append(form);
  input.focus();
}
