// The view of one request: its header, its findings, and one tab of evidence.

import { buildCurlCommand, copyText, downloadCapture } from "./actions.js";
import { buildRecordLink } from "./api.js";
import { createElement, createStatusBadge, formatCacheHits, formatCount, formatSeconds, getElement } from "./dom.js";
import { TABS } from "./tabs.js";

const MESSAGE_MILLISECONDS = 2000;

const createBackLink = () => createElement("a.back", { href: "#" }, "← All requests");

/** Return a button that runs `action`, and then shows `doneLabel` or the error for a moment. */
function createActionButton(label, doneLabel, action) {
  const button = createElement("button", { type: "button", ariaLive: "polite" }, label);
  button.addEventListener("click", async () => {
    button.textContent = await Promise.try(action).then(() => doneLabel, (error) => error.message);
    setTimeout(() => (button.textContent = label), MESSAGE_MILLISECONDS);
  });
  return button;
}

function renderActions(detail, onReload) {
  const captureButtons = detail.choices.map(({ finish_reason }, index, choices) => {
    const label = choices.length > 1 ? `Download capture ${index}` : "Download capture";
    return finish_reason && !detail.capture_file && createActionButton(label, "Downloaded", () => downloadCapture(detail, index));
  });
  return createElement(
    "div.toolbar",
    {},
    detail.status === null && createElement("button", { type: "button", onclick: onReload }, "Refresh"),
    detail.body && createActionButton("Copy as curl", "Copied", () => copyText(buildCurlCommand(detail))),
    captureButtons,
  );
}

function renderFacts(className, entries) {
  const items = entries
    .filter(([, value]) => value && value !== "–")
    .map(([name, value]) => createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)));
  return items.length > 0 && createElement(`dl.${className}`, {}, items);
}

function renderHeader(detail, onReload) {
  const time = new Date(detail.time * 1000).toLocaleString("sv");
  const mode = detail.is_observed ? "observed" : detail.mode && `${detail.mode} mode`;
  const subtitle = [detail.model, `POST ${detail.path}`, mode, detail.client, detail.user_agent, time];
  return createElement(
    "header.card.summary",
    {},
    createElement(
      "div.title",
      {},
      createElement("h1", { tabIndex: -1 }, detail.request_id),
      createStatusBadge(detail),
      renderActions(detail, onReload),
    ),
    createElement("p.note", {}, subtitle.filter(Boolean).join("  ·  ")),
    renderFacts("statistics", [
      ["Prompt tokens", formatCount(detail.prompt_tokens)],
      ["Cached", formatCacheHits(detail)],
      ["Output tokens", formatCount(detail.completion_tokens)],
      ["First token", formatSeconds(detail.first_token_seconds)],
      ["Tokens/s", formatCount(detail.tokens_per_second)],
      ["Duration", formatSeconds(detail.seconds)],
    ]),
    renderFacts("ids", [
      ["Response", detail.response_id],
      ["Calls", detail.call_ids.join(", ")],
      ["File", detail.capture_file],
    ]),
  );
}

function renderFinding(detail, shownTab, { level, title, text, tab }) {
  const parts = text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
  const hasLink = tab !== shownTab && TABS[tab]?.isAvailable(detail);
  const link = hasLink && createElement("a", { href: buildRecordLink(detail.key, tab) }, `See ${TABS[tab].label.toLowerCase()}`);
  return createElement(`li.finding.${level}`, {}, createElement("strong", {}, title), createElement("p", {}, parts, " ", link));
}

/** Show `detail` with `requestedTab`, or else the tab that has the evidence for its first problem. */
export function renderDetail(detail, requestedTab, { keepsScroll, onReload }) {
  const available = Object.keys(TABS).filter((name) => TABS[name].isAvailable(detail));
  const evidenceTab = detail.findings.find((finding) => finding.level !== "info")?.tab;
  const tab = [requestedTab, evidenceTab, ...available].find((name) => available.includes(name));
  const links = available.map((name) =>
    createElement("a", { href: buildRecordLink(detail.key, name), ariaCurrent: name === tab ? "page" : null }, TABS[name].label),
  );
  const article = getElement("detail");
  article.replaceChildren(
    createBackLink(),
    renderHeader(detail, onReload),
    createElement("ul.findings", { ariaLabel: "Findings" }, detail.findings.map((finding) => renderFinding(detail, tab, finding))),
    createElement("nav.tabs", { ariaLabel: "Evidence" }, links),
    createElement("div.panel", {}, tab && TABS[tab].render(detail)),
  );
  if (!keepsScroll) scrollTo(0, 0);
  article.querySelector(keepsScroll ? "[aria-current]" : "h1")?.focus({ preventScroll: true });
}

export function renderDetailError(id, error) {
  const message = createElement("p", { role: "alert" }, error.status ? error.message : `The record did not load: ${error.message}`);
  getElement("detail").replaceChildren(createBackLink(), createElement("div.card.summary", {}, createElement("h1", {}, id), message));
}
