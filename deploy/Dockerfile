# Build from the repository's root: docker build -f deploy/Dockerfile -t turnwright .
FROM python:3.14-slim

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir '/source[redis]' \
    && rm -r /source \
    && useradd --create-home turnwright \
    && install -d -o turnwright /home/turnwright/.cache

USER turnwright
# Inside a container, loopback cannot be reached from outside. Set TURNWRIGHT_API_KEY as well.
# Without a key, list any public host name of the server in TURNWRIGHT_ALLOWED_HOSTS.
ENV TURNWRIGHT_HOST=0.0.0.0 TURNWRIGHT_PORT=8000
# The engine starts at the same time, and a large model loads slowly.
ENV TURNWRIGHT_STARTUP_WAIT=3600
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD python -c \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:$TURNWRIGHT_PORT/health')"
ENTRYPOINT ["turnwright"]
CMD ["serve"]
