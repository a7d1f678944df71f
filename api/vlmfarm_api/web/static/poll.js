const trouble = document.querySelector("#trouble");

export function showTrouble(message) {
  trouble.textContent = message;
  trouble.hidden = !message;
}

/** Runs `step` again and again, through outages, and gives its first true result. Leaving the page aborts it. */
export async function poll(signal, milliseconds, step) {
  let troubled = false;
  for (;;) {
    signal.throwIfAborted();
    try {
      const done = await step();
      if (troubled) showTrouble("");
      troubled = false;
      if (done) return done;
    } catch (error) {
      if (signal.aborted || !(error.mayPass || error instanceof TypeError)) throw error;
      showTrouble(`${error.message} Trying again…`);
      troubled = true;
    }
    do await new Promise((resolve) => setTimeout(resolve, milliseconds));
    while (document.hidden && !signal.aborted);
  }
}
