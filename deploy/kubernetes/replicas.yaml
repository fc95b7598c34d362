# Replicas that use your own PostgreSQL server and engines. Set the image, the model and the engines, and create the
# Secret `rollout`, as docs/operations/deploying.md shows.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollout
spec:
  # `replicas` is omitted, because each `kubectl apply` would overwrite the autoscaler's value.
  selector:
    matchLabels: {app.kubernetes.io/name: rollout}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollout}
    spec:
      enableServiceLinks: false # The Service below would set ROLLOUT_PORT to tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 160 # Must exceed preStop + drain_s + 30 s.
      securityContext:
        fsGroup: 10001
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: rollout}
      containers:
        - name: rollout
          image: registry.example.com/rollout-service:0.2.0
          env:
            - {name: ROLLOUT_MODEL, value: Qwen/Qwen3-8B}
            # List each engine by its own address. The service balances the load by KV cache usage.
            - {name: ROLLOUT_ENGINE, value: "http://vllm-0.vllm:8000,http://vllm-1.vllm:8000"}
            - {name: ROLLOUT_DRAIN_S, value: "120"}
            # An explicit reference, so that a missing key fails the pod instead of defaulting to a local SQLite store.
            - name: ROLLOUT_STORE
              valueFrom:
                secretKeyRef: {name: rollout, key: ROLLOUT_STORE}
          envFrom:
            - secretRef: {name: rollout}
          ports:
            - {name: http, containerPort: 8700}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # /healthz succeeds during an outage of the store or the engines, which a restart would not fix.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 3
            periodSeconds: 3
          lifecycle:
            preStop: # Waits until the Service no longer routes requests to this pod.
              exec:
                command: [sleep, "5"]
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
      volumes:
        - {name: data, emptyDir: {}} # The home directory, with the Hugging Face and tokenizer caches.
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: rollout
spec:
  selector: {app.kubernetes.io/name: rollout}
  ports:
    - {name: http, port: 8700, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rollout
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rollout}
  maxUnavailable: 1
  # While the engines are down every pod is unready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: rollout
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: rollout}
  minReplicas: 2
  maxReplicas: 8
  # A replica is one event loop, so it saturates at one core. Queue length is unsuitable as a metric, because saturated
  # engines also increase it.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleDown: # Slow, because load drops at each training step, and episodes that exceed drain_s restart.
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
