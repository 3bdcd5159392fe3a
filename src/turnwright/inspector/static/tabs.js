// The tabs of one request. Each returns its elements from the record's JSON.

import { buildRecordLink } from "./api.js";
import { createBadge, createElement, formatCount, formatQuantity } from "./dom.js";
import { createLegend, createTextView } from "./text.js";

const ATTEMPT_LEGEND = { kept: "kept", injected: "injected", discarded: "discarded" };

export const TABS = {
  output: { label: "Output", isAvailable: (detail) => detail.choices.length > 0, render: renderOutput },
  prompt: { label: "Prompt", isAvailable: (detail) => detail.prompt.length > 0, render: renderPrompt },
  parameters: { label: "Parameters", isAvailable: (detail) => detail.parameters.length > 0, render: renderParameters },
  request: {
    label: "Request",
    isAvailable: (detail) => detail.body !== "",
    render: (detail) => createTextSection("Request body", "As the client sent it, with credentials redacted.", detail.body),
  },
  response: {
    label: "Response",
    isAvailable: (detail) => detail.response !== "",
    render: (detail) => createTextSection("Response body", describeResponse(detail), detail.response),
  },
};

const describeResponse = ({ capture_file }) => (capture_file ? "Rebuilt by replaying the capture." : "As the client received it.");

function createSection(title, note, extra, ...content) {
  const header = createElement("header", {}, createElement("h2", {}, title), note && createElement("span.note", {}, note), extra);
  return createElement("section.card", {}, header, content);
}

const createTextSection = (title, note, content, extra) => createSection(title, note, extra, createTextView(content, title));

function renderAttempt(attempt, title) {
  const facts = [
    attempt.kept_tokens > 0 && `${formatCount(attempt.kept_tokens)} kept`,
    attempt.injected_tokens > 0 && `${formatCount(attempt.injected_tokens)} injected`,
    attempt.generated_tokens !== null && `${formatQuantity(attempt.generated_tokens, "token")} generated`,
    attempt.discarded_tokens > 0 && `${formatCount(attempt.discarded_tokens)} discarded`,
    attempt.has_grammar && "with a grammar",
    attempt.temperature !== null && `temperature ${attempt.temperature}`,
    attempt.end_reason && `ended: ${attempt.end_reason}`,
  ];
  const cause = attempt.retry_cause;
  return createSection(
    title,
    facts.filter(Boolean).join("  ·  "),
    createLegend(attempt.output, ATTEMPT_LEGEND),
    attempt.retry_note && createElement("p.remark", {}, "Appended to the last message: ", createElement("code", {}, attempt.retry_note)),
    attempt.output.length ? createTextView(attempt.output, title) : createElement("p.remark", {}, "No output."),
    cause && createElement("p.remark", {}, createBadge("fixed", `${cause.kind} ${cause.action}`), " ", cause.detail),
  );
}

function renderMessage({ message, choices, finish_reason }) {
  const parts = [
    ["Reasoning", message.reasoning],
    ["Content", message.content],
    ...(message.calls ?? []).map((call) => ["Tool call", `${call.name} ${call.arguments ?? ""}`]),
  ].filter(([, text]) => text);
  const note = [choices.length > 1 && "choice 0", finish_reason && `finish reason: ${finish_reason}`].filter(Boolean).join("  ·  ");
  const rows = parts.map(([label, text]) => createElement("div.labeled", {}, createElement("h3", {}, label), createTextView(text, label)));
  return createSection("What the client received", note, null, rows.length ? rows : createElement("p.remark", {}, "An empty message."));
}

function renderOutput(detail) {
  const attempts = detail.choices.map(({ attempts }, choice, choices) =>
    attempts.map((attempt, index) => renderAttempt(attempt, `${choices.length > 1 ? `Choice ${choice}, attempt` : "Attempt"} ${index + 1}`)),
  );
  const diff = detail.repair_diff;
  const legend = createLegend(diff, { deleted: "generated", inserted: "delivered" });
  return [
    diff.length > 0 && createTextSection("Repair", "From the generated calls to the delivered ones, ignoring whitespace.", diff, legend),
    attempts,
    detail.message && renderMessage(detail),
  ];
}

function renderPrefixComparison(comparison) {
  const { is_extension, common_length, previous_length, unit } = comparison;
  const link = createElement("a.aside", { href: buildRecordLink(comparison.previous_key, "prompt") }, "Open the previous request");
  const note = `${formatCount(common_length)} of its ${formatQuantity(previous_length, unit)} are repeated.`;
  if (is_extension) return createSection("This prompt extends the previous one", note, link);
  const excerpts = [["Previous", comparison.previous_excerpt], ["This one", comparison.excerpt]].map(([label, excerpt]) =>
    createElement("div.labeled", {}, createElement("h3", {}, label), createTextView(excerpt, label)),
  );
  return createSection("First difference from the previous prompt", note, link, excerpts);
}

function renderPrompt({ mode, prompt, prefix_comparison, capture_file }) {
  const isChat = mode === "chat";
  let note = capture_file ? "Rendered again from the capture, without images or restored reasoning." : "As the model read it.";
  if (isChat) note = "The endpoint renders the prompt, so these are the client's tools and messages.";
  return [
    prefix_comparison && renderPrefixComparison(prefix_comparison),
    createTextSection("Prompt", note, prompt, !isChat && createLegend(prompt, { special: "special token" })),
  ];
}

function renderParameters({ parameters }) {
  const rows = parameters.map(({ name, value, source, requested }) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, name),
      createElement("td", {}, createElement("code", {}, value === null ? "–" : JSON.stringify(value))),
      createElement("td", {}, source, requested !== null && [" ", createBadge("warning", `requested ${JSON.stringify(requested)}`)]),
    ),
  );
  const columns = ["Parameter", "Value", "Source"].map((label) => createElement("th", { scope: "col" }, label));
  const table = createElement("table.parameters", {}, createElement("thead", {}, createElement("tr", {}, columns)), createElement("tbody", {}, rows));
  return createSection("Effective parameters", "Of the first attempt.", null, table);
}
