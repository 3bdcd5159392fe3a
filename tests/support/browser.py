"""Headless Chromium, driven through its DevTools protocol. It can reach only loopback."""

import asyncio
import base64
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from tests.support.data import skip_missing_dependency

CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *["--no-sandbox"] * (os.geteuid() == 0),
]
_KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9, "ArrowDown": 40}
_TIMEOUT = 60


class BrowserPage:
    """One tab. `events` has the DevTools events received so far."""

    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count()
        self.events = []

    async def send_command(self, method, **params):
        await self._socket.send_json({"id": (id := next(self._ids)), "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=_TIMEOUT)).get("id") != id:
            self.events.append(message)
        return message["result"]

    def list_events(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    async def open_url(self, url):
        await self.send_command("Page.navigate", url=url)

    async def evaluate(self, expression):
        result = await self.send_command(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True, userGesture=True
        )
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    async def wait_until(self, expression):
        async with asyncio.timeout(_TIMEOUT):
            while not await self.evaluate(f"Boolean({expression})"):
                await asyncio.sleep(0.05)

    async def wait_for_text(self, text):
        """Wait until `text` is visible, and return all of the visible text."""
        await self.wait_until(f"document.body?.innerText.includes({json.dumps(text)})")
        return await self.evaluate("document.body.innerText")

    async def click_text(self, label):
        """Click the link or button whose text ends with `label`."""
        controls = "[...document.querySelectorAll('a, button')]"
        await self.evaluate(f"{controls}.find((one) => one.innerText.endsWith({json.dumps(label)})).click()")

    async def type_text(self, text):
        await self.send_command("Input.insertText", text=text)

    async def press_key(self, key):
        text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
        fields = {"key": key, "windowsVirtualKeyCode": _KEY_CODES.get(key, 0)}
        await self.send_command("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
        await self.send_command("Input.dispatchKeyEvent", type="keyUp", **fields)

    async def set_viewport(self, width, height, scheme="light", scale=1):
        await self.send_command(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=scale,
            mobile=False,
        )
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        await self.send_command("Emulation.setEmulatedMedia", features=features)

    async def take_screenshot(self):
        return base64.b64decode((await self.send_command("Page.captureScreenshot"))["data"])


@asynccontextmanager
async def open_browser():
    """Start Chromium and yield a `BrowserPage`."""
    chromium = shutil.which("chromium") or skip_missing_dependency("needs chromium on PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [chromium, *CHROMIUM_FLAGS, f"--user-data-dir={profile}", "--remote-debugging-port=0"]
        process = subprocess.Popen(
            [*command, "about:blank"], stderr=subprocess.DEVNULL, start_new_session=True
        )
        try:
            port_file = Path(profile, "DevToolsActivePort")
            async with asyncio.timeout(_TIMEOUT):
                while not (port_file.exists() and (lines := port_file.read_text().split())):
                    await asyncio.sleep(0.05)
            async with aiohttp.ClientSession() as session:
                tab = await (await session.put(f"http://127.0.0.1:{lines[0]}/json/new")).json()
                async with session.ws_connect(tab["webSocketDebuggerUrl"], max_msg_size=0) as socket:
                    page = BrowserPage(socket)
                    for domain in ("Runtime", "Network", "Log"):
                        await page.send_command(f"{domain}.enable")
                    await page.send_command("Emulation.setFocusEmulationEnabled", enabled=True)
                    yield page
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
