# One pod with a trainer, and vLLM and the service as sidecars on loopback. Set the images and the model.
# Init containers with `restartPolicy: Always` start before the trainer and stop after it (Kubernetes 1.29 or newer).
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: OnFailure # Restarts in the same pod, so that the trainer's run is still in the store.
      enableServiceLinks: false # A Service named rollout or vllm would set ROLLOUT_PORT or VLLM_PORT.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90 # Must exceed the trainer's shutdown time + drain_s + 30 s.
      securityContext:
        fsGroup: 10001
      initContainers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          restartPolicy: Always
          command:
            - vllm
            - serve
            - Qwen/Qwen3-8B
            - --host=127.0.0.1 # The routes that load weights have no authentication, so only this pod may connect.
            - --logprobs-mode=processed_logprobs
            - --enable-lora
            - --max-loras=4
            - --max-lora-rank=64
            - --api-server-count=1
            - '--weight-transfer-config={"backend": "nccl"}'
          env:
            - {name: VLLM_SERVER_DEV_MODE, value: "1"}
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: weights, mountPath: /weights, readOnly: true}
        - name: rollout
          image: registry.example.com/rollout-service:0.2.0
          restartPolicy: Always
          env:
            - {name: ROLLOUT_MODEL, value: Qwen/Qwen3-8B}
            - {name: ROLLOUT_ENGINE, value: "http://127.0.0.1:8000"}
            - {name: ROLLOUT_WEIGHTS_ROOT, value: /weights}
            - {name: ROLLOUT_HOST, value: 127.0.0.1} # Only this pod can connect, so no API key is needed.
          # The kubelet's own HTTP probes cannot reach a pod's loopback.
          startupProbe:
            exec: &healthy
              command:
                - python
                - -c
                - import http.client; c = http.client.HTTPConnection('127.0.0.1', 8700); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            exec: *healthy
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: weights, mountPath: /weights, readOnly: true}
      containers:
        - name: trainer # `Client()` connects to the service with its default URL.
          image: registry.example.com/your-trainer:1
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: weights, mountPath: /weights} # The directory to pass to `publish_weights`.
      volumes:
        - {name: weights, emptyDir: {}}
        - {name: data, emptyDir: {}} # The store and the caches. Use a persistentVolumeClaim to retain them.
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
