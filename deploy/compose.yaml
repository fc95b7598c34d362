# vLLM, PostgreSQL and two replicas behind nginx. docs/operations/deploying.md lists the variables to set.
name: rollout

x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

# The trainer, the replicas and vLLM must see the checkpoints at the same absolute path.
x-checkpoints: &checkpoints
  type: bind
  source: &weights-root ${WEIGHTS_ROOT:-/srv/rollout/weights}
  target: *weights-root
  read_only: true
  bind: {create_host_path: true}

x-replica: &replica
  <<: *hardened
  build: ..
  environment:
    ROLLOUT_MODEL: ${MODEL:?set it to a model name}
    ROLLOUT_ENGINE: http://vllm:8000
    ROLLOUT_STORE: postgresql://rollout@postgres/rollout
    # The password is not in the URL, where some characters would need percent-encoding.
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a password}
    ROLLOUT_API_KEY: ${ROLLOUT_API_KEY:?set it to an API key}
    ROLLOUT_ENGINE_API_KEY: ${VLLM_API_KEY:?set it to an API key}
    ROLLOUT_WEIGHTS_ROOT: *weights-root
    ROLLOUT_READ_KEY:
    HF_TOKEN:
  volumes: ["tokenizers:/data", *checkpoints]
  stop_grace_period: 60s # Must exceed drain_s + 30 s.
  depends_on:
    postgres: {condition: service_healthy}

services:
  rollout-1: *replica
  rollout-2: *replica

  nginx:
    <<: *hardened
    image: nginx:stable-alpine
    user: nginx
    ports: ["${LISTEN:-127.0.0.1:8700}:8700"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: rollout
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a password}
    volumes: ["store:/var/lib/postgresql/data"]
    shm_size: 256mb
    healthcheck:
      # Checks over TCP, because the temporary server that initializes the database listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=rollout]
      interval: 2s
      start_period: 60s
    restart: unless-stopped

  vllm:
    image: vllm/vllm-openai:v0.36.0
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:?set it to a model name}
      - --logprobs-mode=processed_logprobs
      - --enable-lora
      - --max-loras=4
      - --max-lora-rank=64
      - --api-server-count=1
      - '--weight-transfer-config={"backend": "nccl"}'
      # Users of the host can reach an unpublished port, and vLLM's own key check omits the routes that load weights.
      - --middleware=rollout_vllm_auth.RequireApiKey
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?set it to an API key}
      VLLM_SERVER_DEV_MODE: "1"
      VLLM_ALLOW_RUNTIME_LORA_UPDATING: "1"
      VLLM_NO_USAGE_STATS: "1"
      PYTHONPATH: /middleware
      HF_TOKEN:
    volumes:
      - weights:/root/.cache/huggingface
      - ../rollout_service/engines/vllm/middleware:/middleware:ro
      - *checkpoints
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    restart: unless-stopped

volumes:
  store:
  tokenizers:
  weights:
