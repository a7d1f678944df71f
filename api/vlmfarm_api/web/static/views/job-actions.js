// What a user can do to a job. It offers only what the token may do.

import { call, newIdempotencyKey } from "../api.js";
import { h } from "../dom.js";
import { address } from "../parts.js";
import { poll } from "../poll.js";

const LABELS = {
  cancel: ["Cancel", "Cancelling…"],
  retry: ["Retry", "Retrying…"],
  release: ["Release", "Releasing…"],
};

export class JobActions {
  pending = null;
  refusal = null;

  /** `redraw` gets the job if an action has changed it. */
  constructor(path, me, signal, redraw) {
    Object.assign(this, { path, me, signal, redraw });
  }

  buttons(job) {
    const { name, scope, team } = this.me;
    if (scope === "read") return null;
    const action =
      this.pending ??
      (job.held ? "release" : { queued: "cancel", running: "cancel", failed: "retry", cancelled: "retry" }[job.status]);
    const allowed = scope === "admin" || job.submitted_by === name || (action === "release" && team);
    const attributes = {
      type: "button",
      class: action === "release" && "primary",
      "data-action": action,
      "aria-disabled": this.pending && "true",
    };
    return [
      action && allowed && h("button", attributes, LABELS[action][this.pending ? 1 : 0]),
      job.finished_at && h("a", { class: "button", href: address("/new", { from: job.id }) }, "Edit and send again"),
    ];
  }

  message() {
    return h("p", { class: "alert", role: "alert", hidden: !this.refusal }, this.refusal);
  }

  async onClick({ target, detail: clicks }) {
    // The second click of a double click may land on the button that has replaced this one.
    const action = target.dataset.action;
    if (!action || this.pending || clicks > 1 || (action === "cancel" && !confirm("Cancel this job?"))) return;
    Object.assign(this, { pending: action, refusal: null });
    this.redraw();
    const request = { method: "POST", headers: { "Idempotency-Key": newIdempotencyKey() }, signal: this.signal };
    let changed;
    try {
      changed = await poll(this.signal, 1000, () => call(`${this.path}/${action}`, request));
    } catch (error) {
      this.refusal = error.message;
    }
    this.pending = null;
    this.redraw(changed);
  }
}
