# Kimi K2.6 on vLLM, behind Turnwright:
#     TURNWRIGHT_API_KEY=... docker compose -f deploy/compose.yaml up
services:
  engine:
    image: vllm/vllm-openai:${VLLM_TAG:-latest}
    command: >-
      moonshotai/Kimi-K2.6 --trust-remote-code --tensor-parallel-size 8 --max-model-len 262144
      --enable-prefix-caching --enable-prompt-tokens-details --enable-scale-out
    environment:
      VLLM_NO_USAGE_STATS: "1"
    ipc: host
    volumes:
      - weights:/root/.cache/huggingface
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 4h
    restart: unless-stopped

  turnwright:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      TURNWRIGHT_MODEL: moonshotai/Kimi-K2.6
      TURNWRIGHT_ENGINE: vllm=http://engine:8000
      TURNWRIGHT_API_KEY: ${TURNWRIGHT_API_KEY:?set the key that clients must send}
      # Optional: the only public host names to accept, and the web pages that may call the server.
      TURNWRIGHT_ALLOWED_HOSTS: ${TURNWRIGHT_ALLOWED_HOSTS:-}
      TURNWRIGHT_CORS_ORIGINS: ${TURNWRIGHT_CORS_ORIGINS:-}
      # Optional: turns on /inspector, which shows every prompt to the holder of this token.
      TURNWRIGHT_INSPECTOR_TOKEN: ${TURNWRIGHT_INSPECTOR_TOKEN:-}
      TURNWRIGHT_LOG_FORMAT: json
      # The first start downloads the weights. Until they have loaded, /ready returns 503.
      TURNWRIGHT_STARTUP_WAIT: "14400"
    ports:
      - "8000:8000"
    volumes:
      - tokenizers:/home/turnwright/.cache
    depends_on:
      - engine
    # Slightly above --drain-timeout, so that responses in progress can finish.
    stop_grace_period: 310s
    restart: unless-stopped

volumes:
  weights:
  tokenizers:
