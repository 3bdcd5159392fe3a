// The list of recent requests: its totals, filters and rows.

import { buildRecordLink, fetchSummaries } from "./api.js";
import {
  createBadge, createElement, createStatusBadge, formatCacheHits, formatCount, formatQuantity, formatSeconds, getElement,
} from "./dom.js";

const PAGE_ROWS = 100;
const SEARCH_DELAY_MILLISECONDS = 200;
const FAULT_LEVELS = { repaired: "fixed", resumed: "fixed", forced: "fixed", failed: "error", reported: "neutral" };

// Each total is also a filter, which keeps the requests whose count is not zero.
const TOTALS = [
  { label: "requests", count: () => 1 },
  { label: "turns repaired", level: "fixed", count: (request) => request.turn_counts.repaired },
  { label: "turns resumed", level: "fixed", count: (request) => request.turn_counts.resumed },
  { label: "turns failed", level: "error", count: (request) => request.turn_counts.failed },
  { label: "rejected", level: "error", count: ({ status }) => +(status >= 400 && status < 499) },
  { label: "cut at a limit", level: "warning", count: (request) => +(request.finish_reason === "length") },
  { label: "with any fault", level: "warning", count: (request) => +(request.faults.length > 0) },
];

const COLUMNS = [
  { label: "Time", render: (request) => createElement("a", { href: buildRecordLink(request.key) }, formatTime(request.time)) },
  { label: "Model", style: "name", render: (request) => [request.model || "–", createElement("small", {}, request.path)] },
  { label: "Client", style: "name", render: renderClient },
  { label: "Status", render: createStatusBadge },
  { label: "Prompt", style: "number", render: (request) => formatCount(request.prompt_tokens) },
  { label: "Cached", style: "number", render: formatCacheHits },
  { label: "Output", style: "number", render: (request) => formatCount(request.completion_tokens) },
  { label: "First token", style: "number", render: (request) => formatSeconds(request.first_token_seconds) },
  { label: "Tokens/s", style: "number", render: (request) => formatCount(request.tokens_per_second) },
  { label: "Faults", style: "faults", render: renderFaults },
];

let requests = [];
let selectedTotal = TOTALS[0];
let keysWithId = new Set(); // The server finds call ids, which are not in the summaries.
let rowLimit = PAGE_ROWS;
let searchTimer;
const rowsByKey = new Map();

export const isPaused = () => getElement("pause").ariaPressed === "true";

export const focusRow = (key) => rowsByKey.get(key)?.row.querySelector("a").focus();

export function setRequests(summaries) {
  requests = summaries;
  renderList();
}

function formatTime(seconds) {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return `${isToday ? "" : `${date.toLocaleDateString("sv")} `}${date.toLocaleTimeString("sv")}`;
}

function renderClient({ client, user_agent }) {
  return [client || user_agent || "–", client && createElement("small", {}, user_agent)];
}

function renderFaults({ faults, prefix }) {
  const badges = faults.map(([kind, action]) => createBadge(FAULT_LEVELS[action] ?? "warning", `${kind} ${action}`));
  return [badges, prefix === "broken" && createBadge("warning", "prefix changed")];
}

function listMatches() {
  const query = getElement("search").value.trim().toLowerCase();
  const model = getElement("model").value;
  return requests.filter((request) => {
    const { request_id, response_id, client, user_agent, path, status, error, finish_reason, faults } = request;
    const words = [request_id, response_id, request.model, client, user_agent, path, error, finish_reason, faults];
    // A short query such as "400" would otherwise match by chance inside an id.
    const text = words.slice(query.length < 6 ? 2 : 0).flat(2).join(" ").toLowerCase();
    const isFound = keysWithId.has(request.key) || query === String(status) || text.includes(query);
    return isFound && selectedTotal.count(request) && (!model || request.model === model);
  });
}

function createRow(request) {
  const cells = COLUMNS.map(({ label, style = "", render }) => {
    const cell = createElement(`td.${style}`, {}, render(request));
    cell.dataset.label = label;
    return cell;
  });
  return createElement("tr", { onclick: () => (location.hash = buildRecordLink(request.key)) }, cells);
}

/** Show `matches`. Unchanged rows stay in the document, so that they keep the focus and the selection. */
function renderRows(matches) {
  const versions = new Map(matches.map((request) => [request.key, JSON.stringify(request)]));
  let focusedKey;
  for (const [key, { row, version }] of rowsByKey) {
    if (versions.get(key) === version) continue;
    if (row.contains(document.activeElement)) focusedKey = key;
    row.remove();
    rowsByKey.delete(key);
  }
  let next = getElement("rows").firstChild;
  for (const request of matches) {
    if (!rowsByKey.has(request.key)) {
      rowsByKey.set(request.key, { row: createRow(request), version: versions.get(request.key) });
    }
    const { row } = rowsByKey.get(request.key);
    if (row === next) next = row.nextSibling;
    else getElement("rows").insertBefore(row, next);
  }
  focusRow(focusedKey);
}

function renderModelOptions() {
  const select = getElement("model");
  const listed = new Set([...select.options].map((option) => option.value));
  for (const model of new Set(["", ...requests.map((request) => request.model)]).difference(listed)) {
    select.append(new Option(model || "All models", model));
  }
}

function renderList() {
  for (const total of TOTALS) {
    const count = requests.reduce((sum, request) => sum + total.count(request), 0);
    total.button.firstChild.textContent = formatCount(count);
    total.button.className = count ? (total.level ?? "") : "";
    total.button.ariaPressed = total === selectedTotal;
  }
  renderModelOptions();
  const matches = listMatches();
  renderRows(matches.slice(0, rowLimit));
  getElement("more").hidden = matches.length <= rowLimit;
  getElement("empty").hidden = matches.length > 0;
  getElement("empty").textContent = requests.length
    ? `No match in ${formatQuantity(requests.length, "recorded request")}.`
    : "No requests yet. Each one appears here as it arrives.";
}

async function searchById() {
  const id = getElement("search").value.trim();
  const found = id ? await fetchSummaries(id) : [];
  if (id !== getElement("search").value.trim()) return [];
  keysWithId = new Set(found.map((request) => request.key));
  renderList();
  return found;
}

for (const total of TOTALS) {
  const onclick = () => {
    selectedTotal = selectedTotal === total ? TOTALS[0] : total;
    renderList();
  };
  total.button = createElement("button", { type: "button", onclick }, createElement("strong"), total.label);
  getElement("totals").append(total.button);
}
getElement("columns").append(...COLUMNS.map(({ label, style = "" }) => createElement(`th.${style}`, { scope: "col" }, label)));

getElement("search").addEventListener("input", () => {
  keysWithId = new Set();
  renderList();
  clearTimeout(searchTimer);
  searchTimer = setTimeout(searchById, SEARCH_DELAY_MILLISECONDS);
});
getElement("filters").addEventListener("submit", async (event) => {
  event.preventDefault();
  const found = await searchById();
  const matches = found.length ? found : listMatches();
  if (matches.length === 1) location.hash = buildRecordLink(matches[0].key);
  else focusRow(matches[0]?.key);
});
getElement("model").addEventListener("change", renderList);
getElement("pause").addEventListener("click", ({ target }) => {
  target.ariaPressed = !isPaused();
});
getElement("more").addEventListener("click", () => {
  rowLimit += PAGE_ROWS;
  renderList();
});
addEventListener("keydown", (event) => {
  if (getElement("list").hidden || event.target.matches("select")) return;
  const row = event.target.closest("#rows tr");
  const key = event.target.matches("input") ? event.key : ({ j: "ArrowDown", k: "ArrowUp" }[event.key] ?? event.key);
  const target = { ArrowDown: row ? row.nextSibling : getElement("rows").firstChild, ArrowUp: row?.previousSibling }[key];
  if (target) {
    event.preventDefault();
    target.querySelector("a").focus();
  }
});
