// The HTTP client. Every request is a GET. The API key is stored until the tab closes, and is sent only in a header.

const POLL_INTERVAL_MS = 2000;

/** A failed request. `status` is the HTTP status, or 0 if there was no response. */
export class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasApiKey = () => sessionStorage.getItem("key") !== null;
export const setApiKey = (key) => sessionStorage.setItem("key", key);

/** Fetches `v1/<path>` and returns the parsed body. `signal` aborts the request. */
export async function fetchJson(path, signal) {
  const headers = hasApiKey() ? { authorization: `Bearer ${sessionStorage.getItem("key")}` } : {};
  // The URL is relative, so that a proxy can serve the page under a path prefix.
  const response = await fetch(`v1/${path}`, { headers, signal, cache: "no-store" }).catch((error) => {
    throw signal.aborted ? error : new RequestError(0, "The service is not responding.");
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  throw new RequestError(response.status, body?.error?.message ?? `The service returned HTTP ${response.status}.`);
}

/** Calls `refresh` periodically while the tab is visible, until `signal` aborts. A failure is displayed and retried. */
export async function startPolling(signal, refresh) {
  const offlineBadge = document.getElementById("offline");
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (signal.aborted) return;
    if (document.hidden) continue;
    try {
      await refresh();
      offlineBadge.hidden = true;
    } catch (error) {
      if (signal.aborted) return;
      Object.assign(offlineBadge, { hidden: false, textContent: "Not up to date", title: error.message });
    }
  }
}
