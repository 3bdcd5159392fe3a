// Copying a request as a curl command, and downloading a capture.

import { fetchResponse } from "./api.js";
import { createElement } from "./dom.js";

/** Quote `text` for a POSIX shell. Control characters are replaced, since a terminal would act on them. */
function quoteForShell(text) {
  const printable = text
    .replace(/[\t\r]/g, " ")
    .replace(/[\0-\x09\x0b-\x1f\x7f-\x9f]/g, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
  return `'${printable.replaceAll("'", "'\\''")}'`;
}

/** Return the command that repeats the request `detail`. The body is piped, as it may exceed an argument's limit. */
export function buildCurlCommand(detail) {
  const root = detail.capture_file ? "http://127.0.0.1:8000" : new URL(".", location).href.slice(0, -1);
  return [
    `printf %s ${quoteForShell(detail.body)} |`,
    `  curl --globoff --no-buffer ${quoteForShell(root + detail.path)} --data-binary @- \\`,
    `  -H 'Content-Type: application/json' -H "Authorization: Bearer $TURNWRIGHT_API_KEY"`,
  ].join("\n");
}

/** Copy `text`. `navigator.clipboard` is missing on a plain HTTP origin, so the copy event is used. */
export function copyText(text) {
  const onCopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", onCopy, { once: true });
  if (!document.execCommand("copy")) throw new Error("The browser refused to copy.");
}

export async function downloadCapture(detail, choice) {
  const response = await fetchResponse(`/${encodeURIComponent(detail.key)}/captures/${choice}`);
  const href = URL.createObjectURL(await response.blob());
  createElement("a", { href, download: `turnwright-capture-${detail.key}-${choice}.json` }).click();
  URL.revokeObjectURL(href);
}
