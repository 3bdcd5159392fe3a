// Views of segmented text. Long text is paged, so that a million tokens never enter the document at once.

import { createElement, formatCount } from "./dom.js";

const PAGE_CHARACTERS = 30_000;
const MARK_TAGS = { discarded: "del", deleted: "del", inserted: "ins", injected: "ins" };
// Invisible characters can explain a difference, and bidirectional controls would reorder the text.
const INVISIBLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff]/g;

const escapeCharacter = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

function createSegment({ text, special, mark }) {
  let visible = text.replace(INVISIBLE, escapeCharacter);
  if (MARK_TAGS[mark] && !special) visible = visible.replaceAll("\n", "↵\n");
  const node = special ? createElement("span.special", {}, visible) : visible;
  return mark ? createElement(`${MARK_TAGS[mark] ?? "span"}.${mark}`, {}, node) : node;
}

/** Return the parts of `segments` between the character offsets `start` and `end`. */
function sliceSegments(segments, start, end) {
  const slice = [];
  let offset = 0;
  for (const segment of segments) {
    if (offset >= end) break;
    const text = segment.text.slice(Math.max(start - offset, 0), end - offset);
    if (text) slice.push({ ...segment, text });
    offset += segment.text.length;
  }
  return slice;
}

/** Return a view of `segments`, or of a string. A long one opens at its first change, or else at its start. */
export function createTextView(content, label) {
  const segments = typeof content === "string" ? [{ text: content }] : content;
  const text = segments.map((segment) => segment.text).join("");
  const view = createElement("pre.text", { tabIndex: 0, role: "region", ariaLabel: label });
  const renderRange = (start, end) => sliceSegments(segments, start, end).map(createSegment);
  const setContent = (...children) => view.replaceChildren(createElement("code", {}, children));
  const revealChange = () => {
    const target = view.querySelector("mark") ?? view.querySelector("del, ins");
    view.scrollTop = target ? target.offsetTop - view.clientHeight / 2 : 0;
  };
  requestAnimationFrame(revealChange);
  if (text.length <= PAGE_CHARACTERS) {
    setContent(renderRange(0, text.length));
    return view;
  }

  const pageCount = Math.ceil(text.length / PAGE_CHARACTERS);
  const position = createElement("span.note", { role: "status" });
  let page = 0;
  let matchOffset = -1;

  function showPage(index, matchLength = 0) {
    page = Math.min(Math.max(index, 0), pageCount - 1);
    // A page never starts in the middle of a surrogate pair.
    const [start, end] = [page, page + 1]
      .map((number) => number * PAGE_CHARACTERS)
      .map((offset) => offset + (text.codePointAt(offset - 1) > 0xffff));
    const matchEnd = matchOffset + matchLength;
    if (matchLength) {
      const match = createElement("mark", {}, renderRange(matchOffset, matchEnd));
      setContent(renderRange(start, matchOffset), match, renderRange(matchEnd, end));
    } else {
      setContent(renderRange(start, end));
    }
    position.textContent = `Page ${formatCount(page + 1)} of ${formatCount(pageCount)}`;
    revealChange();
  }

  function findNext(event) {
    event.preventDefault();
    const next = text.indexOf(query.value, matchOffset + 1);
    matchOffset = next < 0 ? text.indexOf(query.value) : next;
    if (matchOffset < 0) position.textContent = "No match";
    else showPage(Math.floor(matchOffset / PAGE_CHARACTERS), query.value.length);
  }

  const query = createElement("input", { type: "search", placeholder: "Find in all pages", ariaLabel: `Find in ${label}` });
  const createButton = (name, getPage) => createElement("button", { type: "button", onclick: () => showPage(getPage()) }, name);
  const pager = createElement(
    "form.toolbar.pager",
    { onsubmit: findNext },
    createButton("First", () => 0),
    createButton("Previous", () => page - 1),
    createButton("Next", () => page + 1),
    createButton("Last", () => pageCount),
    position,
    query,
  );
  const unchanged = segments.slice(0, Math.max(segments.findIndex(({ mark }) => MARK_TAGS[mark]), 0));
  showPage(Math.floor(unchanged.reduce((length, segment) => length + segment.text.length, 0) / PAGE_CHARACTERS));
  return createElement("div", {}, pager, view);
}

/** Return a legend for the marks that occur in `segments`. `labels` has the text of each, by mark. */
export function createLegend(segments, labels) {
  const entries = Object.entries(labels).filter(([mark]) =>
    segments.some((segment) => (mark === "special" ? segment.special : segment.mark === mark)),
  );
  return createElement(
    "span.legend",
    {},
    entries.map(([mark, text]) => createSegment(mark === "special" ? { text, special: true } : { text, mark })),
  );
}
