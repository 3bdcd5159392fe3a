// Routing between the views, polling, and the keyboard shortcuts.

import { fetchDetail, fetchSummaries, hasToken, readFragment, saveToken } from "./api.js";
import { renderDetail, renderDetailError } from "./detail.js";
import { getElement } from "./dom.js";
import { focusRow, isPaused, setRequests } from "./list.js";

const POLL_MILLISECONDS = 1500;

let shownDetail = null;
let routeVersion = 0; // A response for an earlier route is ignored.

function showView(name) {
  for (const id of ["sign-in", "list", "detail"]) getElement(id).hidden = id !== name;
}

function showConnection(state, text) {
  const element = getElement("connection");
  if (element.textContent !== text) Object.assign(element, { className: state, textContent: text });
}

function showSignIn() {
  getElement("sign-in-error").textContent = hasToken() ? "The server did not accept that token." : "";
  showConnection("", "");
  showView("sign-in");
  getElement("token").focus();
}

async function showRoute({ reload = false } = {}) {
  const version = ++routeVersion;
  const parameters = readFragment();
  const id = parameters.get("id");
  if (!hasToken()) return showSignIn();
  if (!id) {
    const previousKey = shownDetail?.key;
    shownDetail = null;
    document.title = "Turnwright inspector";
    getElement("detail").replaceChildren();
    showView("list");
    if (previousKey) focusRow(previousKey);
    return pollServer();
  }
  try {
    const isShown = shownDetail?.key === id;
    const detail = isShown && !reload ? shownDetail : await fetchDetail(id);
    if (version !== routeVersion) return;
    shownDetail = detail;
    document.title = `${detail.request_id} · Turnwright inspector`;
    showView("detail");
    renderDetail(detail, parameters.get("tab"), { keepsScroll: isShown, onReload: () => showRoute({ reload: true }) });
  } catch (error) {
    if (version !== routeVersion) return;
    if (error.status === 401) return showSignIn();
    shownDetail = null;
    showView("detail");
    renderDetailError(id, error);
  }
}

/** Update the list, or reload the shown request once it has ended. */
async function pollServer() {
  const version = routeVersion;
  try {
    if (!getElement("list").hidden) {
      if (isPaused()) return showConnection("", "Paused");
      const requests = await fetchSummaries();
      setRequests(requests);
      showConnection(...(requests[0]?.capture_file ? ["", "Saved captures"] : ["live", "Live"]));
    } else if (shownDetail?.status === null) {
      const [summary] = await fetchSummaries(shownDetail.key);
      if (summary?.status !== null) await showRoute({ reload: true });
    }
  } catch (error) {
    if (version !== routeVersion) return;
    if (error.status === 401) return showSignIn();
    showConnection("offline", error.status ? error.message : "Server unreachable");
  }
}

async function pollForever() {
  if (!document.hidden) await pollServer();
  setTimeout(pollForever, POLL_MILLISECONDS);
}

getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  saveToken(getElement("token").value.trim());
  getElement("token").value = "";
  showRoute();
});

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape" && !getElement("detail").hidden) {
    location.hash = "";
  } else if (event.key === "/" && !getElement("list").hidden) {
    event.preventDefault();
    getElement("search").select();
  }
});

addEventListener("hashchange", () => showRoute());
await showRoute();
setTimeout(pollForever, POLL_MILLISECONDS);
