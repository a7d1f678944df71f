// Paths are relative, so the page also works behind a proxy that adds a prefix.

const TOKEN = "vlmfarm-token";
const PATIENCE_SECONDS = 8;

export class ApiError extends Error {
  constructor(status, message, code) {
    super(message);
    Object.assign(this, { status, code });
  }

  get mayPass() {
    return this.status === 0 || (this.status >= 500 && this.status !== 507);
  }
}

// The token lasts as long as the tab, and is never part of an address.
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  clear: () => sessionStorage.removeItem(TOKEN),
};

/** The answer's text and headers. A request that takes over `seconds` counts as an outage; 0 waits for ever. */
export async function request(
  path,
  { query = {}, json, headers = {}, signal, seconds = PATIENCE_SECONDS, ...options } = {},
) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  if (token.get()) headers = { ...headers, Authorization: `Bearer ${token.get()}` };
  if (json) {
    headers = { ...headers, "Content-Type": "application/json" };
    options.body = JSON.stringify(json);
  }
  options.signal = AbortSignal.any([signal, seconds && AbortSignal.timeout(1000 * seconds)].filter(Boolean));
  try {
    const response = await fetch(given.size ? `${path}?${given}` : path, { cache: "no-store", headers, ...options });
    if (response.ok) return { text: await response.text(), headers: response.headers };
    const problem = await response.json().catch(() => ({}));
    throw new ApiError(response.status, problem.detail ?? `The farm answered HTTP ${response.status}.`, problem.code);
  } catch (error) {
    throw error instanceof ApiError || signal?.aborted ? error : new ApiError(0, "The farm does not answer.");
  }
}

export async function call(path, options) {
  return JSON.parse((await request(path, options)).text);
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

/** The browser streams a download to disk itself, and can send no header with it. */
export function authorizeDownload(link) {
  if (!token.get()) return;
  const secure = location.protocol === "https:" ? "; Secure" : "";
  document.cookie = `vlmfarm-download=${encodeURIComponent(token.get())}; Path=${link.pathname}; Max-Age=10; SameSite=Strict${secure}`;
}

// crypto.randomUUID exists only on HTTPS and loopback.
export function newIdempotencyKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
