"""Tests of a router that cannot list its models because its first engine is down."""

import pytest
from aiohttp import web

from tests.server.test_models import (
    CHANGES,
    build_token_config,
    create_fake_engine,
    get_content_or_error,
    serve_configs,
)


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ({"/readiness": {"healthy_workers": 1}}, "By ids"),
        ({"/readiness": {"healthy_workers": 1}} | CHANGES["vocabulary"], "engine_unavailable"),
        ({"/readiness": {"healthy_workers": 0}}, "engine_unavailable"),
        ({}, "engine_unavailable"),
    ],
    ids=["healthy engine", "other vocabulary", "no healthy engine", "no router"],
)
async def test_request_is_served_without_model_list_only_if_router_has_matching_engine(responses, expected):
    with create_fake_engine() as router:
        async with serve_configs(build_token_config(router)) as server:
            get_usual_response = router.format.build_route_response

            def get_response(path, body):
                if path == "/v1/models":
                    return web.Response(status=500)
                return responses.get(path) or get_usual_response(path, body)

            router.kill()
            router.format.build_route_response = get_response
            router.start()
            assert (await server.client.get("/health")).status == 200
            assert await get_content_or_error(server) == expected
