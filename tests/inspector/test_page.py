"""Tests of the inspector's page in Chromium. Each uses the page as a user does, with only an id."""

import asyncio
import json
import subprocess

import pytest

from tests.inspector.helpers import CALL_OUTPUT, INSPECTOR, TOKEN, post_resumed_call, post_two_turns
from tests.server.helpers import format_run_call
from tests.support.browser import open_browser
from tests.support.turns import get_model
from turnwright.captures.token_turn import read_capture

MARKUP = '<img src=x onerror="window.injected=1"><script>window.injected=1</script></pre>\'$(false)`&amp;'


@pytest.fixture
async def page():
    async with open_browser() as page:
        yield page
        assert page.list_events("Runtime.exceptionThrown") == []


async def open_by_keyboard(page, id):
    """Return to the list, search for `id` and open its record."""
    await page.press_key("Escape")
    await page.wait_for_text("turns resumed")
    await page.press_key("/")
    await page.type_text(id)
    await page.press_key("Enter")
    await page.wait_for_text("All requests")


async def get_marked_text(page, selector):
    return await page.evaluate(
        f"[...document.querySelectorAll('pre {selector}')].map((one) => one.innerText).join('')"
    )


async def test_page_shows_each_cause_from_only_an_id(start_server, page, tmp_path):
    server = await start_server(CALL_OUTPUT, inspector=INSPECTOR)
    await page.open_url(f"{server.url}/inspector")
    await page.wait_for_text("Enter the inspector's token")
    await page.type_text("not-the-token")
    await page.press_key("Enter")
    await page.wait_for_text("did not accept")
    await page.type_text(TOKEN)
    await page.press_key("Enter")
    await page.wait_for_text("No requests yet")

    rejected = await server.post_request(top_p=7)
    truncated = await server.post_json(max_tokens=2)
    _, uncached = await post_two_turns(server, "It is Monday.", "It is Friday.")
    resumed = await post_resumed_call(server)
    await page.wait_for_text("1\nturns resumed")

    await open_by_keyboard(page, rejected.headers["X-Request-Id"])
    assert "The parameter is top_p" in await page.wait_for_text("Rejected with 400")
    await open_by_keyboard(page, truncated["id"])
    assert "The limit came from the request" in await page.wait_for_text("Cut at max_tokens = 2")
    await open_by_keyboard(page, uncached["id"])
    await page.wait_for_text("Prefix cache lost")
    assert (await get_marked_text(page, "del")).lstrip().startswith("Monday")
    assert (await get_marked_text(page, "ins")).lstrip().startswith("Friday")
    await open_by_keyboard(page, resumed["choices"][0]["message"]["tool_calls"][0]["id"])
    await page.wait_for_text("Resumed: bad-arguments")
    assert (await get_marked_text(page, "del")).startswith("<tool_call><function=run></function>")

    await page.send_command("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    await page.click_text("Download capture")
    async with asyncio.timeout(30):
        while not (downloads := list(tmp_path.glob("turnwright-capture-*.json"))):
            await asyncio.sleep(0.05)
    assert len(read_capture(downloads[0].read_text()).attempts) == 2


async def test_page_shows_markup_as_text_and_sends_the_token_only_as_a_header(start_server, page):
    server = await start_server(f"{MARKUP}</think>{format_run_call('<b>ls</b>')}", inspector=INSPECTOR)
    _, response = await post_two_turns(server, MARKUP, f"New {MARKUP}", result=f"Result {MARKUP}")
    rejected = await server.post_request(model=MARKUP, top_p=MARKUP)
    await page.open_url(f"{server.url}/inspector#token={TOKEN}&id={rejected.headers['X-Request-Id']}")
    await page.wait_for_text("<img src=x")
    await open_by_keyboard(page, response["id"])
    for tab, text in [
        ("Output", MARKUP),
        ("Response", "<script>"),
        ("Request", "<script>"),
        ("Prompt", f"Result {MARKUP}"),
    ]:
        await page.click_text(tab)
        await page.wait_until(f"document.querySelector('[aria-current]').innerText === '{tab}'")
        await page.wait_for_text(text)
        assert await page.evaluate("document.querySelectorAll('main :is(img, script, b)').length") == 0
    assert await page.evaluate("window.injected") is None
    assert TOKEN not in await page.evaluate("location.href")
    for event in page.list_events("Network.requestWillBeSent"):
        assert event["request"]["url"].startswith(f"{server.url}/inspector")
        assert TOKEN not in event["request"]["url"]
        assert not event["request"]["headers"].get("Referer")

    await page.evaluate(
        "addEventListener('copy', (event) => (window.copied = event.clipboardData.getData('text')))"
    )
    await page.click_text("Copy as curl")
    await page.wait_for_text("Copied")
    command = await page.evaluate("window.copied")
    curl = await asyncio.to_thread(subprocess.run, ["sh", "-c", command], capture_output=True, check=True)
    assert json.loads(curl.stdout)["object"] == "chat.completion"
    assert server.engine.recorded_requests[-1].text == server.engine.recorded_requests[1].text


async def test_page_puts_one_page_of_a_million_token_prompt_in_the_document(start_server, page):
    server = await start_server(served=get_model("tiny", context=2**21), inspector=INSPECTOR)
    text = "1 2 3 4 5\n" * 100_000 + "needle" + " 6" * 20_000
    response = await server.post_json(messages=[{"role": "user", "content": text}])
    assert response["usage"]["prompt_tokens"] > 1_000_000
    await page.open_url(f"{server.url}/inspector#token={TOKEN}&id={response['id']}&tab=prompt")
    assert len(await page.wait_for_text("Page 1 of")) < 40_000
    await page.evaluate("document.querySelector('.pager input').focus()")
    await page.type_text("needle")
    await page.press_key("Enter")
    assert await get_marked_text(page, "mark") == "needle"
