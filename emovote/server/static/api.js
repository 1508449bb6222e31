// HTTP client. A failure is an Error with a displayable `message` and any HTTP `status`.

const HTTP_SERVICE_UNAVAILABLE = 503;
const MAX_ATTEMPTS = 10;

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

export async function sendRequest(path, options = {}) {
  let response = await fetchResponse(path, options);
  for (let attempts = 1; response.status === HTTP_SERVICE_UNAVAILABLE && attempts < MAX_ATTEMPTS; attempts++) {
    await sleep(1);
    response = await fetchResponse(path, options);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.detail ?? `The server failed (${response.status}). See its log.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const getJson = async (path, options) => (await sendRequest(path, options)).json();

export const getBlob = async (path, options) => (await sendRequest(path, options)).blob();

export function sendJson(method, path, body) {
  return getJson(path, { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
}

export const buildUrl = (path, parameters) => `${path}?${new URLSearchParams(parameters)}`;

async function fetchResponse(path, options) {
  try {
    return await fetch(path, options);
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The server does not respond. Is it still running?");
  }
}
