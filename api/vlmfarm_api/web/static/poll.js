const trouble = document.querySelector("#trouble");
const troubles = new Map();

function showTroubles() {
  trouble.textContent = [...troubles.values()].at(-1) ?? "";
  trouble.hidden = !troubles.size;
}

/** Runs `step` again and again, through outages, and gives its first true result. `signal` aborts it. */
export async function poll(signal, milliseconds, step) {
  const mend = () => troubles.delete(step) && showTroubles();
  signal.addEventListener("abort", mend);
  try {
    for (;;) {
      signal.throwIfAborted();
      try {
        const done = await step();
        mend();
        if (done) return done;
      } catch (error) {
        if (signal.aborted || !error.mayPass) throw error;
        troubles.set(step, `${error.message} Trying again…`);
        showTroubles();
      }
      do await new Promise((resolve) => setTimeout(resolve, milliseconds));
      while (document.hidden && !troubles.has(step) && !signal.aborted);
    }
  } finally {
    mend();
  }
}
