// The API client, and the page's state in the URL fragment.

const TOKEN_KEY = "turnwright-inspector-token";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

export const saveToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

/** Return the fragment's parameters. A token is moved from there to the tab's storage, out of the URL. */
export function readFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  if (parameters.has("token")) {
    saveToken(parameters.get("token"));
    parameters.delete("token");
    history.replaceState(null, "", `#${parameters}`);
  }
  return parameters;
}

export const buildRecordLink = (id, tab) => `#${new URLSearchParams(tab ? { id, tab } : { id })}`;

/** Fetch `path` under the API's root and return the response, or throw an ApiError. */
export async function fetchResponse(path) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` };
  const response = await fetch(`inspector/api/requests${path}`, { headers });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new ApiError(response.status, body?.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

export async function fetchSummaries(id = "") {
  return (await (await fetchResponse(`?${new URLSearchParams({ id })}`)).json()).requests;
}

export const fetchDetail = async (id) => (await fetchResponse(`/${encodeURIComponent(id)}`)).json();
