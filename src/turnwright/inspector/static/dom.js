// Element construction and number formatting. Strings become text nodes, and are never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

/** Create an element from `selector`, such as "p.note". Children that are null, false or "" are skipped. */
export function createElement(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

export const createBadge = (level, text) => createElement(`span.badge.${level}`, {}, text);

export const formatCount = (count) => (count == null ? "–" : count.toLocaleString("en-US"));

export const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatSeconds(seconds) {
  if (seconds == null) return "–";
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(seconds < 100 ? 1 : 0)} s`;
}

export function formatCacheHits({ cached_tokens, prompt_tokens }) {
  return prompt_tokens && cached_tokens != null ? `${Math.floor((100 * cached_tokens) / prompt_tokens)}%` : "–";
}

/** Return the badge for the HTTP status and the finish reason of the summary `request`. */
export function createStatusBadge({ status, error, finish_reason }) {
  if (status == null) return createBadge("running", "running");
  if (status === 499) return createBadge("warning", "499 disconnected");
  if (status >= 400 || error) return createBadge("error", `${status} ${error ?? ""}`.trim());
  return createBadge(finish_reason === "length" ? "warning" : "neutral", `${status} ${finish_reason ?? ""}`.trim());
}
