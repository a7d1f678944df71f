// Paths are relative, so the page also works behind a proxy that adds a prefix.

const TOKEN = "vlmfarm-token";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return this.status === 0 || this.status >= 500;
  }
}

// The token lasts as long as the tab, and travels only in a header.
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  clear: () => sessionStorage.removeItem(TOKEN),
};

export async function request(path, { query = {}, json, headers = {}, ...options } = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  if (token.get()) headers = { ...headers, Authorization: `Bearer ${token.get()}` };
  if (json) {
    headers = { ...headers, "Content-Type": "application/json" };
    options.body = JSON.stringify(json);
  }
  let response;
  try {
    response = await fetch(given.size ? `${path}?${given}` : path, { cache: "no-store", headers, ...options });
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(0, "The farm does not answer.");
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `The farm answered HTTP ${response.status}.`);
}

export async function call(path, options) {
  return (await request(path, options)).json();
}

/** The items of page after page, until there are `most`. */
export async function collect(path, { query, signal, most = Infinity }) {
  const items = [];
  let after = query.after;
  do {
    const page = await call(path, { query: { ...query, after }, signal });
    items.push(...page.items);
    after = page.next;
  } while (after && items.length < most);
  return items;
}
